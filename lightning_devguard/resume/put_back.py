"""The one rule for which attributes a resume puts back.

An attribute has three values: as the code gave it when the saved run began, as training left it, and as the code gives
it now. A checkpoint holds those that training changed. Each is put back, unless the code now gives another value than
it did then. If one attribute of an object cannot be put back, none of that object is, and no flag of any other: a flag
must not return without its data.
"""

import contextlib
import functools
import time
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_devguard.compat.torch import BUFFERS, PARAMETERS, UNSAVED_BUFFERS
from lightning_devguard.findings import Finding, Severity, format_names
from lightning_devguard.resume.owners import REQUIRES_GRAD, STATE_DICT
from lightning_devguard.state import tree
from lightning_devguard.state.digests import digest, scalar_of
from lightning_devguard.state.inventory import (
    ABSENT,
    BUDGET_BYTES,
    REMOVED,
    Change,
    Inventory,
    Key,
    Owner,
    present_digest,
)
from lightning_devguard.state.modules import stored_tensors
from lightning_devguard.state.objects import attributes_of
from lightning_devguard.state.plain_values import Encoded, Encoder, NotPlainError, decode

_NAMES_SHOWN = 8
_RECENT_S = 3_600


def _edit_in_place(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new` if it can take them, so that whatever else refers to it sees them too."""
    if type(old) is not type(new):
        return False
    if isinstance(old, (torch.Tensor, np.ndarray)):
        if old.shape != new.shape or old.dtype != new.dtype:
            return False
        target = old.detach() if isinstance(old, torch.Tensor) else old
        target[...] = new
    elif isinstance(old, (list, deque)):
        old.clear()
        old.extend(new)
    elif isinstance(old, (dict, set)):
        old.clear()
        old.update(new)
    else:
        return False
    return True


def _assign(node: Any, name: str, encoded: Encoded, device: torch.device, *, in_place: bool) -> None:
    # `setattr` would run the user's properties, and a DataLoader refuses it.
    holder = attributes_of(node)
    if isinstance(node, nn.Module) and name in holder[UNSAVED_BUFFERS]:
        holder = holder[BUFFERS]
    if tuple(encoded) == REMOVED:
        holder.pop(name, None)
        return
    value = decode(encoded, device)
    if name == STATE_DICT:
        node.load_state_dict(value)
    elif name.endswith(REQUIRES_GRAD):
        holder[PARAMETERS][name.removesuffix(REQUIRES_GRAD)].requires_grad_(value)
    elif not (in_place and _edit_in_place(holder.get(name), value)):
        holder[name] = value


def _is_clock_reading(text: str) -> bool:
    """Whether a digest is that of a recent time, which no two runs share."""
    numbers = [value for value in scalar_of(text) if isinstance(value, float)]
    clocks = (time.time(), time.monotonic(), time.perf_counter())
    return any(now - min(_RECENT_S, now / 2) <= value <= now for value in numbers for now in clocks)


def _is_record(change: Change) -> bool:
    """Whether this is a tuple that was empty, such as the shards seen so far. It tells what one process has done."""
    return change.given == [digest(())] and change.value is not None and change.value[0] == "tuple"


def _always_existed(change: Change) -> bool:
    if change.name.endswith(REQUIRES_GRAD):
        return True
    return bool(change.given) and ABSENT not in (*change.given, change.saved)


def _is_as_saved(owners: dict[str, Owner], change: Change) -> bool:
    return change.owner not in owners or present_digest(owners[change.owner], change.name) == change.saved


class PutBack:
    """Decides on each saved attribute by its present value, and can then set the objects to any of the `snapshots`.

    Each snapshot has the changes at one moment of the saved run. The last is the one that the findings speak of.
    """

    def __init__(self, inventory: Inventory, snapshots: Sequence[Sequence[Change]], device: torch.device) -> None:
        self.inventory = inventory
        self._device = device
        self._final = snapshots[-1]
        self._present: dict[Key, str] = {}
        self._present_ids: dict[Key, int] = {}
        self._accepted: dict[Key, Change] = {}
        self._originals: dict[Key, Encoded] = {}
        history: dict[Key, list[Change]] = defaultdict(list)
        for change in (change for snapshot in snapshots for change in snapshot):
            history[change.key].append(change)
        owners = inventory.owners()
        for (path, name), changes in history.items():
            if path in owners:
                self._decide(owners[path], name, changes)
        # What a validation keeps has no bearing on the attributes that training uses.
        lost = (change for snapshot in snapshots for change in self._lost(snapshot))
        self._incomplete = {(change.owner, change.by_validation) for change in lost}

    def _decide(self, owner: Owner, name: str, changes: list[Change]) -> None:
        last = changes[-1]
        present = present_digest(owner, name)
        # The object is of another kind now, as a sampler is with another number of processes.
        if present == ABSENT and _always_existed(last):
            return
        self._present[last.key] = present
        self._present_ids[last.key] = id(owner.values.get(name))
        # Lightning or the user's own load hook may have restored the value already.
        known = {*last.given, *(change.saved for change in changes)}
        is_unchanged = present in known or not last.given  # an older file has no value from the start
        if _is_record(last) or not (is_unchanged or self._copies_the_weights(owner.values.get(name))):
            return
        self._accepted[last.key] = last
        if last.given and (original := self._original(owner, last, present)) is not None:
            self._originals[last.key] = original

    def _copies_the_weights(self, value: Any) -> bool:
        """An average that a start hook copies from the weights differs at a resume, where they are loaded by then."""
        held = (
            [tensor for _, tensor in tree.tensors(value, "")] if isinstance(value, (dict, list, torch.Tensor)) else []
        )
        return bool(held) and all(digest(tensor.detach()) in self._weight_digests for tensor in held)

    @functools.cached_property
    def _weight_digests(self) -> set[str]:
        model = self.inventory.owners().get("model")
        if model is None or not isinstance(model.node, nn.Module):
            return set()
        return {digest(weight.detach()) for weight in stored_tensors(model.node).values()}

    def _original(self, owner: Owner, change: Change, present: str) -> Encoded | None:
        """The value before training, where it can be had."""
        if present == change.given[0] and change.name not in owner.values:
            return REMOVED
        values = (owner.values[change.name],) if present == change.given[0] else scalar_of(change.given[0])
        with contextlib.suppress(NotPlainError):
            return Encoder(BUDGET_BYTES).encode(*values) if values else None
        return None

    def _lost(self, snapshot: Iterable[Change]) -> list[Change]:
        without_value = (change for change in snapshot if change.value is None and change.key in self._present)
        return [one for one in without_value if self._present[one.key] != one.saved and not one.is_cache]

    def _split(self, snapshot: Sequence[Change]) -> tuple[list[Change], list[Change]]:
        """The changes to put back, and those that are withheld because their object has lost an attribute."""
        usable = [change for change in snapshot if change.value is not None and change.key in self._accepted]
        withheld = [change for change in usable if self._is_withheld(change)]
        return [change for change in usable if not self._is_withheld(change)], withheld

    def _is_withheld(self, change: Change) -> bool:
        if (change.owner, change.by_validation) in self._incomplete:
            return True
        # A callback's flag may well speak of what the module has lost.
        is_flag = change.saved == "True" and change.name != "training" and not change.name.endswith(REQUIRES_GRAD)
        return is_flag and any(not by_validation for _, by_validation in self._incomplete)

    def apply(self, snapshot: Sequence[Change], keys: Container[Key] | None = None) -> None:
        """Set the accepted attributes, or those of `keys`, as they were at that moment. Some were still unchanged."""
        owners = self.inventory.owners()
        keys = self._accepted if keys is None else keys
        changed = {change.key for change in snapshot}
        for key, original in self._originals.items():
            if key in keys and key not in changed and key[0] in owners and not self._is_withheld(self._accepted[key]):
                _assign(owners[key[0]].node, key[1], original, self._device, in_place=self._accepted[key].in_place)
        complete, _ = self._split(snapshot)
        for change in complete:
            if change.key in keys and change.owner in owners:
                self._assign_change(owners[change.owner], change)

    def apply_difference(self, earlier: Sequence[Change], later: Sequence[Change]) -> None:
        """Repeat only what changed between two moments."""
        before, after = ({(change.key, change.saved) for change in snapshot} for snapshot in (earlier, later))
        self.apply(later, {key for key, _ in before ^ after})

    def _assign_change(self, owner: Owner, change: Change) -> None:
        assert change.value is not None
        # A generator gets its state with all the others, and whatever refers to it must keep the same object.
        is_generator = change.value[0] == "generator"
        if not (is_generator and digest(owner.values.get(change.name)) == digest(decode(change.value, self._device))):
            _assign(owner.node, change.name, change.value, self._device, in_place=change.in_place)
        if change.given:
            self.inventory.inherit(change)

    def restored(self) -> list[str]:
        """The paths of the attributes that have another value for it."""
        complete, _ = self._split(self._final)
        return [change.path for change in complete if self._present[change.key] != change.saved]

    def findings(self) -> Iterator[Finding]:
        """What is not as training left it. Call it once the epoch has started, which may make some attributes anew."""
        yield from self._kept_findings()
        if caches := [change.path for change in self._final if change.is_cache]:
            message = f"{format_names(caches)} counts as a cache of samples or an open file, and was not saved."
            yield Finding("note", "attribute-lost", caches[0], message)
        lost = self._lost(self._final)
        _, withheld = self._split(self._final)
        owners = self.inventory.owners()
        withheld = [change for change in withheld if not _is_as_saved(owners, change)]
        for by_validation in (False, True):
            held = [change for change in withheld if change.by_validation == by_validation]
            missing = [change for change in lost if change.by_validation == by_validation]
            if missing and (held or not all(self._was_made_anew(owners, change) for change in missing)):
                yield _lost_finding(missing, held, by_validation=by_validation)

    def _was_made_anew(self, owners: dict[str, Owner], change: Change) -> bool:
        owner = owners.get(change.owner)
        if owner is None:
            return True
        is_other_object = id(owner.values.get(change.name)) != self._present_ids[change.key]
        return is_other_object or _is_as_saved(owners, change)

    def _kept_findings(self) -> Iterator[Finding]:
        refused = [one for one in self._final if one.key in self._present and one.key not in self._accepted]
        if records := [change.path for change in filter(_is_record, refused)]:
            message = f"{format_names(records)} starts empty again, since a tuple that began empty counts as a log."
            yield Finding("note", "attribute-kept", records[0], message, "if training reads it, make it a list.")
        if kept := list(filter(_would_have_been_put_back, refused)):
            is_harmless = all(_is_clock_reading(self._present[change.key]) for change in kept)
            yield _kept_finding([change.path for change in kept], "note" if is_harmless else "warning")


def _would_have_been_put_back(change: Change) -> bool:
    """A value that only the sanity check or a dataloader hook has set is the code's to give again."""
    return change.value is not None and not _is_record(change) and change.saved not in change.given[-1:]


def _kept_finding(paths: Sequence[str], severity: Severity) -> Finding:
    message = (
        f"Training had changed {format_names(paths, _NAMES_SHOWN)}, but your code now starts from another value "
        "than in the saved run. That value is kept, and the saved one is not put back."
    )
    fix = "if the value is drawn at random, use the saved run's seed. If you changed it on purpose, all is well."
    return Finding(severity, "attribute-kept", paths[0], message, fix)


def _lost_finding(lost: Sequence[Change], withheld: Sequence[Change], *, by_validation: bool) -> Finding:
    names = format_names((change.path for change in lost), _NAMES_SHOWN)
    severity: Severity = "warning"
    message = f"Training changed {names}, which a checkpoint cannot hold: it is too large, or is not plain data."
    if by_validation:
        severity = "warning" if withheld else "note"
        message = f"A validation changed {names}, which is not saved, since it may hold validation samples."
    if withheld:
        others = format_names((change.path for change in withheld), _NAMES_SHOWN)
        message += f" Therefore {others} was not put back either."
    fix = (
        "keep it with on_save_checkpoint and on_load_checkpoint, or give its object a state_dict. If training does not "
        f'depend on it, pass DeviceGuard(ignore=["*.{lost[0].name}"]).'
    )
    return Finding(severity, "attribute-lost", lost[0].path, message, fix)


def put_back_note(paths: Sequence[str]) -> Finding:
    """The one line that lists what was put back."""
    message = f"{format_names(paths, _NAMES_SHOWN)}, as training left them."
    return Finding("note", "attributes-restored", paths[0], message)

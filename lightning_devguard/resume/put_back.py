"""The one rule for which attributes a resume puts back.

An attribute has three values: as the code gave it when the saved run began, as training left it, and as the code gives
it now. A checkpoint holds those that training changed. Each is put back, unless the code now gives another value than
it did then. If one attribute of an object cannot be put back, none of that object is, and no flag of any other: a flag
must not return without its data.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from lightning_devguard.findings import Finding, Severity, format_names
from lightning_devguard.resume.assign import assign
from lightning_devguard.resume.owners import REQUIRES_GRAD
from lightning_devguard.state.digests import digest, scalar_of
from lightning_devguard.state.inventory import (
    ABSENT,
    BUDGET_BYTES,
    REMOVED,
    STATE_DICT,
    Change,
    Inventory,
    Key,
    Owner,
    present_digest,
    weights_of,
)
from lightning_devguard.state.plain_values import CLOCK, Encoded, Encoder, NotPlainError, decode

_NAMES_SHOWN = 8


def _is_record(change: Change) -> bool:
    """Whether this is a tuple that was empty, such as the shards seen so far. It tells what one process has done."""
    return change.given == [digest(())] and change.value is not None and change.value[0] == "tuple"


def _always_existed(change: Change) -> bool:
    if change.name.endswith(REQUIRES_GRAD):
        return True
    return bool(change.given) and ABSENT not in (*change.given, change.saved)


def _identity(owner: Owner, name: str) -> int:
    """A `state_dict` is a new object at each call."""
    return id(owner.node if name == STATE_DICT else owner.values.get(name))


def _may_depend_on(change: Change, lost: Change) -> bool:
    """Whether it is unsafe to put `change` back without the `lost` attribute."""
    is_flag = change.saved == "True" and change.name != "training" and not change.name.endswith(REQUIRES_GRAD)
    is_sibling = change.owner == lost.owner
    if lost.is_cache:
        return is_sibling
    if not lost.by_validation:  # a callback's flag may well speak of what the module has lost
        return is_sibling or is_flag
    # A list of outputs stands alone. A table may come with a flag or with its length, but not with a score.
    is_table = not lost.saved.startswith(("<list", "<deque"))
    return is_sibling and change.by_validation and is_table and (is_flag or change.saved.isdigit())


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
        self._weights = weights_of(owners)
        for (path, name), changes in history.items():
            if path in owners:
                self._decide(owners[path], name, changes)
        self._all_lost = [change for snapshot in snapshots for change in self._lost(snapshot)]

    def _decide(self, owner: Owner, name: str, changes: list[Change]) -> None:
        last = changes[-1]
        present = present_digest(owner, name)
        # The object is of another kind now, as a sampler is with another number of processes.
        if present == ABSENT and _always_existed(last):
            return
        self._present[last.key] = present
        self._present_ids[last.key] = _identity(owner, name)
        # Lightning or the user's own load hook may have restored the value already.
        known = {*last.given, *(change.saved for change in changes)}
        is_unchanged = present in known or not last.given  # an older file has no value from the start
        if any(present_digest(owner, setting) != text for setting, text in last.made_from.items()):
            return
        # An average that a start hook copies from the weights differs at a resume, where they are loaded by then.
        if _is_record(last) or not (is_unchanged or self._weights.are_copied_by(owner.values.get(name))):
            return
        self._accepted[last.key] = last
        if last.given and (original := self._original(owner, last, present)) is not None:
            self._originals[last.key] = original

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
        return [one for one in without_value if self._present[one.key] != one.saved]

    def _split(self, snapshot: Sequence[Change]) -> tuple[list[Change], list[Change]]:
        """The changes to put back, and those that are withheld because their object has lost an attribute."""
        usable = [change for change in snapshot if change.value is not None and change.key in self._accepted]
        withheld = [change for change in usable if self._is_withheld(change)]
        return [change for change in usable if not self._is_withheld(change)], withheld

    def _is_withheld(self, change: Change) -> bool:
        return any(_may_depend_on(change, lost) for lost in self._all_lost)

    def apply(self, snapshot: Sequence[Change], keys: Container[Key] | None = None) -> None:
        """Set the accepted attributes, or those of `keys`, as they were at that moment. Some were still unchanged."""
        owners = self.inventory.owners()
        keys = self._accepted if keys is None else keys
        changed = {change.key for change in snapshot}
        for key, original in self._originals.items():
            change = self._accepted[key]
            if key in keys and key not in changed and change.owner in owners and not self._is_withheld(change):
                self._assign_change(owners[change.owner], replace(change, saved=change.given[0], value=original))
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
        # A value that is right already stays the same object. A generator gets its state with all the others.
        wanted = digest(decode(change.value, self._device)) if change.value[0] == "generator" else change.saved
        if present_digest(owner, change.name) != wanted:
            assign(owner.node, change.name, change.value, self._device, in_place=change.in_place)
        if change.given:
            self.inventory.inherit(change)

    def restored(self) -> list[str]:
        """The paths of the attributes that have another value for it."""
        complete, _ = self._split(self._final)
        return [change.path for change in complete if self._present[change.key] != change.saved]

    def findings(self) -> Iterator[Finding]:
        """What is not as training left it. Call it once the epoch has started, which may make some attributes anew."""
        yield from self._kept_findings()
        owners = self.inventory.owners()
        _, withheld = self._split(self._final)
        withheld = [change for change in withheld if not _is_as_saved(owners, change)]
        by_cause = defaultdict(list)
        for change in self._lost(self._final):
            if not _is_the_codes(change):
                by_cause[change.is_cache, change.by_validation and not change.is_cache].append(change)
        for lost in by_cause.values():
            held = [change for change in withheld if any(_may_depend_on(change, one) for one in lost)]
            if held or not all(self._was_made_anew(owners, change) for change in lost):
                yield _lost_finding(lost, held)

    def _was_made_anew(self, owners: dict[str, Owner], change: Change) -> bool:
        if _is_as_saved(owners, change):
            return True
        return _identity(owners[change.owner], change.name) != self._present_ids[change.key]

    def _kept_findings(self) -> Iterator[Finding]:
        refused = [one for one in self._final if one.key in self._present and one.key not in self._accepted]
        if records := [change.path for change in filter(_is_record, refused)]:
            message = (
                f"{format_names(records)} is not put back, and starts empty again: the guard takes a tuple that began "
                "empty for a log of what one process has done."
            )
            yield Finding("note", "attribute-kept", records[0], message, "if training reads it, make it a list.")
        if kept := list(filter(_would_have_been_put_back, refused)):
            yield _kept_finding([change.path for change in kept])


def _is_the_codes(change: Change) -> bool:
    """A value that only the sanity check or a dataloader hook has set is the code's to give again."""
    return change.saved in change.given[-1:]


def _would_have_been_put_back(change: Change) -> bool:
    if change.value is None or change.value[0] == CLOCK or _is_record(change):
        return False
    return not _is_the_codes(change)


def _kept_finding(paths: Sequence[str]) -> Finding:
    message = (
        f"Training had changed {format_names(paths, _NAMES_SHOWN)}, but your code now sets it up differently "
        "than in the saved run. What your code gives is kept, and the saved value is not put back."
    )
    fix = "if the value is drawn at random, use the saved run's seed. If you changed it on purpose, all is well."
    return Finding("warning", "attribute-kept", paths[0], message, fix)


def _lost_finding(lost: Sequence[Change], withheld: Sequence[Change]) -> Finding:
    """The `lost` attributes were all left out for one reason."""
    names = format_names((change.path for change in lost), _NAMES_SHOWN)
    is_harmless = lost[0].is_cache
    message = f"Training changed {names}, which a checkpoint cannot hold: it is too large, or is not plain data."
    if lost[0].is_cache:
        message = f"{names} was not saved, since it looks like a cache of samples or an open file."
    elif lost[0].by_validation:
        # An array that the code gave is state. One that only a validation makes is usually kept for a plot.
        is_harmless = not any(change.given[0].startswith(("<Tensor", "<ndarray")) for change in lost)
        message = f"A validation changed {names}, which was not saved, since it may hold validation samples."
    if withheld:
        others = format_names((change.path for change in withheld), _NAMES_SHOWN)
        message += f" Therefore {others} was not put back either."
    glob = lost[0].owner.rpartition(".")[2] if lost[0].name == STATE_DICT else lost[0].name
    fix = (
        "keep it with on_save_checkpoint and on_load_checkpoint. If training does not depend on it, pass "
        f'DeviceGuard(ignore=["*.{glob}"]).'
    )
    severity: Severity = "note" if is_harmless and not withheld else "warning"
    return Finding(severity, "attribute-lost", lost[0].path, message, fix)


def copies_of_loaded_weights(inventory: Inventory, saved: Sequence[Change]) -> Iterator[Finding]:
    """A start hook that copies the weights, as an anchor for a penalty, now copies the trained ones."""
    owners = inventory.owners()
    weights = weights_of(owners)
    known = {change.key for change in saved}
    attributes = ((path, name, value) for path, owner in owners.items() for name, value in owner.values.items())
    copies = [
        f"{path}.{name}"
        for path, name, value in attributes
        if (path, name) not in known and weights.are_copied_by(value)
    ]
    if copies:
        message = (
            f"{format_names(copies)} now holds a copy of the resumed weights, but in the saved run it held the "
            "initial weights. It was not saved, because training never changed it."
        )
        yield Finding("warning", "attribute-kept", copies[0], message, "keep the copy in a registered buffer or layer.")


def put_back_note(paths: Sequence[str]) -> Finding:
    """The one line that lists what was put back."""
    message = f"{format_names(paths, _NAMES_SHOWN)}, as training left them."
    return Finding("note", "attributes-restored", paths[0], message)

"""The plain attributes that belong to an epoch: those that its start hooks set, and those that its end hooks reset.

Lightning does not call `on_train_epoch_start` for an epoch that it re-enters. Calling it again could prune twice or
step a scheduler twice, so the attributes are saved instead.
"""

import contextlib
import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_devguard.compat.lightning import NAMESPACES, RUN_ATTRIBUTES, lightning_package
from lightning_devguard.findings import Finding, FindingLog, Severity, format_names
from lightning_devguard.resume.data.checksum import batch_checksum
from lightning_devguard.resume.plain_values import Encoder, decode
from lightning_devguard.resume.rng_state import attributes_of, named_callbacks, named_loaders, objects_under
from lightning_devguard.state.modules import is_torchmetric, join, layers
from lightning_devguard.state.unsaved import is_immutable

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_BUDGET = 16 * 2**20
_ABSENT = object()
_DATA = "train_dataloader"
_EDITED_IN_PLACE = (list, np.ndarray, torch.Tensor)
_SAVED_ELSEWHERE = RUN_ATTRIBUTES | {"training"}
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_BATCH_HOOKS = ("training_step", "on_train_batch_start", "on_train_batch_end")
_ACCUMULATION = ("trainer", "accumulate_grad_batches")


def has_own_hook(owner: Any, hook: str) -> bool:
    """Whether a module's or callback's `hook` is other code than Lightning's."""
    return not str(getattr(getattr(owner, hook), "__module__", "")).startswith(tuple(f"{n}." for n in NAMESPACES))


def _code(owner: Any, hook: str) -> CodeType | None:
    return getattr(inspect.unwrap(getattr(owner, hook)), "__code__", None)


@functools.lru_cache(maxsize=64)
def _reset_in(code: CodeType | None) -> frozenset[str]:
    """The attributes that `code` assigns or clears."""
    pairs = itertools.pairwise(dis.get_instructions(code) if code else ())
    return frozenset(
        op.argval
        for op, following in pairs
        if op.opname == "STORE_ATTR" or (op.opname == "LOAD_ATTR" and following.argval == "clear")
    )


def _running_values(owner: Any) -> set[str]:
    """Such as a list of losses that each step adds to. Watching would miss `self.total = 0` in the first epoch."""
    names = set(_reset_in(_code(owner, "on_train_epoch_start")))
    if at_end := _reset_in(_code(owner, "on_train_epoch_end")):
        codes = filter(None, (_code(owner, hook) for hook in _BATCH_HOOKS if hasattr(owner, hook)))
        names |= at_end.intersection(name for code in codes for name in code.co_names)
    return (names & vars(owner).keys()) - _SAVED_ELSEWHERE


def _contents(path: str, attributes: Mapping[str, Any]) -> dict[str, int]:
    """A hook may shuffle a dataset's indices in place. What it appends to a model's list is usually a log."""
    found = attributes.items() if path.startswith(_DATA) else ()
    return {name: batch_checksum(value) for name, value in found if type(value) in _EDITED_IN_PLACE}


def _assign(attributes: dict[str, Any], name: str, value: Any, in_place: bool) -> Any:
    """Set or remove an attribute, and return a value that would undo that."""
    old = attributes.get(name, _ABSENT)
    if in_place and type(old) is type(value) and getattr(old, "shape", None) == getattr(value, "shape", None):
        before = old.clone() if isinstance(old, torch.Tensor) else copy.copy(old)
        old[slice(None) if isinstance(old, list) else ...] = value
        return before
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value
    return old


class EpochAttributes:
    """Learns which attributes the hooks of one fit assign, saves their values, and gives them to a resumed fit."""

    def __init__(self, trainer: "Trainer", log: FindingLog) -> None:
        self._trainer, self._log = trainer, log
        self._in_place: dict[tuple[str, str], bool] = {}  # by the owner's path and the attribute's name
        self._replaced: list[tuple[dict[str, Any], str, Any, bool]] = []  # by a resume, in the loaders

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds an epoch's start hooks."""
        accumulation, before = self._trainer.accumulate_grad_batches, []
        with self._log.warn_on_error("following the epoch's start hooks"):
            if any(has_own_hook(owner, "on_train_epoch_start") for owner in self._hook_owners().values()):
                before = [(path, live, dict(live), _contents(path, live)) for path, live in self._owners().items()]
        yield
        if accumulation != self._trainer.accumulate_grad_batches:
            self._in_place[_ACCUMULATION] = False
        with self._log.warn_on_error("following the epoch's start hooks"):
            for path, live, old, contents in before:
                self._compare(path, live, old, contents)

    def save(self) -> list[tuple[str, str, bool, str, Any]]:
        """For each attribute its owner, its name, whether it was edited in place, its type, and its value or None."""
        for path, owner in self._hook_owners().items():
            self._in_place |= {(path, name): False for name in sorted(_running_values(owner))}
        owners, encoder, saved = self._owners() | self._trainers() if self._in_place else {}, Encoder(_BUDGET), []
        for (path, name), in_place in self._in_place.items():
            if (value := owners.get(path, {}).get(name, _ABSENT)) is not _ABSENT:
                try:
                    encoded = encoder.encode(value)
                except (ValueError, TypeError, RuntimeError):
                    encoded = None
                saved.append((path, name, in_place, type(value).__name__, encoded))
        return saved

    def restore(self, saved: list[tuple[str, str, bool, str, Any]]) -> Iterator[Finding]:
        trainer, owners, lost = self._trainer, self._owners() | self._trainers() if saved else {}, {}
        self._call_lightnings_hooks()
        for path, name, in_place, kind, encoded in saved:
            self._in_place[path, name] = in_place
            attributes = owners.get(path)
            if attributes is None:
                continue
            is_same_kind = type(attributes.get(name)).__name__ == kind
            if encoded is None:
                lost[f"{path}.{name}"] = is_same_kind
            elif not (encoded[0] == "generator" and is_same_kind):
                old = _assign(attributes, name, decode(encoded, trainer.strategy.root_device), in_place)
                if path.startswith(_DATA):
                    self._replaced.append((attributes, name, old, in_place))
        if lost:
            severity: Severity = "note" if all(lost.values()) else "warning"
            message = (
                f"A checkpoint cannot hold {format_names(lost)}, which the epoch's hooks set. Lightning does not call "
                "on_train_epoch_start again inside an epoch."
            )
            fix = (
                "set the same in on_train_start, where current_epoch is that of the resumed epoch, or keep it with "
                "on_save_checkpoint and on_load_checkpoint."
            )
            yield Finding(severity, "attribute-lost", next(iter(lost)), message, fix)

    @contextlib.contextmanager
    def undone_in_loaders(self) -> Iterator[None]:
        """The first epoch's iterators are made ahead of its hooks, so their workers never see what those set."""
        values = [_assign(*replaced) for replaced in self._replaced]
        try:
            yield
        finally:
            for (attributes, name, _, in_place), value in zip(self._replaced, values, strict=True):
                _assign(attributes, name, value, in_place)

    def _call_lightnings_hooks(self) -> None:
        """These two are written to be called again: one sets up its bar, the other brings back its scheduler."""
        trainer, callbacks = self._trainer, lightning_package(self._trainer).callbacks
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, (callbacks.ProgressBar, callbacks.StochasticWeightAveraging)):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _hook_owners(self) -> dict[str, Any]:
        """The model, and the callbacks that have an epoch hook of their own."""
        kinds = lightning_package(self._trainer).callbacks
        called_again = (kinds.ProgressBar, kinds.StochasticWeightAveraging)
        return {"model": self._trainer.lightning_module} | {
            path: callback
            for path, callback in named_callbacks(self._trainer).items()
            if any(has_own_hook(callback, hook) for hook in _EPOCH_HOOKS) and not isinstance(callback, called_again)
        }

    def _owners(self) -> dict[str, dict[str, Any]]:
        """The live attributes of everything that a hook is likely to change, by the owner's path."""
        trainer, model = self._trainer, self._trainer.lightning_module
        modules = {join("model", path): layer for path, layer in layers(model).items()}
        roots = {path: loader for path, loader in named_loaders(trainer).items() if path.startswith(_DATA)}
        roots |= {"datamodule": getattr(trainer, "datamodule", None)} | self._hook_owners()
        # Optimizers and schedulers have their own state, and a logger's belongs to the old process.
        others = (trainer, *trainer.optimizers, *(c.scheduler for c in trainer.lr_scheduler_configs), *trainer.loggers)
        seen = set(map(id, (*others, *modules.values(), *roots.values())))
        found = modules | {path: node for name, root in roots.items() for path, node in objects_under(root, name, seen)}
        owners = {path: attributes_of(node) for path, node in found.items() if not is_torchmetric(node)}
        return {path: attributes for path, attributes in owners.items() if attributes}

    def _trainers(self) -> dict[str, dict[str, Any]]:
        return {"trainer": vars(self._trainer)}

    def _compare(self, path: str, live: dict[str, Any], old: dict[str, Any], contents: dict[str, int]) -> None:
        for name, value in live.items():
            before = old.get(name, _ABSENT)
            if value is before:
                if name in contents and contents[name] != batch_checksum(value):
                    self._in_place[path, name] = True
            elif name not in _SAVED_ELSEWHERE and not (
                is_immutable(value) and is_immutable(before) and value == before
            ):
                self._in_place[path, name] = False

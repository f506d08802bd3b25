"""Put saved weights into a model: all of them, exactly, or none."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_devguard.files.keys import match_keys, rename_state, strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.state.tree import is_ignored
from lightning_devguard.tools.loading import pretrained
from lightning_devguard.tools.loading.dtypes import match_saved_dtypes
from lightning_devguard.tools.loading.mismatch import Mismatch, mismatch_error, shape_fits
from lightning_devguard.tools.loading.reparametrized import Reconciled, reconcile


@dataclass(frozen=True)
class Allowance:
    """The keys in which a file and a model may differ.

    Attributes:
        ignore: The user's globs of keys that may be missing, extra or of another shape.
        optional: Keys of the model that this kind of file does not hold, such as the base model's for an adapter.
    """

    ignore: Sequence[str] = ()
    optional: Collection[str] = ()

    def ignores(self, key: str) -> bool:
        return is_ignored(key, self.ignore) or is_ignored(strip_wrapper_names(key), self.ignore)

    def covers(self, key: str) -> bool:
        return key in self.optional or self.ignores(key)


@dataclass(frozen=True)
class LoadPlan:
    """What loading some weights into a model would do.

    Attributes:
        state: The weights under the model's own keys.
        mismatch: The differences that stand in the way.
        reconciled: What was done about weight norm and the like.
        reshaped: Ignored keys that are left out, since their shape differs.
        not_needed: Keys that the file lacks, and that the model's class can do without.
    """

    state: Mapping[str, Any]
    mismatch: Mismatch
    reconciled: Reconciled
    reshaped: list[str]
    not_needed: list[str]


def plan_load(model: nn.Module, saved: Mapping[str, Any], path: str, allowance: Allowance) -> LoadPlan:
    """Work out how `saved` goes into `model`, which is on the CPU and keeps its weights. `path` is for messages."""
    own = model.state_dict(keep_vars=True)
    with _explaining_refusal(model, path):
        reconciled = reconcile(saved, model, own)
        state = rename_state(reconciled.state, match_keys(reconciled.state, own))
        _complete_ties(state, own, path)
        reshaped = _drop_ignored_shapes(state, own, allowance)
        not_needed = pretrained.harmless_missing(model, _only_in(own, state))
        harmless = {*not_needed, *pretrained.harmless_extra(model, _only_in(state, own))}
        allowance = Allowance(allowance.ignore, {*allowance.optional, *harmless})
        mismatch = _mismatch(_only_in(own, state), _only_in(state, own), _other_shapes(state, own), allowance)
        if mismatch:
            mismatch = _trial_load(model, state, mismatch, allowance)
    return LoadPlan(state, mismatch, reconciled, reshaped, not_needed)


def load_weights(model: nn.Module, plan: LoadPlan, path: str) -> None:
    """Carry out `plan`. If it has a mismatch, raise with every difference and leave the weights as they were."""
    own = model.state_dict(keep_vars=True)
    name = type(model).__name__
    if plan.mismatch:
        raise mismatch_error(name, path, plan.mismatch, plan.state, own, plan.reconciled.differences)
    with _explaining_refusal(model, path):
        match_saved_dtypes(model, plan.state, path)
        model.load_state_dict(plan.state, strict=False)
    shown = printable(path)
    plan.reconciled.announce(shown)
    if plan.reshaped:
        echo(f"load_model: kept the initial values of {format_names(plan.reshaped)}: the shape in {shown} differs.")
    if plan.not_needed:
        kept = format_names(plan.not_needed)
        echo(f"load_model: kept the initial values of {kept}: {shown} lacks it, and {name} allows that.")


@contextlib.contextmanager
def _explaining_refusal(model: nn.Module, path: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CheckpointError(f"{type(model).__name__} refused {path}: {' '.join(str(error).split())}") from error


def _only_in(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [key for key in first if key not in second]


def _other_shapes(state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    return [key for key in own if key in state and not shape_fits(state[key], own[key])]


def _drop_ignored_shapes(state: dict[str, Any], own: Mapping[str, Any], allowance: Allowance) -> list[str]:
    """Remove the values of another shape that the user ignores, and return their keys."""
    dropped = [key for key in _other_shapes(state, own) if allowance.ignores(key) and key not in allowance.optional]
    for key in dropped:
        del state[key]
    return dropped


def _mismatch(missing: list[str], extra: list[str], reshaped: list[str], allowance: Allowance) -> Mismatch:
    return Mismatch(
        [key for key in missing if not allowance.covers(key)],
        [key for key in extra if not allowance.covers(key)],
        reshaped,
    )


def _trial_load(model: nn.Module, state: Mapping[str, Any], mismatch: Mismatch, allowance: Allowance) -> Mismatch:
    """The mismatch that remains when the layers load `state` themselves, tried on copies of the model's tensors.

    Some layers accept a difference: BatchNorm adds its counter to old files, and observers resize themselves.
    """
    originals = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers()) if not is_lazy(tensor)]
    try:
        for tensor, data in originals:
            tensor.data = data.clone()
        result = model.load_state_dict(state, strict=False)
    except RuntimeError:
        if not mismatch.reshaped:
            raise
        return mismatch
    finally:
        for tensor, data in originals:
            tensor.data = data
    # A model that leaves frozen layers out of its own `state_dict` does not expect them back.
    own = model.state_dict(keep_vars=True)
    missing = [key for key in dict.fromkeys(result.missing_keys) if key in own]
    return _mismatch(missing, result.unexpected_keys, [], allowance)


def _tied_keys(own: Mapping[str, Any]) -> list[list[str]]:
    """The model's keys, grouped by the memory that they name."""
    groups = defaultdict(list)
    for key, value in own.items():
        if isinstance(value, Tensor):
            has_memory = not is_lazy(value) and value.layout is torch.strided and value.data_ptr()
            groups[(value.data_ptr(), value.shape, value.stride()) if has_memory else id(value)].append(key)
    return list(groups.values())


def _complete_ties(state: dict[str, Any], own: Mapping[str, Any], path: str) -> None:
    """Add the other keys of each tied weight, which safetensors stores once. Raise if their saved values differ."""
    for keys in _tied_keys(own):
        first = next((key for key in keys if isinstance(state.get(key), Tensor)), None)
        if first is None:
            continue
        for key in keys:
            value = state.setdefault(key, state[first])
            if isinstance(value, Tensor) and not _same(value, state[first]):
                raise CheckpointError(
                    f"The model ties {key} to {first}, but {path} holds different values for them.",
                    "build the model without that tie, as it was when saved.",
                )


def _same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())

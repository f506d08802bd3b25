"""Put saved weights into a model: all of them, exactly, or none."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_devguard.checkpoint.loading.keys import match_keys, rename_state, strip_wrapper_names
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.findings import echo, format_names, printable

_LISTED = 20


class MismatchError(CheckpointError):
    """The file and the model differ in their keys. Each argument is a line of the message."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))


class _KeyMismatch(NamedTuple):
    missing: list[str]
    extra: list[str]
    reshaped: list[str]


def load_weights(model: nn.Module, saved: Mapping[str, Any], path: str) -> None:
    """Load `saved` into `model`. If they do not fit, raise with every difference and leave the weights as they were."""
    own = model.state_dict(keep_vars=True)
    state = rename_state(saved, match_keys(saved, own))
    _complete_ties(state, own, path)
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    mismatch = _KeyMismatch(
        [key for key in own if key not in state],
        [key for key in state if key not in own],
        [key for key in tensors if key in state and _shape(own[key]) not in ("lazy", _shape(state[key]))],
    )
    try:
        if any(mismatch) and any(mismatch := _trial_load(model, state, own, mismatch)):
            raise _describe(mismatch, state, own, f"{path} does not fit {type(model).__name__}")
        match_saved_dtypes(model, tensors, state, path)
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise CheckpointError(f"{type(model).__name__} refused {path}: {' '.join(str(error).split())}") from error


def _trial_load(
    model: nn.Module, state: Mapping[str, Any], own: Mapping[str, Any], mismatch: _KeyMismatch
) -> _KeyMismatch:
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
    return _KeyMismatch([key for key in result.missing_keys if key in own], result.unexpected_keys, [])


def _shape(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return "lazy" if is_lazy(value) else str(tuple(value.shape))


def _complete_ties(state: dict[str, Any], own: Mapping[str, Any], path: str) -> None:
    """Add the other keys of each tied weight, which safetensors stores once. Raise if their saved values differ."""
    groups = defaultdict(list)
    for key, value in own.items():
        if isinstance(value, Tensor):
            has_memory = not is_lazy(value) and value.layout is torch.strided and value.data_ptr()
            groups[(value.data_ptr(), value.shape, value.stride()) if has_memory else id(value)].append(key)
    for keys in groups.values():
        present = [key for key in keys if isinstance(state.get(key), Tensor)]
        for key in present[1:]:
            if not _same(state[key], state[present[0]]):
                raise CheckpointError(
                    f"The model ties {key} to {present[0]}, but {path} holds different values for them.\n"
                    "  Fix: build the model without that tie, as it was when saved."
                )
        for key in keys if present else ():
            state.setdefault(key, state[present[0]])


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _closest_key(key: str, value: Any, others: Mapping[str, Any]) -> str | None:
    """The other side's key that most probably means the same tensor."""
    name = strip_wrapper_names(key)
    fitting = {strip_wrapper_names(other): other for other, item in others.items() if _shape(item) == _shape(value)}
    for other, real in fitting.items():
        if other.endswith(f".{name}") or name.endswith(f".{other}"):
            return real
    close = difflib.get_close_matches(name, fitting, n=1, cutoff=0.4)
    return fitting[close[0]] if close else None


def _describe(
    mismatch: _KeyMismatch, state: Mapping[str, Any], own: Mapping[str, Any], headline: str
) -> CheckpointError:
    missing, extra = {key: own[key] for key in mismatch.missing}, {key: state.get(key) for key in mismatch.extra}

    def with_match(key: str, value: Any, others: Mapping[str, Any], whose: str) -> str:
        match = _closest_key(key, value, others)
        return f"{key} {_shape(value)}" + (f", likely the {whose}'s {match}" if match else "")

    lines = [f"{headline}, so nothing was loaded."]
    for title, keys, detail in (
        ("Missing from the file", mismatch.missing, lambda key: with_match(key, own[key], extra, "file")),
        ("Extra in the file", mismatch.extra, lambda key: with_match(key, extra[key], missing, "model")),
        ("Of another shape", mismatch.reshaped, lambda k: f"{k} {_shape(state[k])}, but {_shape(own[k])} in the model"),
    ):
        if keys:
            lines += [f"  {title} ({len(keys)}):", *(f"    {detail(key)}" for key in keys[:_LISTED])]
        if len(keys) > _LISTED:
            lines.append(f"    and {len(keys) - _LISTED} more")
    lines.append("  Fix: build the model with the layers, names and sizes that it had when it was saved.")
    return MismatchError(*lines)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.finfo(wide).eps <= torch.finfo(narrow).eps and torch.finfo(wide).max >= torch.finfo(narrow).max


def _lossless_dtype(saved: Tensor, own: torch.dtype) -> torch.dtype:
    if saved.dtype == own or saved.is_quantized:
        return own
    if saved.is_floating_point() and own.is_floating_point:
        if _holds(own, saved.dtype):
            return own
        return saved.dtype if _holds(saved.dtype, own) else torch.float32
    if saved.is_complex():
        return torch.promote_types(saved.dtype, own)
    return own if torch.equal(saved.to(own).to(saved.dtype), saved) else saved.dtype


def match_saved_dtypes(model: nn.Module, own: Mapping[str, Tensor], state: Mapping[str, Any], path: str) -> None:
    """Give the model the file's dtype wherever its own would round the saved values."""
    needed = {key: _lossless_dtype(state[key], own[key].dtype) for key in own if isinstance(state.get(key), Tensor)}
    changed = {key: dtype for key, dtype in needed.items() if dtype != own[key].dtype}
    if not changed:
        return
    first, dtype = next(iter(changed.items()))
    names = format_names(changed, most=1)
    echo(f"load_model: made {names} {dtype}, since {own[first].dtype} would round the values in {path}.")
    cast_all = {torch.float64: model.double, torch.float32: model.float}.get(dtype)
    if cast_all and {needed[key] for key in needed if own[key].is_floating_point()} == {dtype}:
        # Unsaved buffers and Lightning's `dtype` have to follow, or the first forward pass fails.
        cast_all()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in changed:
            tensor.data = tensor.data.to(changed[key])

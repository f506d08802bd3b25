"""Put saved weights into a model: all of them, exactly, or none."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_devguard.files.hub import part_of_whole
from lightning_devguard.files.keys import match_keys, rename_state, strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import echo, format_names, printable
from lightning_devguard.state.tree import is_ignored
from lightning_devguard.tools.loading.mismatch import Mismatch, mismatch_error, shape_of
from lightning_devguard.tools.loading.reparametrized import reconcile


def load_weights(
    model: nn.Module, saved: Mapping[str, Any], path: str, ignore: Sequence[str] = (), optional: Collection[str] = ()
) -> None:
    """Load `saved` into `model`. If they do not fit, raise with every difference and leave the weights as they were.

    Args:
        model: The model, on the CPU.
        saved: The file's weights.
        path: The file, for messages.
        ignore: The user's globs of keys that may be missing, extra or of another shape.
        optional: Keys of the model that this kind of file does not hold, such as the base model's for an adapter.
    """

    def is_accepted(key: str) -> bool:
        return key in optional or is_ignored(key, ignore) or is_ignored(strip_wrapper_names(key), ignore)

    own = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    try:
        reconciled = reconcile(saved, model, own)
        state = rename_state(reconciled.state, match_keys(reconciled.state, own))
        _complete_ties(state, own, path)
        reshaped = [key for key in tensors if key in state and shape_of(own[key]) not in ("lazy", shape_of(state[key]))]
        for key in (skipped := [key for key in reshaped if key not in optional and is_accepted(key)]):
            del state[key]
        mismatch = Mismatch(
            [key for key in own if key not in state and not is_accepted(key)],
            [key for key in state if key not in own and not is_accepted(key)],
            [key for key in reshaped if key in state],
        )
        if mismatch and (mismatch := _trial_load(model, state, own, mismatch, is_accepted)):
            headline = f"{path} does not fit {type(model).__name__}"
            raise mismatch_error(headline, mismatch, state, own, reconciled.differences, part_of_whole(path))
        if ignore and own and not state.keys() & own.keys():
            raise CheckpointError(
                f"{path} has no key in common with {type(model).__name__}, so nothing was loaded.",
                "load it without ignore= to see how they differ.",
            )
        match_saved_dtypes(model, tensors, state, path)
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise CheckpointError(f"{type(model).__name__} refused {path}: {' '.join(str(error).split())}") from error
    reconciled.announce(printable(path))
    if skipped:
        echo(f"load_model: left {format_names(skipped)} as built, since the shape in {printable(path)} differs.")


def _trial_load(
    model: nn.Module,
    state: Mapping[str, Any],
    own: Mapping[str, Any],
    mismatch: Mismatch,
    is_accepted: Callable[[str], bool],
) -> Mismatch:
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
    missing = [key for key in dict.fromkeys(result.missing_keys) if key in own and not is_accepted(key)]
    return Mismatch(missing, [key for key in result.unexpected_keys if not is_accepted(key)], [])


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
                    f"The model ties {key} to {present[0]}, but {path} holds different values for them.",
                    "build the model without that tie, as it was when saved.",
                )
        for key in keys if present else ():
            state.setdefault(key, state[present[0]])


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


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
    echo(f"load_model: made {names} {dtype}, since {own[first].dtype} would round the values in {printable(path)}.")
    cast_all = {torch.float64: model.double, torch.float32: model.float}.get(dtype)
    if cast_all and {needed[key] for key in needed if own[key].is_floating_point()} == {dtype}:
        # Unsaved buffers and Lightning's `dtype` have to follow, or the first forward pass fails.
        cast_all()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in changed:
            tensor.data = tensor.data.to(changed[key])

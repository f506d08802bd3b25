"""Word how a file's keys differ from a model's, with a fix that gives the right weights."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_devguard.files.hub import part_of_whole
from lightning_devguard.files.keys import strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import printable
from lightning_devguard.tools.loading.reparametrized import Difference, grouped_keys

_LISTED = 20
_MOST_GLOBS = 6
_LONGEST_COMPARED = 300
_REBUILD = "build the model with the layers, names and sizes that it had when it was saved."


class MismatchError(CheckpointError):
    """The file and the model differ in their keys. `details` are the lines that list the differences."""

    def __init__(self, cause: str, fix: str, details: Sequence[str]) -> None:
        super().__init__(cause, fix)
        self.details = details

    def __str__(self) -> str:
        return "\n".join(map(printable, [self.cause, *self.details, f"  Fix: {self.fix}"]))


@dataclass(frozen=True)
class Mismatch:
    missing: list[str]
    extra: list[str]
    reshaped: list[str]

    def __len__(self) -> int:
        return len(self.missing) + len(self.extra) + len(self.reshaped)


def shape_of(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return "lazy" if is_lazy(value) else str(tuple(value.shape))


def shape_fits(saved: Any, own: Any) -> bool:
    """Whether a saved value can fill the model's own. A lazy tensor takes any shape, and extra state any value."""
    return not isinstance(own, Tensor) or is_lazy(own) or shape_of(saved) == shape_of(own)


def mismatch_error(
    model_name: str,
    path: str,
    mismatch: Mismatch,
    state: Mapping[str, Any],
    own: Mapping[str, Any],
    differences: Sequence[Difference],
) -> MismatchError:
    """List every difference between the file's `state` and the model's `own`."""
    cause = f"{path} does not fit {model_name}, so nothing was loaded."
    missing = _shapes(own, mismatch.missing)
    extra = _shapes(state, mismatch.extra)
    # No tensor of a reparametrized weight can stand in for a plain one, whatever its name and shape.
    parts = grouped_keys(state) | grouped_keys(own)
    reshaped = [f"{key} {shape_of(state[key])}, but {shape_of(own[key])} in the model" for key in mismatch.reshaped]
    details = [
        *_section("Missing from the file", _unmatched(missing, extra, parts, "file")),
        *_section("Extra in the file", _unmatched(extra, missing, parts, "model")),
        *_section("Of another shape", reshaped),
    ]
    if known := _known_cause(mismatch, differences, path, parts):
        reason, fix = known
        return MismatchError(cause, fix, [*details, f"  Cause: {reason}"])
    # To ignore a tensor that is there under another name would leave its layer untrained.
    may_be_renamed = not set(missing.values()).isdisjoint(extra.values())
    offer = "" if may_be_renamed else _offer(mismatch, state, own)
    return MismatchError(cause, _submodule_fix(mismatch, state, own) or _REBUILD + offer, details)


def _shapes(state: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    return {key: shape_of(state.get(key)) for key in keys}


def _section(title: str, entries: Sequence[str]) -> list[str]:
    if not entries:
        return []
    lines = [f"  {title} ({len(entries)}):", *(f"    {entry}" for entry in entries[:_LISTED])]
    if len(entries) > _LISTED:
        lines.append(f"    and {len(entries) - _LISTED} more")
    return lines


def _unmatched(ours: Mapping[str, str], theirs: Mapping[str, str], parts: set[str], other_side: str) -> list[str]:
    """An entry for each key that only one side has, with the other side's likely name for it."""
    entries: list[str] = []
    for key, shape in ours.items():
        renamed = _renamed(key, ours, theirs) if len(entries) < _LISTED and key not in parts else None
        entries.append(f"{key} {shape}, likely the {other_side}'s {renamed}" if renamed else f"{key} {shape}")
    return entries


def _known_cause(
    mismatch: Mismatch, differences: Sequence[Difference], path: str, parts: set[str]
) -> tuple[str, str] | None:
    """The reason for the mismatch and its fix, if it is of a common kind."""
    if mismatch.missing and (shard := part_of_whole(path)):
        return f"the file is only {shard} of the weights.", "pass its folder, or the shard index in it."
    unmatched = {*mismatch.missing, *mismatch.extra}
    for difference in differences:
        if unmatched & {*difference.saved.keys, *difference.own.keys}:
            return difference.cause(), difference.fix()
    if lora := _lora_cause(mismatch):
        return lora
    if key := next(filter(parts.__contains__, mismatch.extra), None):
        return f"{key} is one part of a weight under weight norm, spectral norm, pruning or the like.", _REBUILD
    return None


def _lora_cause(mismatch: Mismatch) -> tuple[str, str] | None:
    in_file = any("lora_" in key for key in mismatch.extra)
    in_model = any("lora_" in key for key in mismatch.missing)
    if in_file and not in_model:
        return "the file has LoRA layers, and the model has none.", "add them to the model as in training, then load."
    if in_model and not in_file and mismatch.extra:
        return "the model has LoRA layers, and the file has none.", "load the file first, and add them afterwards."
    return None


def _layer_of(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _below(shapes: Mapping[str, str], layer: str) -> dict[str, str]:
    return {key.removeprefix(layer): shape for key, shape in shapes.items() if key.startswith(layer)}


def _renamed(key: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The other side's key for the same tensor, if its whole layer is there under one other name."""
    match = _closest(key, ours[key], theirs)
    if match is None or _closest(match, theirs[match], ours) != key:
        return None
    here = _layer_of(key)
    there = _layer_of(match)
    # A layer that wraps the other one and has tensors of its own, as LoRA does, computes something else.
    our_layer = here if not here.startswith(there) else there
    their_layer = there if not there.startswith(here) else here
    counts = {len(_below(ours, our_layer or here)), len(_below(theirs, their_layer or there))}
    return match if _below(ours, here) == _below(theirs, there) and len(counts) == 1 else None


def _closest(key: str, shape: str, others: Mapping[str, str]) -> str | None:
    """Of the keys with this shape and last part, the one whose path is most alike. None if several are as alike."""
    name = strip_wrapper_names(key)[:_LONGEST_COMPARED]
    leaf = key.rpartition(".")[2]
    fitting = {
        strip_wrapper_names(other)[:_LONGEST_COMPARED]: other
        for other, own_shape in others.items()
        if own_shape == shape and other.rpartition(".")[2] == leaf
    }
    best = _most_alike(name, list(fitting))
    return None if best is None else fitting[best]


def _most_alike(name: str, others: Sequence[str]) -> str | None:
    close = [other for other in others if other.endswith(f".{name}") or name.endswith(f".{other}")]
    close = close or difflib.get_close_matches(name, others, n=2, cutoff=0.4)
    ratios = [difflib.SequenceMatcher(None, name, other).ratio() for other in close[:2]]
    return close[0] if close and len(set(ratios)) == len(ratios) else None


def _submodule_fix(mismatch: Mismatch, state: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """Advice for a file that holds one submodule's weights, such as a backbone's."""
    if not mismatch.extra or len(mismatch.extra) < len(state):
        return None
    first = next(iter(state))
    prefixes = (key.removesuffix(first) for key in mismatch.missing if key.endswith(f".{first}"))
    saved_shapes = _shapes(state, state)
    own_shapes = _shapes(own, own)
    fitting = [prefix for prefix in prefixes if _below(own_shapes, prefix) == saved_shapes]
    if len(fitting) != 1:
        return None
    name = fitting[0].rstrip(".")
    target = f"model.{name}" if all(map(str.isidentifier, name.split("."))) else f'model.get_submodule("{name}")'
    return f"the file has the weights of {name} alone, so load them there: load_model({target}, path)."


def _offer(mismatch: Mismatch, state: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """A sentence with the `ignore=` that accepts the differences, unless nothing would be left to load."""
    keys = [*mismatch.missing, *mismatch.extra, *mismatch.reshaped]
    loaded = (state.keys() & own.keys()) - set(keys)
    if not loaded:
        return ""
    globs = _globs(keys, loaded)
    listed = json.dumps(globs, ensure_ascii=False) if len(globs) <= _MOST_GLOBS else "[...], with globs of their keys"
    if mismatch.missing or mismatch.reshaped:
        return f" Or, to leave those weights as the model has them, pass ignore={listed}."
    return f" Or, if the model does not need those, pass ignore={listed}."


def _prefixes(key: str) -> list[str]:
    return [key[: end + 1] for end, character in enumerate(key) if character == "."]


def _globs(keys: Iterable[str], loaded: Iterable[str]) -> list[str]:
    """A few globs for `keys`: for each, the largest layer that holds none of the `loaded` keys."""
    in_use = {prefix for key in loaded for prefix in _prefixes(key)}
    globs = [next((f"{prefix}*" for prefix in _prefixes(key) if prefix not in in_use), key) for key in keys]
    if len(set(globs)) > 2:
        globs = [re.sub(r"(?<=\.)\d+(?=\.)", "*", glob) for glob in globs]
    return list(dict.fromkeys(globs))

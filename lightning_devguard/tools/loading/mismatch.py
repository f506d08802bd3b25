"""Word how a file's keys differ from a model's, with a fix that gives the right weights."""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_devguard.files.keys import strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import printable
from lightning_devguard.tools.loading.reparametrized import Difference, find_groups

_LISTED, _MOST_GLOBS, _LONGEST_COMPARED = 20, 6, 300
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

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.reshaped)


def shape_of(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return "lazy" if is_lazy(value) else str(tuple(value.shape))


def shape_fits(saved: Any, own: Any) -> bool:
    """Whether a saved value can fill the model's own. A lazy tensor takes any shape, and extra state any value."""
    return not isinstance(own, Tensor) or is_lazy(own) or shape_of(saved) == shape_of(own)


def mismatch_error(
    headline: str,
    mismatch: Mismatch,
    state: Mapping[str, Any],
    own: Mapping[str, Any],
    differences: Sequence[Difference],
    part: str | None,
) -> MismatchError:
    """List every difference. `part` says which shard the file is, if it is one."""
    missing = {key: shape_of(own[key]) for key in mismatch.missing}
    extra = {key: shape_of(state.get(key)) for key in mismatch.extra}
    # No tensor of a reparametrized weight can stand in for a plain one, whatever its name and shape.
    parts = {key for side in (state, own) for group in find_groups(side).values() for key in group.keys}
    in_file = {key: _renamed(key, missing, extra) for key in mismatch.missing[:_LISTED] if key not in parts}
    in_model = {key: _renamed(key, extra, missing) for key in mismatch.extra[:_LISTED] if key not in parts}
    headline += ", so nothing was loaded."
    lines: list[str] = []
    for title, details in (
        ("Missing from the file", [f"{k} {shape}{_hint(in_file.get(k), 'file')}" for k, shape in missing.items()]),
        ("Extra in the file", [f"{k} {shape}{_hint(in_model.get(k), 'model')}" for k, shape in extra.items()]),
        (
            "Of another shape",
            [f"{k} {shape_of(state[k])}, but {shape_of(own[k])} in the model" for k in mismatch.reshaped],
        ),
    ):
        if details:
            lines += [f"  {title} ({len(details)}):", *(f"    {detail}" for detail in details[:_LISTED])]
        if len(details) > _LISTED:
            lines.append(f"    and {len(details) - _LISTED} more")
    if cause := _known_cause(mismatch, differences, part, parts):
        return MismatchError(headline, cause[1], [*lines, f"  Cause: {cause[0]}"])
    # To ignore a tensor that is there under another name would leave its layer untrained.
    may_be_renamed = not set(missing.values()).isdisjoint(extra.values())
    fix = _submodule_fix(mismatch, state, own) or _REBUILD + ("" if may_be_renamed else _offer(mismatch, state, own))
    return MismatchError(headline, fix, lines)


def _hint(key: str | None, whose: str) -> str:
    return f", likely the {whose}'s {key}" if key else ""


def _known_cause(
    mismatch: Mismatch, differences: Sequence[Difference], part: str | None, parts: Collection[str]
) -> tuple[str, str] | None:
    unmatched = {*mismatch.missing, *mismatch.extra}
    if part and mismatch.missing:
        return f"the file is only {part} of the weights.", "pass its folder, or the shard index in it."
    for difference in differences:
        if unmatched & {*difference.saved.keys, *difference.own.keys}:
            return difference.cause(), difference.fix()
    in_file, in_model = (any("lora_" in key for key in keys) for keys in (mismatch.extra, mismatch.missing))
    if in_file and not in_model:
        return "the file has LoRA layers, and the model has none.", "add them to the model as in training, then load."
    if in_model and not in_file and mismatch.extra:
        return "the model has LoRA layers, and the file has none.", "load the file first, and add them afterwards."
    if key := next((key for key in mismatch.extra if key in parts), None):
        return f"{key} is one part of a weight under weight norm, spectral norm, pruning or the like.", _REBUILD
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
    here, there = _layer_of(key), _layer_of(match)
    # A layer that wraps the other one and has tensors of its own, as LoRA does, computes something else.
    our_layer = here if not here.startswith(there) else there
    their_layer = there if not there.startswith(here) else here
    counts = {len(_below(ours, our_layer or here)), len(_below(theirs, their_layer or there))}
    return match if _below(ours, here) == _below(theirs, there) and len(counts) == 1 else None


def _closest(key: str, shape: str, others: Mapping[str, str]) -> str | None:
    """Of the keys with this shape and last part, the one whose path is most alike. None if several are as alike."""
    name, leaf = strip_wrapper_names(key)[:_LONGEST_COMPARED], key.rpartition(".")[2]
    fitting = {
        strip_wrapper_names(other)[:_LONGEST_COMPARED]: other
        for other, own_shape in others.items()
        if own_shape == shape and other.rpartition(".")[2] == leaf
    }
    close = [other for other in fitting if other.endswith(f".{name}") or name.endswith(f".{other}")]
    close = close or difflib.get_close_matches(name, fitting, n=2, cutoff=0.4)
    ratios = [difflib.SequenceMatcher(None, name, other).ratio() for other in close[:2]]
    return fitting[close[0]] if close and len(set(ratios)) == len(ratios) else None


def _submodule_fix(mismatch: Mismatch, state: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """Advice for a file that holds one submodule's weights, such as a backbone's."""
    if not mismatch.extra or len(mismatch.extra) < len(state):
        return None
    first = next(iter(state))
    prefixes = (key.removesuffix(first) for key in mismatch.missing if key.endswith(f".{first}"))
    shapes = {key: shape_of(value) for key, value in state.items()}
    fitting = [p for p in prefixes if _below({key: shape_of(value) for key, value in own.items()}, p) == shapes]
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
    layers = {key[: end + 1] for key in loaded for end, character in enumerate(key) if character == "."}

    def glob(key: str) -> str:
        starts = (key[: end + 1] for end, character in enumerate(key) if character == ".")
        return next((f"{start}*" for start in starts if start not in layers), key)

    globs = list(dict.fromkeys(map(glob, keys)))
    if len(globs) > 2:
        globs = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", each) for each in globs))
    listed = json.dumps(globs, ensure_ascii=False) if len(globs) <= _MOST_GLOBS else "[...], with globs of their keys"
    if mismatch.missing or mismatch.reshaped:
        return f" Or, to leave those weights as the model has them, pass ignore={listed}."
    return f" Or, if the model does not need those, pass ignore={listed}."

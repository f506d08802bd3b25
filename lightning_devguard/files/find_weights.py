"""Find the weights in whatever was saved: a Lightning checkpoint, a training dict, a state dict or a whole model."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_devguard.compat.torch import BUFFERS, CHILDREN, PARAMETERS, UNSAVED_BUFFERS
from lightning_devguard.files.keys import COMPILED, match_keys
from lightning_devguard.files.limits import MAX_ENTRIES
from lightning_devguard.files.placeholders import Placeholder, contents

# The usual names for the weights, best first. Any other name serves when these are absent.
_NAMES = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights", "params")
_DEPTH = 3


@dataclass(frozen=True)
class Weights:
    """One set of weights, and the keys that lead to it."""

    location: tuple[Any, ...]
    state: Mapping[str, Any]

    @property
    def label(self) -> str:
        return ".".join(map(str, self.location)) or "the top level"


def is_lightning(content: Any) -> bool:
    if not isinstance(content, Mapping) or "state_dict" not in content:
        return False
    # The oldest releases, and libraries that write this format themselves, record no version.
    marks = ({"pytorch-lightning_version"}, {"hyper_parameters"}, {"global_step", "lr_schedulers"})
    return any(mark <= content.keys() for mark in marks)


def is_module(value: Any) -> bool:
    if isinstance(value, Placeholder):
        fields = value.fields
        has_tables = all(isinstance(contents(fields.get(name)), Mapping) for name in (PARAMETERS, BUFFERS, CHILDREN))
        return has_tables or _compiled_from(value) is not None
    return isinstance(value, nn.Module)


def _compiled_from(value: Placeholder) -> Placeholder | None:
    """`torch.compile`'s wrapper is pickled as a call on the module that it wraps."""
    if value.name.endswith(".OptimizedModule") and value.args and is_module(value.args[0]):
        return value.args[0]
    return None


def module_state(module: nn.Module | Placeholder) -> "OrderedDict[str, Any]":
    """The state dict of a module. For a placeholder, it is gathered from the attributes that `nn.Module` pickles."""
    if isinstance(module, nn.Module):
        return module.state_dict()  # type: ignore[return-value]
    state: OrderedDict[str, Any] = OrderedDict()
    for count, (prefix, fields) in enumerate(_layers(module, "")):
        if count > MAX_ENTRIES or len(state) > MAX_ENTRIES:
            raise RecursionError("layers are shared over and over")
        unsaved = fields.get(UNSAVED_BUFFERS)
        for name, value in (*contents(fields[PARAMETERS]).items(), *contents(fields[BUFFERS]).items()):
            if value is not None and not (isinstance(unsaved, set) and name in unsaved):
                state[f"{prefix}{name}"] = value.detach() if isinstance(value, Tensor) else value
    return state


def _layers(module: Any, prefix: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The key prefix and the attributes of `module` and of each layer in it. A class that the user allowed is real."""
    if isinstance(module, Placeholder) and (inner := _compiled_from(module)):
        yield from _layers(inner, f"{prefix}{COMPILED}.")
        return
    fields = module.fields if isinstance(module, Placeholder) else vars(module)
    yield prefix, fields
    for name, child in contents(fields[CHILDREN]).items():
        if is_module(child):
            yield from _layers(child, f"{prefix}{name}.")


def all_weights(content: Any) -> list[Weights]:
    """Every set of weights in a file. Optimizer state does not count."""
    if is_lightning(content) and _has_names(state := contents(content["state_dict"])):
        return [Weights(("state_dict",), state)]
    return list(_search(content, ()))


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _search(value: Any, location: tuple[Any, ...]) -> Iterator[Weights]:
    if is_module(value):
        if (state := module_state(value)) or not location:
            yield Weights(location, state)
        return
    value = contents(value)
    if isinstance(value, Mapping) and "param_groups" in value:
        return  # an optimizer's state
    if _has_names(value) and any(isinstance(item, Tensor) for item in value.values()):
        yield Weights(location, value)
    if len(location) < _DEPTH:
        for key, item in _entries(value):
            yield from _search(item, (*location, key))


def _entries(value: Any) -> list[tuple[Any, Any]]:
    """The entries of a container that may hold weights of their own."""
    if isinstance(value, Mapping):
        entries = [(key, item) for key, item in value.items() if not str(key).endswith("_extra_state")]
    else:
        entries = list(enumerate(value)) if isinstance(value, (list, tuple)) else []
    return [(key, item) for key, item in entries if not isinstance(item, (str, int, float, Tensor))]


def best_candidates(found: list[Weights], expected: Iterable[str] = ()) -> list[Weights]:
    """The weights that fit the `expected` keys best, then have the most usual name. Several, if nothing decides."""
    expected = list(expected)
    if len(found) < 2:
        return found
    # A training dict may hold a single tensor, such as the loss, beside the real weights.
    outer = {weights.location[:depth] for weights in found for depth in range(len(weights.location))}
    ranks = [_rank(weights, expected, holds_others=weights.location in outer) for weights in found]
    best = min(ranks)
    return [weights for weights, rank in zip(found, ranks, strict=True) if rank == best]


def _rank(weights: Weights, expected: list[str], *, holds_others: bool) -> tuple[int, ...]:
    """Lower is better: more of the expected keys, then fewer other keys, then a more usual place."""
    matched = len(match_keys(weights.state, expected))
    names = [_NAMES.index(key) if key in _NAMES else len(_NAMES) for key in weights.location]
    return (-matched, len(weights.state) if matched else 0, holds_others, *names)

"""Weights that are stored as several tensors: under weight norm, spectral norm, pruning or another parametrization."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.serialization import SPECTRAL_VECTORS, layer_versions, weight_norm
from lightning_devguard.files.keys import match_keys, rename_state
from lightning_devguard.findings import echo, format_names

WEIGHT_NORM = "weight norm"
SPECTRAL_NORM = "spectral norm"
PRUNING = "pruning"
OTHER = "a parametrization"
# The last parts of the keys, under torch's hooks and then under `torch.nn.utils.parametrize`, in matching order.
_PARTS: dict[str, list[tuple[str, ...]]] = {
    WEIGHT_NORM: [("_g", "_v"), ("original0", "original1")],
    SPECTRAL_NORM: [("_orig", "_u", "_v"), ("original", *SPECTRAL_VECTORS)],
    PRUNING: [("_orig", "_mask")],
}
_HOOKED = re.compile(r"(?P<weight>.+)(?P<part>_g|_v|_u|_orig|_mask)")
_PARAMETRIZED = re.compile(r"(?P<layer>(.*?\.)??)parametrizations\.(?P<name>[^.]+)\.(?P<part>.+)")
_HOW = {
    WEIGHT_NORM: "torch.nn.utils.parametrizations.weight_norm",
    SPECTRAL_NORM: "torch.nn.utils.parametrizations.spectral_norm",
    PRUNING: "torch.nn.utils.prune.identity",
    OTHER: "torch.nn.utils.parametrize.register_parametrization",
}


@dataclass(frozen=True)
class Group:
    """The keys that make up one weight. A plain weight has an empty `kind`."""

    kind: str
    keys: tuple[str, ...]


def find_groups(state: Mapping[str, Any]) -> dict[str, Group]:
    """The reparametrized weights in a state dict, by the key that each would have if it were plain."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if found := _PARAMETRIZED.fullmatch(key):
            parts[found["layer"] + found["name"]][found["part"]] = key
        elif found := _HOOKED.fullmatch(key):
            parts[found["weight"]][found["part"]] = key
    groups = {weight: _group(own, state) for weight, own in parts.items()}
    return {weight: group for weight, group in groups.items() if group and weight not in state}


def grouped_keys(state: Mapping[str, Any]) -> set[str]:
    """The keys that hold a part of a reparametrized weight."""
    return {key for group in find_groups(state).values() for key in group.keys}


def _group(parts: dict[str, str], state: Mapping[str, Any]) -> Group | None:
    """The weight that these keys make up. None if they only happen to end in such a suffix as `_v`."""
    first = next(iter(parts.values()))
    found = _PARAMETRIZED.fullmatch(first)
    # A second parametrization need have no tensors, and then shows only among the state dict's layers.
    is_chain = found and f"{first.removesuffix(found['part'])}1" in (layer_versions(state) or ())
    if not is_chain and (known := _known_group(parts, state)):
        return known
    return Group(OTHER, tuple(parts.values())) if found or "_orig" in parts else None


def _known_group(parts: dict[str, str], state: Mapping[str, Any]) -> Group | None:
    for kind, spellings in _PARTS.items():
        for names in spellings:
            if set(names) == set(parts):
                keys = tuple(parts[name] for name in names)
                if _shapes_fit(kind, *(state[key] for key in keys)):
                    return Group(kind, keys)
    return None


def _shapes_fit(kind: str, first: Tensor, second: Tensor, third: Tensor | None = None) -> bool:
    if kind == WEIGHT_NORM:
        return _norm_dim(first, second) is not None
    if third is None:
        return first.shape == second.shape
    return second.dim() == third.dim() == 1 and len(second) in first.shape and len(second) * len(third) == first.numel()


def _norm_dim(magnitude: Tensor, direction: Tensor) -> int | None:
    """The `dim` of weight norm, as the magnitude's shape shows it. -1 stands for the norm of the whole tensor."""
    if not magnitude.dim():
        return -1
    for dim in range(direction.dim()):
        if magnitude.shape == tuple(size if each == dim else 1 for each, size in enumerate(direction.shape)):
            return dim
    return None


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor, layer: nn.Module | None) -> Tensor:
    """The weight as the layer computes it in eval mode. Where the shapes leave `dim` open, the vectors show it."""
    usual = int(getattr(layer, "transposed", False))
    dims = sorted((dim for dim, size in enumerate(weight.shape) if size == len(left)), key=lambda dim: dim != usual)
    images = [torch.mv(weight.movedim(dim, 0).flatten(1), right) for dim in dims]
    # Power iteration leaves `left` parallel to the image of `right`.
    closest = max(images, key=lambda image: float(torch.dot(left, image) / image.norm()))
    image = closest if torch.dot(left, closest) > 0.99 * closest.norm() else images[0]
    return weight / torch.dot(left, image)


def _effective(group: Group, state: Mapping[str, Any], model: nn.Module, key: str, dtype: torch.dtype) -> Tensor:
    saved = [state[name].detach() for name in group.keys]
    parts = [tensor.to(torch.promote_types(saved[0].dtype, dtype)) for tensor in saved]
    if group.kind == WEIGHT_NORM:
        return weight_norm(parts[0], parts[1], _norm_dim(*parts) or 0)
    if group.kind == PRUNING:
        return parts[0] * parts[1]
    return _spectral_norm(parts[0], parts[1], parts[2], dict(model.named_modules()).get(key.rpartition(".")[0]))


def _weights(state: Mapping[str, Any]) -> dict[str, Group]:
    """Every weight in a state dict, plain or not."""
    grouped = grouped_keys(state)
    return {key: Group("", (key,)) for key in state if key not in grouped} | find_groups(state)


@dataclass(frozen=True)
class Difference:
    """A weight that the file and the model store in different ways."""

    weight: str
    saved: Group
    own: Group

    def cause(self) -> str:
        ways = [f"under {group.kind}" if group.kind else "as a plain weight" for group in (self.saved, self.own)]
        other = " of another form" if ways[0] == ways[1] else ""
        return f"{self.weight} was saved {ways[0]}, but the model has it {ways[1]}{other}."

    def fix(self) -> str:
        if not self.saved.kind:
            return f"load the file into the model first, and apply {self.own.kind} afterwards."
        instead = f", in place of {self.own.kind}" if self.own.kind not in ("", self.saved.kind) else ""
        return f"set that layer up as in training, with {_HOW[self.saved.kind]}{instead}, and then load."


@dataclass(frozen=True)
class Reconciled:
    """`computed` has the kind of each weight that was worked out from its parts. `differences` have no conversion."""

    state: Mapping[str, Any]
    computed: dict[str, str]
    differences: list[Difference]

    def announce(self, path: str) -> None:
        for kind in dict.fromkeys(self.computed.values()):
            names = format_names((key for key, own in self.computed.items() if own == kind), most=1)
            echo(f"load_model: {path} has {names} under {kind}, so the model got the effective weights.")


def reconcile(state: Mapping[str, Any], model: nn.Module, own: Mapping[str, Any]) -> Reconciled:
    """Store each weight of `state` as the model does, wherever that is exact."""
    renames: dict[str, str] = {}
    effective = {}
    computed = {}
    differences = []
    for saved_key, pair in _stored_differently(state, own).items():
        key = pair.weight
        if pair.saved.kind in _PARTS and pair.saved.kind == pair.own.kind:  # the same in torch's other API
            renames.update(zip(pair.saved.keys, pair.own.keys, strict=True))
        elif pair.saved.kind in _PARTS and not pair.own.kind and isinstance(own[key], Tensor):
            effective[saved_key] = pair
            computed[key] = pair.saved.kind
        else:
            differences.append(pair)
    result = rename_state(state, renames)
    for saved_key, pair in effective.items():
        for name in pair.saved.keys:
            del result[name]
        result[saved_key] = _effective(pair.saved, state, model, pair.weight, own[pair.weight].dtype)
    return Reconciled(result, computed, differences)


def _stored_differently(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Difference]:
    """The weights that both sides have, but not as the same tensors, by the file's name for each."""
    saved_weights = _weights(state)
    own_weights = _weights(own)
    direct = match_keys(state, own)
    found = {}
    for saved_key, key in match_keys(saved_weights, own_weights).items():
        pair = Difference(key, saved_weights[saved_key], own_weights[key])
        is_plain = not (pair.saved.kind or pair.own.kind)
        if not is_plain and {direct.get(name) for name in pair.saved.keys} != set(pair.own.keys):
            found[saved_key] = pair
    return found

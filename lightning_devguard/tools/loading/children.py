"""Find a bare network's weights among those of a module that held it, such as a LightningModule."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_devguard.files.keys import match_keys, strip_wrapper_names
from lightning_devguard.tools.loading.mismatch import shape_fits


def fitting_prefixes(state: Mapping[str, Any], model: nn.Module) -> list[str]:
    """The prefixes, such as "model.", under which `state` has the keys and shapes of `model` and no others."""
    own = model.state_dict()
    return [prefix for prefix in candidate_prefixes(state, own) if _fits(child_state(state, prefix), own)]


def candidate_prefixes(state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """The prefixes under which `state` has any of the keys in `own`."""
    wanted = {strip_wrapper_names(key) for key in own}
    prefixes: dict[str, str] = {}
    for key in state:
        parts = key.split(".")
        for depth in range(1, len(parts)):
            if strip_wrapper_names(".".join(parts[depth:])) in wanted:
                prefix = ".".join(parts[:depth]) + "."
                # "model." and "model._orig_mod." are one child.
                prefixes.setdefault(strip_wrapper_names(prefix), prefix)
    return list(prefixes.values())


def child_state(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _fits(state: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    matched = match_keys(state, own)
    return len(matched) == len(state) == len(own) and all(
        shape_fits(state[old], own[new]) for old, new in matched.items()
    )

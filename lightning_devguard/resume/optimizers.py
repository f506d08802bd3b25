"""Rebuild optimizers as training left them. Their saved state goes by position, and says nothing of devices."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_devguard.compat.patching import wrap_method
from lightning_devguard.files.keys import match_keys
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.state import tree

_EVERYTHING = 10**9  # as a budget for walking a tree
# A parameter that training added, and that is not the model's.
FOREIGN = "?"


@dataclass(frozen=True)
class Layout:
    """An optimizer's parameters by name, and how they differ from what `configure_optimizers` gave it.

    It is stored in checkpoints under these field names.
    """

    groups: list[list[str]]
    added: list[str]
    removed: list[str]


def name_parameters(model: nn.Module, initial: Sequence[Tensor]) -> dict[str, Tensor]:
    """The model's parameters by name. An optimizer's `initial` ones that are not among them get a number."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    known = set(map(id, named.values()))
    return named | {f"#{number}": tensor for number, tensor in enumerate(t for t in initial if id(t) not in known)}


def layout_of(optimizer: Optimizer, named: Mapping[str, Tensor], initial: Sequence[Tensor]) -> Layout:
    names = {id(tensor): name for name, tensor in named.items()}
    groups = [[names.get(id(tensor), FOREIGN) for tensor in group["params"]] for group in optimizer.param_groups]
    before = {names[id(tensor)] for tensor in initial}
    now = {name for group in groups for name in group}
    return Layout(groups, sorted(now - before), sorted(before - now))


def _arrange(optimizer: Optimizer, named: Mapping[str, Tensor], groups: list[list[str]]) -> None:
    del optimizer.param_groups[len(groups) :]
    for group, names in zip(optimizer.param_groups, groups, strict=False):
        group["params"][:] = [named[name] for name in names]  # in place, since LBFGS holds the same list
    for names in groups[len(optimizer.param_groups) :]:
        # Loading the state fills in the group's options. Torch takes names from all groups or from none.
        by_name = "param_names" in optimizer.param_groups[0]
        optimizer.add_param_group({"params": [(name, named[name]) if by_name else named[name] for name in names]})


def _names(groups: list[list[str]]) -> set[str]:
    return {name for group in groups for name in group}


def rebuild(optimizer: Optimizer, named: Mapping[str, Tensor], saved: Layout, path: str) -> Finding | None:
    """Give `optimizer` the saved parameters in the saved order, unless the code now asks for other ones."""
    own = layout_of(optimizer, named, ()).groups
    kind = type(optimizer).__name__
    if own == saved.groups:
        return None
    mapping = match_keys(_names([*saved.groups, saved.removed]), named)
    groups = [[mapping.get(name, name) for name in group] for group in saved.groups]
    if own == groups:
        return None
    have = _names(own)
    want = _names(groups)
    by_training = {mapping.get(name, name) for name in (*saved.added, *saved.removed)}
    if others := sorted(((have ^ want) - by_training) | (want - named.keys())):
        message = f"{kind} does not have the parameters of the saved optimizer: they differ in {format_names(others)}."
        fix = "have configure_optimizers build the saved groups, or start a new fit from the weights with load_model."
        return Finding("warning", "optimizer-differs", path, message, fix)
    _arrange(optimizer, named, groups)
    if added := sorted(want - have):
        message = f"Training had added {format_names(added)} to the parameter groups of {kind}. They were added again."
    else:
        message = f"The parameter groups of {kind} were arranged as in the saved run, so that each gets its own state."
    return Finding("note", "optimizer-rebuilt", path, message)


def skip_repeated_groups(optimizer: Any, restored: Sequence[Tensor]) -> contextlib.AbstractContextManager[object]:
    """Ignore `add_param_group` for `restored` parameters. Code that forgot having added them would raise."""
    known = set(map(id, restored))

    def add(method: Callable[[Any], None], param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if not isinstance(given, (Tensor, set)):
            given = param_group["params"] = list(given)
        tensors = [given] if isinstance(given, Tensor) else [p[1] if isinstance(p, tuple) else p for p in given]
        if not tensors or not known.issuperset(map(id, tensors)):
            method(param_group)

    return wrap_method(optimizer, "add_param_group", add)


def _unplaced_parts(checkpoint: Mapping[str, Any], *, skip_cpu: bool) -> Iterator[tuple[str, Any, Any]]:
    """The path, container and key of all in the optimizers and schedulers that loading may leave on the CPU."""
    schedulers = checkpoint.get("lr_schedulers", ())
    yield from ((f"lr_schedulers[{index}]", schedulers, index) for index in range(len(schedulers)))
    for index, saved in enumerate(checkpoint.get("optimizer_states", ())):
        path = f"optimizer_states[{index}]"
        yield from ((f"{path}.{key}", saved, key) for key in saved if key != "state")
        yield from _unplaced_state(saved, path, skip_cpu=skip_cpu)


def _unplaced_state(saved: Mapping[str, Any], path: str, *, skip_cpu: bool) -> Iterator[tuple[str, Any, Any]]:
    """Torch moves each tensor of a parameter's state to that parameter, but for the step counter of most kernels."""
    places_step = any(group.get("fused") or group.get("capturable") for group in saved.get("param_groups", ()))
    for number, state in saved.get("state", {}).items():
        if not isinstance(state, dict):
            yield f"{path}.state[{number}]", saved["state"], number
            continue
        keys = [key for key, value in state.items() if not isinstance(value, Tensor)]
        step = state.get("step")
        if isinstance(step, Tensor) and not places_step and not (skip_cpu and step.is_cpu):
            keys.append("step")
        yield from ((f"{path}.state[{number}].{key}", state, key) for key in keys)


def device_tensors(checkpoint: Mapping[str, Any]) -> list[str]:
    """The paths of the tensors that are on the device now, and that a resume must move back there."""
    parts = _unplaced_parts(checkpoint, skip_cpu=True)
    found = (tree.tensors(part[key], path, budget=_EVERYTHING) for path, part, key in parts)
    return [path for tensors in found for path, tensor in tensors if not tensor.is_cpu]


def move_to_device(checkpoint: Mapping[str, Any], paths: Sequence[str], device: torch.device) -> None:
    """Undo, for the tensors that `device_tensors` named, the move to the CPU that made the file portable."""
    wanted = set(paths)
    for path, part, key in list(_unplaced_parts(checkpoint, skip_cpu=False)):
        tensors = [tensor for at, tensor in tree.tensors(part[key], path, budget=_EVERYTHING) if at in wanted]
        if tensors:
            part[key] = tree.replace(part[key], [(tensor, tensor.to(device)) for tensor in tensors])

"""Say why a value was lost in the reload, and how to keep it."""

import math
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.checks.gaps import step_at
from lightning_devguard.parity.record.eval_record import OutputKey
from lightning_devguard.parity.record.state_copies import OrderedSet
from lightning_devguard.parity.replay.bisection import Cause
from lightning_devguard.parity.replay.state_fixes import how_to_register, how_to_save
from lightning_devguard.parity.replay.target import Override, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, SHARED_PLACES, StateKey, unsaved_state

_COLLECTIONS = (dict, list, tuple, set, frozenset)


class _Reason(NamedTuple):
    """Why a value was lost. `path` and `fix` are empty unless they are not the value's own path, and saving it."""

    kind: str
    why: str
    path: str = ""
    fix: str = ""


def _show_array(array: Tensor | np.ndarray) -> str:
    if math.prod(array.shape) == 1:
        return f"{array.item():.4g}"
    return f"{'a tensor' if isinstance(array, Tensor) else 'an array'} of shape {tuple(array.shape)}"


def _show_set(members: OrderedSet) -> str:
    """As the user's own set was printed in the live process."""
    text = "{" + ", ".join(map(show, members)) + "}" if members else "set()"
    return text if len(text) <= 50 else "a set"


def show(value: Any) -> str:
    """A value in a few words."""
    if value is MISSING:
        return "missing"
    if isinstance(value, (Tensor, np.ndarray)):
        return _show_array(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, OrderedSet):
        return _show_set(value)
    text = getattr(value, "__name__", None) or repr(value)
    is_readable = len(text) <= 50 and "\n" not in text and " at 0x" not in text
    return text if is_readable else f"a {type(value).__name__}"


def _values(live: Any, reloaded: Any) -> str:
    if show(live) == show(reloaded):
        return f"({show(live)}) has other values after a reload"
    return f"is {show(live)} in the trained model and {show(reloaded)} after a reload"


def _effect(cause: Cause) -> str:
    if cause.without.error is not None:
        return f"With the value that it has after a reload, the model raises {format_error(cause.without.error)}."
    if not cause.override.exact:
        return "The output depends on it."
    errors = [gap.relative for place, gap in cause.effect.items() if isinstance(place.key, OutputKey)]
    if math.inf in errors:
        return "That changes the output's shape."
    if errors:
        return f"That changes the output by {max(errors):.2g} (relative)."
    place = list(cause.effect)[-1]
    live = step_at(cause.with_all.record, place).metrics[str(place.key)]
    reloaded = step_at(cause.without.record, place).metrics[str(place.key)]
    return f"That changes {place.key} from {live.value:.4g} to {reloaded.value:.4g}."


def _is_reordering(a: Any, b: Any) -> bool:
    """Whether two collections hold the same members, among which are some whose hash differs between processes."""
    if not (isinstance(a, _COLLECTIONS) and isinstance(b, _COLLECTIONS)):
        return False
    views: list[tuple[Any, Any]] = [(a, b)]
    if isinstance(a, dict) and isinstance(b, dict):
        views.append((a.values(), b.values()))
    same_members = all(sorted(map(repr, ours)) == sorted(map(repr, theirs)) for ours, theirs in views)
    return same_members and any(isinstance(item, (str, tuple)) for ours, _ in views for item in ours)


def stray_layers(value: Any, model: nn.Module) -> list[nn.Module]:
    """The layers with weights in `value` that are not in the model's module tree."""
    own = set(model.modules())
    found = [leaf for _, leaf in tree.walk(value, "").leaves if isinstance(leaf, nn.Module) and leaf not in own]
    return [layer for layer in found if modules.saved_tensors(layer)]


def unregistered_layer(key: StateKey, value: Any, effect: str) -> Finding:
    message = f"{key.path} holds layers outside the module tree, so their weights are neither trained nor saved."
    return Finding("error", "unregistered-layer", key.path, f"{message} {effect}", how_to_register(key, value))


def _mode(key: StateKey, training: bool, effect: str, model: nn.Module) -> Finding:
    live = "train" if training else "eval"
    reloaded = "eval" if training else "train"
    message = f"{key.path} was validated in {live} mode, but the reloaded model has it in {reloaded} mode. {effect}"
    fix = f"remove the call of .{live}() on it from the callback or hook that makes it."
    inside = (layer for path, layer in modules.layers(model).items() if modules.is_under(path, key.owner))
    # A norm layer that is validated in train mode is a fault wherever the mode is set.
    if not (training and any(getattr(layer, "track_running_stats", False) for layer in inside)):
        fix += " If that mode is meant, set it in the model's on_validation_model_eval."
    return Finding("error", "mode-differs", key.path, message, fix)


def _forward_hook(key: StateKey, live: Any, effect: str) -> Finding:
    message = f"{key.path} has forward hooks that differ after a reload; no checkpoint holds them. {effect}"
    fix = "register the hook in the model's __init__, and nowhere else."
    if live is MISSING:
        fix = "the live model no longer has the hook: keep it there, or do not register it in __init__."
    return Finding("error", "forward-hook", key.path, message, fix)


def _value_in(model: nn.Module, key: StateKey) -> Any:
    return unsaved_state(model).get(key, MISSING)


def _unchanged(key: StateKey, untrained: Any, live: Any) -> bool:
    if key.place == "layer":
        return type(untrained).__name__ == type(live).__name__
    return same(untrained, live, torch.finfo(torch.bfloat16).eps if isinstance(live, Tensor) else 0.0)


def _blame_an_argument(key: StateKey, target: Target, untrained: nn.Module) -> _Reason | None:
    if arguments := target.constructor.arguments_for(key.path):
        names = " or ".join(f"`{name}`" for name in arguments)
        why = f"the constructor argument {names} is not in the checkpoint, so the reload used its default"
        path = arguments[0] if len(arguments) == 1 else ""
        return _Reason("unsaved-argument", why, path, "call self.save_hyperparameters() in __init__.")
    first = getattr(untrained, "hparams_initial", {})
    saved = getattr(target.module, "hparams", {})
    if edited := [name for name, value in first.items() if name in saved and not same(saved[name], value)]:
        name = key.name if key.name in edited else edited[0]
        why = f"hparams.{name} was changed after the model was built, and the reload builds it with the new value"
        return _Reason("edited-argument", why, f"hparams.{name}", "pass the final value to the constructor.")
    return None


def _was_built_alike(key: StateKey, untrained: nn.Module | None, reloaded: Any) -> bool:
    """Whether the constructor gave the same value in both processes. A copied set has lost the order that it had."""
    return untrained is not None and not isinstance(reloaded, Set) and same(_value_in(untrained, key), reloaded)


def _built_otherwise(key: StateKey, live: Any, reloaded: Any, target: Target) -> _Reason | None:
    """Why the constructor gives another value in each process, if it does."""
    again = None if key.place == "layer" else target.reloaded_again()
    if again is not None and not same(_value_in(again, key), reloaded):
        return _Reason("random-state", "it is drawn at random whenever the model is built, and is not saved")
    if _is_reordering(live, reloaded) or key.path.partition(".")[0] in target.constructor.from_sets:
        why = "it follows the order of a set, which is different in each process"
        return _Reason("set-order", why, fix="iterate over sorted(...) instead of the set.")
    return None


def _why_lost(key: StateKey, live: Any, reloaded: Any, target: Target) -> _Reason:
    untrained = None if key.place in SHARED_PLACES else target.untrained()
    if not _was_built_alike(key, untrained, reloaded) and (reason := _built_otherwise(key, live, reloaded, target)):
        return reason
    if key.place in SHARED_PLACES:
        return _Reason("global-state", f"it is a {key.place} variable of {key.owner}, which is not saved")
    if untrained is None or not _unchanged(key, _value_in(untrained, key), live):
        return _Reason("changed-by-training", "it was set or changed after the model was built, and is not saved")
    why = (
        "either the script set it between building the model and training it, or the constructor's code has changed "
        "since. No checkpoint holds it"
    )
    return _blame_an_argument(key, target, untrained) or _Reason("unsaved-state", why)


def explain_loss(override: Override, target: Target, effect: str) -> Finding:
    """The error for one value that the reload lost. `effect` is a sentence on what that does."""
    key = override.key
    reloaded = _value_in(target.module, key)
    live = override.value() if override.exact else reloaded  # of one that was too large, only the shape is known
    if key.place == "mode":
        return _mode(key, live, effect, target.module)
    if key.place == "hook":
        return _forward_hook(key, live, effect)
    if key.place != "layer" and stray_layers(live, target.module):
        return unregistered_layer(key, live, effect)
    reason = _why_lost(key, live if override.exact else MISSING, reloaded, target)
    message = f"{key.path} {_values(live, reloaded)}: {reason.why}. {effect}"
    if reason.fix:
        return Finding("error", reason.kind, reason.path or key.path, message, reason.fix)
    kind = "non-persistent-buffer" if key.place == "buffer" else reason.kind
    return Finding("error", kind, key.path, message, _fix_by_saving(key, reason, live, reloaded, target.module))


def _fix_by_saving(key: StateKey, reason: _Reason, live: Any, reloaded: Any, model: nn.Module) -> str:
    fix = how_to_save(key, live, reloaded, model)
    if reason.kind == "unsaved-state" and key.place != "layer":
        return f"pass it through a saved constructor argument, or {fix}"
    return fix


def explain_causes(causes: Iterable[Cause], target: Target) -> list[Finding]:
    """One finding for each cause; the same attribute of many layers is one."""
    groups: dict[tuple[str, str], list[Cause]] = {}
    for cause in causes:
        groups.setdefault((cause.override.key.place, cause.override.key.name), []).append(cause)
    findings = []
    for first, *others in groups.values():
        effect = _effect(first)
        if others:
            effect += f" The same goes for {format_names(other.override.key.path for other in others)}."
        findings.append(explain_loss(first.override, target, effect))
    return findings

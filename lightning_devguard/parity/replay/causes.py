"""Say why a value was lost in the reload, and how to keep it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.record.eval_record import OutputKey
from lightning_devguard.parity.replay.overrides import Cause
from lightning_devguard.parity.replay.state_fixes import how_to_register, how_to_save
from lightning_devguard.parity.replay.target import Override, Target
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import MISSING, SHARED_PLACES, StateKey, unsaved_state


def _show(value: Any) -> str:
    if value is MISSING:
        return "missing"
    if isinstance(value, (Tensor, np.ndarray)):
        kind = "a tensor" if isinstance(value, Tensor) else "an array"
        return f"{kind} of shape {tuple(value.shape)}" if np.prod(value.shape) != 1 else f"{value.item():.4g}"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = type(value).__name__ if isinstance(value, nn.Module) else getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 50 and "\n" not in text and " at 0x" not in text else f"a {type(value).__name__}"


def _values(live: Any, reloaded: Any) -> str:
    a, b = _show(live), _show(reloaded)
    return f"({a}) has other values after a reload" if a == b else f"is {a} live and {b} after a reload"


def _effect(cause: Cause) -> str:
    if cause.without.error is not None:
        return f"Without its live value the reloaded model raises {format_error(cause.without.error)}."
    if not cause.override.exact:
        return "The output depends on it."
    if errors := [gap.relative for place, gap in cause.effect.items() if isinstance(place.key, OutputKey)]:
        return "That changes the output" + (
            f" by {max(errors):.2g} (relative)." if max(errors) < np.inf else "'s shape."
        )
    loader, batch, name = list(cause.effect)[-1]
    live, reloaded = (
        run.record.steps[loader][batch].metrics[str(name)].value for run in (cause.with_all, cause.without)
    )
    return f"That changes {name} from {live:.4g} to {reloaded:.4g}."


def _is_reordering(a: Any, b: Any) -> bool:
    collections = (dict, list, tuple, set, frozenset)
    if not (isinstance(a, collections) and isinstance(b, collections)):
        return False
    views = [(a, b), (a.values(), b.values())] if isinstance(a, dict) and isinstance(b, dict) else [(a, b)]
    same_members = all(sorted(map(repr, x)) == sorted(map(repr, y)) for x, y in views)
    return same_members and any(isinstance(item, (str, tuple)) for x, _ in views for item in x)


def stray_layers(value: Any, model: nn.Module) -> list[nn.Module]:
    own = set(model.modules())
    found = [leaf for _, leaf in tree.walk(value, "").leaves if isinstance(leaf, nn.Module) and leaf not in own]
    return [layer for layer in found if modules.saved_tensors(layer)]


def unregistered_layer(key: StateKey, value: Any, effect: str) -> Finding:
    message = f"{key.path} holds layers outside the module tree, so their weights are neither trained nor saved."
    return Finding("error", "unregistered-layer", key.path, f"{message} {effect}".strip(), how_to_register(key, value))


def _mode(key: StateKey, training: bool, effect: str, model: nn.Module) -> Finding:
    live, after = ("train", "eval") if training else ("eval", "train")
    message = f"{key.path} was validated in {live} mode, but is in {after} mode when the reloaded model is. {effect}"
    fix = f"remove the call of .{live}() on it from the callback or hook that makes it."
    inside = (layer for path, layer in modules.layers(model).items() if modules.is_under(path, key.owner))
    # A norm layer that is validated in train mode is a fault wherever the mode is set.
    if not (training and any(getattr(layer, "track_running_stats", False) for layer in inside)):
        fix += " If that mode is meant, set it in the model's on_validation_model_eval."
    return Finding("error", "mode-differs", key.path, message, fix)


def _value_in(model: nn.Module, key: StateKey) -> Any:
    return unsaved_state(model).get(key, MISSING)


def _why_lost(key: StateKey, live: Any, reloaded: Any, target: Target, keep: str) -> tuple[str, str, str, str]:
    """The finding's kind and path, the reason and the fix. `keep` is the fix that saves the value itself."""
    buffer = "non-persistent-buffer" if key.place == "buffer" else None
    again = None if key.place == "layer" else target.reloaded_again()
    if again is not None and not same(_value_in(again, key), reloaded):
        why = "it is drawn at random whenever the model is built, and is not saved"
        return buffer or "random-state", key.path, why, keep
    if _is_reordering(live, reloaded) or key.path.partition(".")[0] in target.constructor.from_sets:
        why = "it follows the order of a set, which is different in each process"
        return "set-order", key.path, why, "iterate over sorted(...) instead of the set."
    if key.place in SHARED_PLACES:
        why = f"it is a {key.place} variable of {key.owner}, which is not saved"
        return "global-state", key.path, why, keep
    if (untrained := target.untrained()) is None or not _unchanged(key, _value_in(untrained, key), live):
        why = "it was set or changed after the model was built, and is not saved"
        return buffer or "changed-by-training", key.path, why, keep
    if blamed := _blame_an_argument(key, target, untrained):
        return blamed
    why = "it had its live value before training began, but the constructor does not give it that value"
    fix = keep if key.place == "layer" else f"pass it through a saved constructor argument, or {keep}"
    return buffer or "unsaved-state", key.path, why, fix


def _blame_an_argument(key: StateKey, target: Target, untrained: nn.Module) -> tuple[str, str, str, str] | None:
    if arguments := target.constructor.arguments_for(key.path):
        names = " or ".join(f"`{name}`" for name in arguments)
        why = f"the constructor argument {names} is not in the checkpoint, so the reload used its default"
        path = arguments[0] if len(arguments) == 1 else key.path
        return "unsaved-argument", path, why, "call self.save_hyperparameters() in __init__."
    first, saved = getattr(untrained, "hparams_initial", {}), getattr(target.module, "hparams", {})
    if edited := [name for name, value in first.items() if name in saved and not same(saved[name], value)]:
        name = key.name if key.name in edited else edited[0]
        why = f"hparams.{name} was changed after the model was built, and the reload builds it with the new value"
        return "edited-argument", f"hparams.{name}", why, "pass the final value to the constructor."
    return None


def _unchanged(key: StateKey, untrained: Any, live: Any) -> bool:
    if key.place == "layer":
        return type(untrained).__name__ == type(live).__name__
    return same(untrained, live, torch.finfo(torch.bfloat16).eps if isinstance(live, Tensor) else 0.0)


def explain_loss(override: Override, target: Target, effect: str) -> Finding:
    """The error for one value that the reload lost. `effect` is a sentence on what that does."""
    key, reloaded = override.key, _value_in(target.module, override.key)
    live = override.value() if override.exact else reloaded  # of one that was too large, only the shape is known
    if key.place == "mode":
        return _mode(key, live, effect, target.module)
    if key.place == "hook":
        message = f"{key.path} has forward hooks that differ after a reload; no checkpoint holds them. {effect}"
        fix = "register the hook in the model's __init__, and nowhere else."
        if live is MISSING:
            fix = "the live model no longer has the hook: keep it there, or do not register it in __init__."
        return Finding("error", "forward-hook", key.path, message, fix)
    if key.place != "layer" and stray_layers(live, target.module):
        return unregistered_layer(key, live, effect)
    keep = how_to_save(key, live, reloaded, target.module)
    kind, path, why, fix = _why_lost(key, live if override.exact else MISSING, reloaded, target, keep)
    fix = fix if override.exact else keep
    return Finding("error", kind, path, f"{key.path} {_values(live, reloaded)}: {why}. {effect}", fix)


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

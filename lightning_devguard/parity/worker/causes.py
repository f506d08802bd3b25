"""Say why a culprit's value was lost, and how to keep it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.constructor import Constructor
from lightning_devguard.parity.worker.overrides import Culprit
from lightning_devguard.parity.worker.target import Observation
from lightning_devguard.state import modules, tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.unsaved import Missing, StateKey, slots

_LOSS = re.compile(r"loss|elbo|nll|objective|penalty|(?<![a-z])(kld?|reg)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Witnesses:
    """Other instances of the model, made only when a cause is wanted: a second reload, and the untrained one."""

    model: nn.Module
    reloaded_again: Callable[[], nn.Module | None]
    untrained: Callable[[], nn.Module | None]
    constructor: Constructor


def _show(value: Any) -> str:
    if value is Missing:
        return "missing"
    if isinstance(value, (Tensor, np.ndarray)):
        kind = "a tensor" if isinstance(value, Tensor) else "an array"
        return f"{kind} of shape {tuple(value.shape)}" if np.prod(value.shape) != 1 else f"{value.item():.4g}"
    text = type(value).__name__ if isinstance(value, nn.Module) else getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 50 and "\n" not in text else f"a {type(value).__name__}"


def _values(live: Any, reloaded: Any) -> str:
    a, b = _show(live), _show(reloaded)
    return f"({a}) has other values after a reload" if a == b else f"is {a} live and {b} after a reload"


def _effect(culprit: Culprit, restored: Observation) -> str:
    effect = culprit.effect
    if effect.error is not None:
        return f"Without its live value the reloaded model raises {format_error(effect.error)}."
    if effect.outputs:
        error = max(effect.outputs.values())
        return "That changes the output" + (f" by {error:.2g} (relative)." if error != float("inf") else "'s shape.")
    name = effect.metrics[0]
    live, reloaded = restored.metrics[name].value, culprit.without.metrics[name].value
    return f"That changes {name} from {live:.4g} to {reloaded:.4g} on the first batch."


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


def unregistered_layer(slot: StateKey, value: Any, effect: str) -> Finding:
    container = "nn.ModuleDict" if isinstance(value, dict) else "nn.ModuleList"
    message = f"{slot.path} holds layers outside the module tree, so their weights are neither trained nor saved."
    return Finding("error", "unregistered-layer", slot.path, f"{message} {effect}".strip(), f"make it an {container}.")


def _keep(slot: StateKey, value: Any) -> str:
    if slot.place == "buffer":
        return f'drop persistent=False from register_buffer("{slot.name}", ...).'
    if isinstance(value, (Tensor, np.ndarray)):
        return f'make it a buffer: self.register_buffer("{slot.name}", ...) in __init__.'
    return "keep it in a buffer (register_buffer), or save it through get_extra_state and set_extra_state."


def _mode(slot: StateKey, training: bool, effect: str) -> Finding:
    live, after = ("train", "eval") if training else ("eval", "train")
    message = f"{slot.path} was validated in {live} mode, but is in {after} mode when the reloaded model is. {effect}"
    fix = (
        "find the callback or hook that calls .train() or .eval() on it, and set the mode in on_validation_model_eval."
    )
    return Finding("error", "mode-differs", slot.path, message, fix)


def _cause(slot: StateKey, live: Any, witnesses: Witnesses, effect: str) -> Finding:
    def value_in(model: nn.Module | None) -> Any:
        return None if model is None else [slots(model).get(slot, Missing)]

    def finding(kind: str, why: str, fix: str, path: str = slot.path) -> Finding:
        return Finding("error", kind, path, f"{slot.path} {_values(live, reloaded)}: {why}. {effect}", fix)

    (reloaded,) = value_in(witnesses.model)
    if slot.place == "mode":
        return _mode(slot, live, effect)
    if slot.place == "hook":
        message = f"{slot.path} has forward hooks that differ after a reload; no checkpoint holds them. {effect}"
        return Finding("error", "forward-hook", slot.path, message, "register the hook in the model's __init__.")
    if slot.place != "layer" and stray_layers(live, witnesses.model):
        return unregistered_layer(slot, live, effect)
    again = value_in(witnesses.reloaded_again())
    if again is not None and slot.place != "layer" and not same(again[0], reloaded):
        kind = "non-persistent-buffer" if slot.place == "buffer" else "random-state"
        return finding(kind, "it is drawn at random whenever the model is built, and is not saved", _keep(slot, live))
    if _is_reordering(live, reloaded) or slot.path.partition(".")[0] in witnesses.constructor.from_sets:
        why = "it follows the order of a set, which is different in each process"
        return finding("set-order", why, "iterate over sorted(...) instead of the set.")
    if slot.place in ("global", "class"):
        why = f"it is a {'global' if slot.place == 'global' else 'class'} variable of {slot.owner}, which is not saved"
        return finding("global-state", why, "keep it on the model, in a buffer or as a saved argument.")
    untrained = value_in(witnesses.untrained())
    if untrained is None or not _unchanged(slot, untrained[0], live):
        kind = "non-persistent-buffer" if slot.place == "buffer" else "changed-by-training"
        why = "it was set or changed after the model was built, and is not saved"
        return finding(kind, why, "build it in __init__." if slot.place == "layer" else _keep(slot, live))
    if arguments := witnesses.constructor.arguments_for(slot.path):
        names = " or ".join(f"`{name}`" for name in arguments)
        why = f"the constructor argument {names} is not in the checkpoint, so the reload used its default"
        path = arguments[0] if len(arguments) == 1 else slot.path
        return finding("unsaved-argument", why, "call self.save_hyperparameters() in __init__.", path)
    if edited := _edited_hyperparameters(witnesses):
        name = slot.name if slot.name in edited else edited[0]
        why = f"hparams.{name} was changed after the model was built, and the reload builds it with the new value"
        return finding("edited-argument", why, "pass the final value to the constructor.", f"hparams.{name}")
    why = "it had its live value before training began, but the constructor does not give it that value"
    kind = "non-persistent-buffer" if slot.place == "buffer" else "unsaved-state"
    return finding(kind, why, f"pass it through a saved constructor argument, or {_keep(slot, live)}")


def _edited_hyperparameters(witnesses: Witnesses) -> list[str]:
    first, saved = getattr(witnesses.untrained(), "hparams_initial", {}), getattr(witnesses.model, "hparams", {})
    plain = {name: value for name, value in first.items() if isinstance(value, (int, float, str))}
    return [name for name, value in plain.items() if name in saved and not same(saved[name], value)]


def _unchanged(slot: StateKey, untrained: Any, live: Any) -> bool:
    if slot.place == "layer":
        return type(untrained).__name__ == type(live).__name__
    return same(untrained, live, torch.bfloat16 if isinstance(live, Tensor) else torch.float32)


def is_bookkeeping(
    culprit: Culprit, base: Observation, own: dict[StateKey, Any], responds: Callable[[str], bool]
) -> bool:
    """Whether only the step's own accounting needs the value, and not what the model predicts."""
    effect, slot = culprit.effect, culprit.transplant.slot
    if effect.error is not None:
        return not culprit.without.error_in_layer
    if any(_is_prediction(culprit, key) for key in effect.outputs):
        return False
    if not same(base.slots_after.get(slot, Missing), own.get(slot, Missing)) and base.error is None:
        return True  # a running total that validation itself keeps
    return not any(responds(name) for name in effect.metrics if not _LOSS.search(name))


def _is_prediction(culprit: Culprit, key: tuple[int, str]) -> bool:
    sketch = culprit.without.outputs.get(key)
    return sketch is None or (bool(sketch.shape) and key not in culprit.without.losses)


def explain_culprits(culprits: Iterable[Culprit], restored: Observation, witnesses: Witnesses) -> list[Finding]:
    """One finding for each cause; the same attribute of many layers is one."""
    groups: dict[tuple[str, str], list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault((culprit.transplant.slot.place, culprit.transplant.slot.name), []).append(culprit)
    findings = []
    for first, *others in groups.values():
        effect = _effect(first, restored)
        if others:
            effect += f" The same goes for {format_names(other.transplant.slot.path for other in others)}."
        findings.append(_cause(first.transplant.slot, first.transplant.value(), witnesses, effect))
    return findings

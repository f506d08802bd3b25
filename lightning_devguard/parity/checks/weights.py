"""Are the saved tensors the same after a reload? Exactly, with no tolerance."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.record.reference import LiveWeights
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import TensorChecksum, WeightSnapshot

Tensors = Mapping[str, Tensor]
Checksums = Mapping[str, TensorChecksum]

# By what is wrong with a tensor: the finding's kind, what follows the tensor's name, and the fix.
_FAULTS = {
    "not finite": (
        "non-finite",
        "holds NaN or infinity.",
        "if your own code puts NaN or infinity there, correct that. Otherwise training diverged: load an earlier "
        "file's weights, and train with a lower learning rate or gradient clipping. A resume with ckpt_path would "
        "restore the old rate.",
    ),
    "swapped": (
        "validated-not-saved",
        "had other values during validation than the checkpoint holds: the validated weights are not the saved "
        "ones, so the logged metrics belong to a model that the file does not contain.",
        "save the weights that you swap in (put them into checkpoint['state_dict'] in on_save_checkpoint), or use "
        "the WeightAveraging callback of Lightning 2.6 and later.",
    ),
    "not in the file": (
        "key-missing",
        "is not in the checkpoint, and the reloaded model has other values there.",
        "stop removing or renaming it in state_dict or on_save_checkpoint, and load with strict=True.",
    ),
    "trained": (
        "key-missing",
        "has changed since the model was built, but is not in the checkpoint.",
        "save it too, or keep it from changing: freeze it, and keep a frozen norm layer in eval mode.",
    ),
    "wrong in the file": (
        "key-changed",
        "has other values in the checkpoint than in the live model.",
        "stop changing or casting it in on_save_checkpoint, state_dict or a state_dict hook.",
    ),
    "not loaded": (
        "key-ignored",
        "is right in the checkpoint, but the reloaded model has other values: loading skips or overwrites it.",
        "stop renaming, casting or re-initialising it in on_load_checkpoint, load_state_dict or load_fn.",
    ),
    "only live": (
        "key-ignored",
        "is part of the live model, but the reloaded model has no such tensor.",
        "create it in __init__ (or configure_model), save the arguments that decide it, and load with strict=True.",
    ),
    "only reloaded": (
        "key-missing",
        "is part of the reloaded model but not of the live one, so it keeps its initial values.",
        "save the arguments that shape the model with self.save_hyperparameters(), and load with strict=True.",
    ),
}


@dataclass(frozen=True)
class Expected:
    """The weights that a reload must give.

    Attributes:
        validated: Whether the recorded validation ran with these weights.
        swapped: The keys that had other values for the length of that validation.
    """

    checksums: Checksums
    validated: bool
    swapped: list[str]


@dataclass(frozen=True)
class WeightsResult:
    """What the comparison of the saved tensors found.

    Attributes:
        validated: Whether the recorded validation ran with the weights that the file must hold.
        unknown: The keys that the file lacks and that a scrambled copy cannot supply.
    """

    findings: list[Finding]
    validated: bool
    unknown: list[str]


def matches(checksums: Checksums, tensors: Tensors, key: str, live: LiveWeights) -> bool:
    return key in checksums and key in tensors and checksums[key].matches(tensors[key], rounded=live.from_file)


def _expected_after_validation(
    live: LiveWeights, in_file: Tensors, swapped: list[str], saves_others: bool
) -> Expected | None:
    """For a file that was saved right after a validation. None if that validation says nothing of it."""
    assert live.validated is not None
    changed = [key for key in live.validated | live.saved if live.validated.get(key) != live.saved.get(key)]
    if all(matches(live.validated, in_file, key, live) for key in changed):
        return Expected(live.validated, True, [])
    if live.from_file:
        return Expected(live.saved, True, swapped)
    if swapped and not saves_others:
        return Expected(live.saved, set(changed) <= set(swapped), swapped)
    return None


def expected_weights(live: LiveWeights, in_file: Tensors) -> Expected:
    """The file may hold the validated weights, the live ones as it was saved, or others on purpose."""
    swapped = [key for key in live.swapped if key in live.saved and key in in_file]
    saves_others = not all(matches(live.saved, in_file, key, live) for key in swapped)
    if live.validated is not None and (expected := _expected_after_validation(live, in_file, swapped, saves_others)):
        return expected
    if saves_others or live.set_aside:
        own = WeightSnapshot({key: in_file[key] for key in live.saved if key in in_file}, exact=True)
        return Expected(live.saved | own.checksums(), False, [])
    return Expected(live.saved, False, swapped)


def _has_diverged(key: str, tensor: Tensor) -> bool:
    """Other tensors may hold an infinity on purpose, as masks and observers do; if that hurts, the output shows it."""
    learned = tensor.requires_grad or key.endswith(modules.RUNNING_STATISTICS)
    if not learned or tensor.layout is not torch.strided:
        return False
    # The sum is several times faster, but it can also overflow.
    return not (tensor.detach().sum().isfinite() or tensor.isfinite().all())


def _fault(key: str, live: LiveWeights, expected: Checksums, reloaded: Tensors, in_file: Tensors) -> str | None:
    """What is wrong with one tensor, as a key of `_FAULTS`. The file's own tensor shows where a value was lost."""
    if key not in reloaded:
        return "only live"
    if key not in expected:
        return "only reloaded"
    if matches(expected, reloaded, key, live):
        return "not finite" if _has_diverged(key, reloaded[key]) else None
    if key not in in_file:
        return "not in the file"
    return "not loaded" if matches(expected, in_file, key, live) else "wrong in the file"


def compare_weights(
    live: LiveWeights, expected: Expected, reloaded: Tensors, in_file: Tensors, made_up: Collection[str]
) -> WeightsResult:
    """Hold the reloaded model's tensors against the live checksums. The `made_up` ones had no real first values."""
    keys: dict[str, list[str]] = {fault: [] for fault in _FAULTS}
    keys["swapped"] = expected.swapped
    unknown = []
    for key in {**expected.checksums, **reloaded}:
        fault = _fault(key, live, expected.checksums, reloaded, in_file)
        if fault == "not in the file" and key in made_up:
            unknown.append(key)
            fault = None if key in live.passed_in else "trained"
        if fault is not None:
            keys[fault].append(key)
    findings = [
        Finding("error", kind, keys[fault][0], f"{format_names(keys[fault])} {message}", fix)
        for fault, (kind, message, fix) in _FAULTS.items()
        if keys[fault]
    ]
    return WeightsResult(findings, expected.validated, unknown)

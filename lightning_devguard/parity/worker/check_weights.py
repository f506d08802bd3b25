"""Question 1: are the saved tensors the same? Exactly, with no tolerance."""

import math
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.state_copies import ModelState
from lightning_devguard.state import modules


def _error(kind: str, keys: list[str], message: str, fix: str) -> list[Finding]:
    return [Finding("error", kind, keys[0], f"{format_names(keys)} {message}", fix)] if keys else []


def rounded_keys(model: nn.Module, state: ModelState) -> list[str]:
    """The float64 tensors that loading rounded to float32, and left alone otherwise."""
    own = modules.saved_tensors(model)
    return [key for key, live in state.digests.items() if key in own and live.matches_when_rounded(own[key])]


def compare_saved(
    model: nn.Module,
    state: ModelState,
    in_file: Mapping[str, Tensor],
    swapped: Collection[str] = (),
    invented: Collection[Tensor] = (),
) -> list[Finding]:
    """Hold the reloaded `model` against the live digests. The file's own tensors show where a value was lost.

    `invented` tensors are the scrambled ones of a copy; the user's own constructor might have supplied the right ones.
    """
    own, live = modules.saved_tensors(model), state.digests
    wrong = [key for key in live if key in own and not live[key].matches(own[key])]
    scrambled = {id(tensor) for tensor in invented}
    unknown = [key for key in wrong if key not in in_file and id(own[key]) in scrambled]
    wrong = [key for key in wrong if key not in unknown and key not in swapped]
    absent = [key for key in wrong if key not in in_file]
    not_loaded = [key for key in wrong if key in in_file and live[key].matches(in_file[key])]
    altered = [key for key in wrong if key in in_file and key not in not_loaded]
    findings = [
        *_error(
            "validated-not-saved",
            list(swapped),
            "had other values during validation than the checkpoint holds: the validated weights are not the saved "
            "ones, so the logged metrics belong to a model that the file does not contain.",
            "save the weights that you swap in (put them into checkpoint['state_dict'] in on_save_checkpoint), or use "
            "Lightning's WeightAveraging callback.",
        ),
        *_error(
            "key-missing",
            absent,
            "is not in the checkpoint, and the reloaded model has other values there.",
            "stop removing or renaming it in state_dict or on_save_checkpoint, and load with strict=True.",
        ),
        *_error(
            "key-changed",
            altered,
            "has other values in the checkpoint than in the live model.",
            "look for an on_save_checkpoint or state_dict hook that changes or casts it.",
        ),
        *_error(
            "key-ignored",
            not_loaded,
            "is right in the checkpoint, but the reloaded model has other values: loading skips or overwrites it.",
            "look at on_load_checkpoint, load_state_dict and load_fn for a rename, a cast or a re-initialisation.",
        ),
        *_error(
            "key-ignored",
            [key for key in live if key not in own],
            "is part of the live model, but the reloaded model has no such tensor.",
            "create it in __init__ (or configure_model), save the arguments that decide it, and load with strict=True.",
        ),
        *_error(
            "key-missing",
            [key for key in own if key not in live],
            "is part of the reloaded model but not of the live one, so it keeps its initial values.",
            "save the arguments that shape the model with self.save_hyperparameters(), and load with strict=True.",
        ),
    ]
    if unknown:
        reason = f"{format_names(unknown)} is not in the checkpoint, and only your own constructor call can supply it"
        findings.append(unverified(unknown[0], reason, "pass DeviceGuard(load_fn=...).", expected=True))
    return findings


def non_finite(state: ModelState) -> list[Finding]:
    """Other tensors may hold an infinity on purpose, as masks and observers do; if that hurts, the output shows it."""
    keys = [
        key
        for key, digest in state.digests.items()
        if not math.isfinite(digest.norm) and (key in state.trainable or key.endswith(("running_mean", "running_var")))
    ]
    fix = "training diverged: resume from an earlier checkpoint with a lower learning rate or gradient clipping."
    return _error("non-finite", keys, "holds NaN or infinity.", fix)

"""Are the saved tensors the same after a reload? Exactly, with no tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.record.reference import LiveWeights
from lightning_devguard.parity.replay.target import Target
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import TensorChecksum, WeightSnapshot

# By what is wrong with a tensor: the finding's kind, what follows the tensor's name, and the fix.
_FAULTS = {
    "not finite": (
        "non-finite",
        "holds NaN or infinity.",
        "if your own code writes to it, mend that. Otherwise training diverged: load an earlier file's weights, and "
        "train with a lower learning rate or gradient clipping. A resume with ckpt_path would restore the old rate.",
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
class WeightsResult:
    """What the comparison of the saved tensors found.

    Attributes:
        validated: Whether the recorded validation ran with the weights that the file must hold.
        unknown: The keys that the file lacks and that a scrambled copy cannot supply.
    """

    findings: list[Finding]
    validated: bool
    unknown: list[str]


def _matches(
    checksums: Mapping[str, TensorChecksum], tensors: Mapping[str, Tensor], key: str, live: LiveWeights
) -> bool:
    return key in checksums and key in tensors and checksums[key].matches(tensors[key], rounded=live.from_file)


def _expected(live: LiveWeights, in_file: Mapping[str, Tensor]) -> tuple[dict[str, TensorChecksum], bool, list[str]]:
    """The checksums that a reload must give, whether those weights were validated, and the keys swapped for that."""
    swapped = [key for key in live.swapped if key in live.saved and key in in_file]
    saves_others = not all(_matches(live.saved, in_file, key, live) for key in swapped)
    if live.validated is not None:
        changed = [key for key in live.validated | live.saved if live.validated.get(key) != live.saved.get(key)]
        if all(_matches(live.validated, in_file, key, live) for key in changed):
            return live.validated, True, []
        if live.from_file:
            return live.saved, True, swapped
        if swapped and not saves_others:
            return live.saved, set(changed) <= set(swapped), swapped
    if saves_others or live.set_aside:
        own = WeightSnapshot({key: in_file[key] for key in live.saved if key in in_file}, exact=True)
        return live.saved | own.checksums(), False, []
    return live.saved, False, swapped


def _not_swapped_by_the_model(live: LiveWeights, swapped: list[str], target: Target, validated: bool) -> list[str]:
    """Leave out the tensors that `eval()` and the start hooks change here too, as a layer that merges weights does."""
    if not swapped or (prepared := target.run(batches=0).weights) is None:
        return swapped
    loaded = WeightSnapshot(modules.saved_tensors(target.module))
    before, during = loaded.values(swapped), prepared.values(loaded.changed_keys(prepared))

    def reproduced(key: str) -> bool:
        sample = live.swapped[key]
        ours, start, theirs = (values[: len(sample)].double() for values in (during[key], before[key], sample))
        rounding = torch.finfo(sample.dtype).eps * theirs.norm() if sample.is_floating_point() else 0
        return not validated or bool((ours - theirs).norm() <= 0.05 * (start - theirs).norm() + rounding)

    return [key for key in swapped if key not in during or not reproduced(key)]


def changed_again(live: LiveWeights, target: Target) -> list[Finding]:
    """Name the tensors that the file holds as they were validated, and that `eval()` or a start hook then changes."""
    if (prepared := target.run(batches=0).weights) is None:
        return []
    changed = WeightSnapshot(modules.saved_tensors(target.module)).changed_keys(prepared)
    if not (keys := [key for key in changed if _matches(live.validated or {}, target.saved, key, live)]):
        return []
    message = (
        f"{format_names(keys)} was saved as eval() or a start hook had left it, such as with an adapter merged in. "
        "After a reload that change is made a second time, so the outputs are not the validated ones."
    )
    fix = (
        "undo the change in on_validation_epoch_end, which comes before ModelCheckpoint saves. For a layer that merges "
        "in eval(), call its train() there."
    )
    return [Finding("error", "saved-merged", keys[0], message, fix)]


def _restore_float64(target: Target) -> list[Finding]:
    """Loading a float64 file builds a float32 model. Give it the file's values, if rounding is all that it lost."""
    own, in_file = modules.saved_tensors(target.module), target.saved
    wide = [
        key for key in own if key in in_file and (in_file[key].dtype, own[key].dtype) == (torch.float64, torch.float32)
    ]
    if not (rounded := [key for key in wide if torch.equal(in_file[key].float(), own[key])]):
        return []
    own = modules.saved_tensors(target.module.to(torch.float64))
    for key in rounded:
        own[key].data = in_file[key].clone()
    message = "The file is float64, but loading it builds a float32 model. It was checked in float64."
    return [Finding("note", "precision", rounded[0], message, "load it with load_model.")]


def _has_diverged(key: str, tensor: Tensor) -> bool:
    """Other tensors may hold an infinity on purpose, as masks and observers do; if that hurts, the output shows it."""
    learned = tensor.requires_grad or key.endswith(modules.RUNNING_STATISTICS)
    return learned and tensor.layout is torch.strided and not bool(tensor.isfinite().all())


def check_weights(live: LiveWeights, target: Target) -> WeightsResult:
    """Hold the reloaded model against the live checksums. The file's own tensors show where a value was lost."""
    findings = _restore_float64(target)
    own, in_file = modules.saved_tensors(target.module), target.saved
    expected, validated, swapped = _expected(live, in_file)
    wrong = [key for key in expected if key in own and not _matches(expected, own, key, live)]
    scrambled = {id(tensor) for tensor in target.scrambled}
    unknown = [key for key in wrong if key not in in_file and id(own[key]) in scrambled]
    keys = {
        "not finite": [key for key, tensor in own.items() if key not in wrong and _has_diverged(key, tensor)],
        "swapped": _not_swapped_by_the_model(live, swapped, target, validated),
        "not in the file": [key for key in wrong if key not in in_file and key not in unknown],
        "trained": [key for key in unknown if key not in live.passed_in],
        "wrong in the file": [key for key in wrong if key in in_file and not _matches(expected, in_file, key, live)],
        "not loaded": [key for key in wrong if _matches(expected, in_file, key, live)],
        "only live": [key for key in expected if key not in own],
        "only reloaded": [key for key in own if key not in expected],
    }
    for fault, (kind, message, fix) in _FAULTS.items():
        if keys[fault]:
            findings.append(Finding("error", kind, keys[fault][0], f"{format_names(keys[fault])} {message}", fix))
    return WeightsResult(findings, validated, unknown)

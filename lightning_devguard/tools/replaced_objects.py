"""Find the objects that `convert` turns into plain data, and that the model's own code expects back."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_devguard.files.find_weights import is_lightning
from lightning_devguard.files.placeholders import contents
from lightning_devguard.findings import Finding, Severity, format_names
from lightning_devguard.tools.loading.hooks import TRAINER_KEYS
from lightning_devguard.tools.loading.hyperparameters import saved_hyperparameters
from lightning_devguard.tools.sanitize import Change, sanitize

# Objects of these packages hold settings, which many checkpoints keep only for the record.
_SETTINGS = ("argparse.", "omegaconf.", "types.")


def replaced_objects(content: Any) -> tuple[list[Change], list[Change]]:
    """The replaced objects that go to a LightningModule's constructor, and those that go to its load hook."""
    content = contents(content)
    if not is_lightning(content):
        return [], []
    own_entries = {key: value for key, value in content.items() if key not in {*TRAINER_KEYS, "state_dict"}}
    return _first_of_each(saved_hyperparameters(content)), _first_of_each(own_entries)


def _first_of_each(entries: Mapping[Any, Any]) -> list[Change]:
    found = []
    for key, value in entries.items():
        _, changes = sanitize({key: value})
        found += [change for change in changes if change.lost_class][:1]
    return found


def describe(changes: Iterable[Change]) -> str:
    return format_names(f"{change.path} ({change.lost_class})" for change in changes)


def findings_on(arguments: list[Change], entries: list[Change], source: str) -> list[Finding]:
    """An object that a hook has saved is an error: the hook that reads it cannot be given another."""
    keep = f"go on using {source}, with load_model(..., weights_only=False) if you trust it"
    findings = []
    if arguments:
        message = (
            f"These hyperparameters are now plain data: {describe(arguments)}. "
            "A constructor that uses them as objects cannot rebuild the model from the new file."
        )
        fix = f"build the model yourself and pass the instance to load_model, or {keep}."
        findings.append(Finding("warning", "replaced-objects", arguments[0].path, message, fix))
    if entries:
        message = (
            f"These entries are now plain data: {describe(entries)}. The model's own code saved them, so its "
            "on_load_checkpoint or its library's loader is likely to fail on the new file. The weights are whole."
        )
        only_settings = all(str(entry.lost_class).startswith(_SETTINGS) for entry in entries)
        severity: Severity = "warning" if only_settings else "error"
        findings.append(Finding(severity, "replaced-objects", entries[0].path, message, f"{keep}."))
    return findings

"""The plain data that the guard adds to a checkpoint, under one top-level key."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_devguard.findings import printable

MANIFEST_KEY = "lightning_devguard"
FORMAT_VERSION = 1
# The sidecar file, with validation samples and the live model's results, has the checkpoint's name plus this suffix.
SIDECAR_SUFFIX = ".parity"
# So has the stored report on a portable checkpoint.
REPORT_SUFFIX = ".json"
# Where checkpoints go, beside Lightning's "checkpoints", when the user names no folder.
DEFAULT_FOLDER = "portable"


class CheckpointError(ValueError):
    """A file cannot be used. The message names the cause and the fix in a line or two."""

    def parts(self) -> tuple[str, str]:
        """The cause, and the fix or nothing."""
        text = super().__str__()
        cause, _, fix = text.rpartition("\n  Fix: ")
        return (cause, fix) if cause else (text, "")

    def __str__(self) -> str:
        # Paths and keys come from outside, and may hold line breaks or a terminal's escape codes.
        return "\n  Fix: ".join(printable(part) for part in self.parts() if part)


@dataclass(frozen=True)
class Manifest:
    """Who wrote a portable checkpoint, when and on what. Every value is one that `weights_only=True` accepts.

    `buffers` are the weights' keys that may hold NaN or infinity on purpose. It is None in a file that does not say.
    `training` is what training has changed and Lightning does not save, such as parameter groups.
    """

    run_id: str
    created_ns: int
    epoch: int
    step: int
    model_class: str
    device: str
    precision: str
    world_size: int
    versions: dict[str, str]
    resume: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    buffers: tuple[str, ...] | None = None
    training: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, checkpoint: Any) -> "Manifest | None":
        """The manifest of a loaded checkpoint, or None if the guard did not write it."""
        data = checkpoint.get(MANIFEST_KEY) if isinstance(checkpoint, Mapping) else None
        if not isinstance(data, Mapping):
            return None
        version = data.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"The checkpoint has format version {version}, newer than this lightning-devguard reads "
                f"({FORMAT_VERSION}). Upgrade lightning-devguard."
            )
        try:
            data = {"buffers": None, "training": {}, **data}
            return cls(**{f.name: data[f.name] for f in dataclasses.fields(cls)})
        except KeyError as error:
            raise CheckpointError(f"The checkpoint's manifest is damaged: it has no {error}.") from None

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
    """A file cannot be used. `cause` says why in a sentence, and `fix` what to do about it, if anything helps."""

    def __init__(self, cause: str, fix: str = "") -> None:
        # `args` is left as Python set it, so that a subclass with other arguments can still be pickled.
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        # Paths and keys come from outside, and may hold line breaks or a terminal's escape codes.
        cause = printable(self.cause)
        return f"{cause}\n  Fix: {printable(self.fix)}" if self.fix else cause


@dataclass(frozen=True)
class Manifest:
    """Who wrote a portable checkpoint, when and on what. Every value is one that `weights_only=True` accepts.

    `buffers` are the weights' keys that may hold NaN or infinity on purpose. It is None in a file that does not say.
    `training` is what training has changed and Lightning does not save, such as parameter groups.
    `best` describes the best file so far under `DeviceGuard(monitor=...)`, which may be this one.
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
    best: dict[str, Any] = field(default_factory=dict)

    @property
    def is_best(self) -> bool:
        """Whether this file had the best monitored score when it was saved."""
        return self.best.get("created_ns") == self.created_ns

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, checkpoint: Any) -> "Manifest | None":
        """The manifest of a loaded checkpoint, or None if the guard did not write it.

        An absent key gets its field's default, and an unknown key is ignored. So a new field needs only a default.
        """
        data = checkpoint.get(MANIFEST_KEY) if isinstance(checkpoint, Mapping) else None
        if not isinstance(data, Mapping):
            return None
        if is_newer_format(data):
            raise CheckpointError(
                f"The checkpoint has format version {data['format_version']}, newer than this lightning-devguard "
                f"reads ({FORMAT_VERSION}).",
                "upgrade lightning-devguard.",
            )
        fields = dataclasses.fields(cls)
        required = ["format_version", *(each.name for each in fields if not _has_default(each))]
        if absent := [name for name in required if name not in data]:
            raise CheckpointError(f"The checkpoint's manifest is damaged: it has no {absent[0]!r}.")
        return cls(**{each.name: data[each.name] for each in fields if each.name in data})


def is_newer_format(manifest: Mapping[str, Any]) -> bool:
    version = manifest.get("format_version")
    return isinstance(version, int) and version > FORMAT_VERSION


def _has_default(entry: "dataclasses.Field[Any]") -> bool:
    return entry.default is not dataclasses.MISSING or entry.default_factory is not dataclasses.MISSING

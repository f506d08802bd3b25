"""What `inspect` found in a checkpoint, and its text, which fits on one screen."""

from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from lightning_devguard.files.formats import Format
from lightning_devguard.findings import Finding, format_count, format_names, printable

_ROW_WIDTH, _MOST_CLASSES, _SCREEN_LINES = 108, 3, 24


@dataclass(frozen=True)
class Inspection:
    """`tensors`, `values` and `dtypes` count the weights. A finding of severity "error" is in the way of a plain load.

    `bytes_in` divides `size_bytes` among "weights", "optimizer" and "rest". `largest_other` is the entry that makes up
    most of the rest, if one does. `report` is the stored report on the file's reload check, if one was found.
    """

    path: str
    kind: str
    format: str
    size_bytes: int
    epoch: int | None
    step: int | None
    devices: list[str]
    weights_at: list[str]
    tensors: int
    values: int
    dtypes: dict[str, int]
    prefixes: list[str]
    classes: list[str]
    checksums_verified: bool
    findings: list[Finding]
    bytes_in: dict[str, int] = field(default_factory=dict)
    largest_other: str | None = None
    files: list[str] = field(default_factory=list)
    report: Any = None

    @property
    def loads_anywhere(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def __str__(self) -> str:
        rows = [(label, printable(str(value))) for label, value in self._rows() if value not in (None, "")]
        lines = [printable(self.path), *(f"  {label:<10}{_shortened(value)}" for label, value in rows), ""]
        for finding in self.findings:
            lines += [f"{finding.severity}: {printable(finding.message)}", f"  Fix: {printable(finding.fix)}"]
        ending = [self._how_to_open()] if self.loads_anywhere else []
        return "\n".join([*lines, *self._stored_findings(_SCREEN_LINES - len(lines) - len(ending)), *ending])

    def _rows(self) -> list[tuple[str, object]]:
        counts = f"{format_count(self.tensors, 'tensor')}, {format_count(self.values, 'value')}"
        classes = self.classes[:_MOST_CLASSES] or ["none"]
        if more := len(self.classes[_MOST_CLASSES:]):
            classes[-1] += f" and {more} more"
        files = f" in {format_names(self.files, most=1)}" if self.files else ""
        return [
            ("Kind", self.kind),
            ("Format", f"{self.format}, {_size(self.size_bytes)}{files}"),
            ("Bytes", self._bytes()),
            ("Epoch", self.epoch),
            ("Step", self.step),
            ("Devices", format_names(self.devices, most=8)),
            ("Weights", f"{counts}, in {format_names(self.weights_at)}" if self.weights_at else None),
            ("Dtypes", ", ".join(f"{dtype} ({count})" for dtype, count in self.dtypes.items())),
            ("Prefixes", format_names(self.prefixes) or "none"),
            *zip(("Classes", "", ""), classes, strict=False),
            (
                "Damage",
                "none: all checksums match" if self.checksums_verified else "none seen, but it has no checksums",
            ),
            ("Verdict", self.report and f"{self.report.headline()}, as stored when the file was checked"),
        ]

    def _bytes(self) -> str:
        names = {"rest": "the rest"}
        text = ", ".join(f"{names.get(part, part)} {_size(size)}" for part, size in self.bytes_in.items() if size)
        return f"{text}, mostly {self.largest_other}" if self.largest_other else text

    def _stored_findings(self, room: int) -> list[str]:
        """As many as fit in `room` lines, errors first."""
        stored = [f for f in getattr(self.report, "findings", ()) if f.severity != "note" or f.kind == "unverified"]
        stored.sort(key=lambda finding: finding.severity != "error")
        lines: list[str] = []
        for shown, finding in enumerate(stored):
            text = f"{printable(finding.severity)}: {finding}".split("\n")
            if len(lines) + len(text) + (shown + 1 < len(stored)) > room:
                return [*lines, f"--json shows {format_count(len(stored) - shown, 'more stored finding')}."]
            lines += text
        return lines

    def _how_to_open(self) -> str:
        if self.format == Format.PRE_ZIP.value:
            return "Plain torch.load opens it with this machine's torch."
        function = {Format.SAFETENSORS.value: "safetensors.torch.load_file", Format.HUB.value: "load_model"}
        return f"{function.get(self.format, 'Plain torch.load')} opens it on any machine."


def _size(count: int) -> str:
    return f"{count}B" if count < 1000 else tqdm.format_sizeof(count, "B")


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _ROW_WIDTH else f"{text[: _ROW_WIDTH - 3]}..."

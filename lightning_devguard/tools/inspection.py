"""What `inspect` found in a checkpoint, and its text, which fits on one screen."""

from dataclasses import dataclass, field

from tqdm import tqdm

from lightning_devguard.files.formats import Format
from lightning_devguard.files.placeholders import is_plain_type
from lightning_devguard.findings import Finding, format_count, format_names, printable
from lightning_devguard.parity.report import ParityReport

_ROW_WIDTH = 108
_CLASS_LINES = 6
_FIRST_FINDING_LINES = 5
_SCREEN_LINES = 24


@dataclass(frozen=True)
class Inspection:
    """`tensors`, `values` and `dtypes` count the weights. A finding of severity "error" is in the way of a plain load.

    `bytes_in` divides `size_bytes` among "weights", "optimizer" and "rest". `largest_other` is the entry that makes up
    most of the rest, if one does. `report` is the stored report on the file's reload check, if one was found.
    `recorded` says which of a verdict, input statistics and a test vector there are for the file.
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
    report: ParityReport | None = None
    recorded: list[str] = field(default_factory=list)

    @property
    def loads_anywhere(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    @property
    def has_failed(self) -> bool:
        return self.report is not None and self.report.verdict == "fail"

    def __str__(self) -> str:
        ending = self._ending()
        # The classes get the lines that are left once the first stored finding has its place.
        reserved = len(self._description(1)) + len(self._stored_findings(_FIRST_FINDING_LINES)) + len(ending)
        lines = self._description(min(_CLASS_LINES, max(1, 1 + _SCREEN_LINES - reserved)))
        return "\n".join([*lines, *self._stored_findings(_SCREEN_LINES - len(lines) - len(ending)), *ending])

    def _description(self, class_lines: int) -> list[str]:
        lines = [printable(self.path)]
        for label, value in self._rows(class_lines):
            if value not in (None, ""):
                lines.append(f"  {label:<10}{_shortened(printable(str(value)))}")
        lines.append("")
        for finding in self.findings:
            lines += [f"{finding.severity}: {printable(finding.message)}", f"  Fix: {printable(finding.fix)}"]
        return lines

    def _rows(self, class_lines: int) -> list[tuple[str, object]]:
        counts = f"{format_count(self.tensors, 'tensor')}, {format_count(self.values, 'value')}"
        first_classes, *more_classes = self._class_lines(class_lines)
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
            ("Classes", first_classes),
            *(("", line) for line in more_classes),
            (
                "Damage",
                "none: all checksums match" if self.checksums_verified else "none seen, but it has no checksums",
            ),
            ("Verdict", self.report and f"{self.report.headline()}, as stored when the file was checked"),
            ("Recorded", ", ".join(self.recorded)),
        ]

    def _class_lines(self, most: int) -> list[str]:
        """The classes that say whose code the file needs. Built-in types are only counted beside those."""
        telling = [name for name in self.classes if not is_plain_type(name)] or self.classes
        lines = _wrapped(telling)[:most]
        texts = [", ".join(line) for line in lines] or ["none"]
        if hidden := len(self.classes) - sum(map(len, lines)):
            texts[-1] += f" and {hidden} more"
        return texts

    def _bytes(self) -> str:
        names = {"rest": "the rest"}
        text = ", ".join(f"{names.get(part, part)} {_size(size)}" for part, size in self.bytes_in.items() if size)
        return f"{text}, mostly {self.largest_other}" if self.largest_other else text

    def _stored_findings(self, room: int) -> list[str]:
        """As many as fit in `room` lines, errors first."""
        findings = self.report.findings if self.report else []
        stored = [finding for finding in findings if finding.severity != "note" or finding.kind == "unverified"]
        stored.sort(key=lambda finding: finding.severity != "error")
        lines: list[str] = []
        for shown, finding in enumerate(stored):
            text = f"{printable(finding.severity)}: {finding}".split("\n")
            if len(lines) + len(text) + (shown + 1 < len(stored)) > room:
                return [*lines, f"--json shows {format_count(len(stored) - shown, 'more stored finding')}."]
            lines += text
        return lines

    def _ending(self) -> list[str]:
        if self.has_failed:
            return ["It failed its check: once reloaded, it was not the model that training had validated."]
        return [self._how_to_open()] if self.loads_anywhere else []

    def _how_to_open(self) -> str:
        if self.format == Format.PRE_ZIP.value:
            return "Plain torch.load opens it with this machine's torch."
        function = {Format.SAFETENSORS.value: "safetensors.torch.load_file", Format.HUB.value: "load_model"}
        return f"{function.get(self.format, 'Plain torch.load')} opens it on any machine."


def _wrapped(names: list[str]) -> list[list[str]]:
    """The names, in groups that each fit on a row."""
    rows: list[list[str]] = []
    for name in names:
        if not rows or len(", ".join([*rows[-1], name])) > _ROW_WIDTH:
            rows.append([])
        rows[-1].append(name)
    return rows


def _size(count: int) -> str:
    return f"{count}B" if count < 1000 else tqdm.format_sizeof(count, "B")


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _ROW_WIDTH else f"{text[: _ROW_WIDTH - 3]}..."

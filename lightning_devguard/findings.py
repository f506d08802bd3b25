"""Findings, the log that collects and prints them, and the formatting that their messages share."""

import contextlib
import json
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["note", "warning", "error"]
# What would move a terminal's cursor, break a line or reorder it, and surrogates, which cannot be encoded.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Finding:
    """One thing the guard noticed. `str()` is the full text.

    Attributes:
        path: The culprit, in the user's own names.
        fix: What to do about it. Empty if the finding asks nothing of the user.
        cause: The bare reason within `message`, for a summary to quote. Empty if `message` says no more than that.
    """

    severity: Severity
    kind: str
    path: str
    message: str
    fix: str = ""
    cause: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return printable_lines(f"{self.message}\n  Fix: {self.fix}" if self.fix else self.message)


class FindingError(RuntimeError):
    """The guard stops the run on purpose."""


def printable(text: str) -> str:
    """`text` on one line, with each control character spelled out as in a Python string. For names from outside."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Like `printable`, for a message whose line breaks are its own."""
    return "\n".join(map(printable, text.split("\n")))


def echo(text: str) -> None:
    """Print to stderr without tearing a progress bar. Unlike a Python warning, no filter can hide or raise it."""
    from tqdm import tqdm

    # In one write: under a rich progress bar in a notebook, a line without its end makes the flush recurse.
    tqdm.write(f"{printable_lines(text)}\n", file=sys.stderr, end="")


class FindingLog:
    """Collects the findings of one Trainer call from any thread, each once, and prints all but notes as they come."""

    def __init__(self, findings: list[Finding] | None = None, prefix: str = "DeviceGuard") -> None:
        self.findings: list[Finding] = []
        self.unprinted: list[Finding] = []  # the notes that have not reached the user another way
        self._all = [] if findings is None else findings
        self._prefix = prefix
        self._seen: set[object] = set()
        self._lock = threading.Lock()
        self._users_error: BaseException | None = None

    def add(self, finding: Finding, *, key: object = None, quiet: bool = False) -> bool:
        """Record `finding` and return whether it was new.

        Args:
            finding: What to record.
            key: Tells apart findings of one severity, kind and path, such as one field in two dataloaders.
            quiet: Do not print it, because it reaches the user another way, such as on an exception.
        """
        identity = (finding.severity, finding.kind, finding.path, key)
        with self._lock:
            if identity in self._seen:
                return False
            self._seen.add(identity)
            self.findings.append(finding)
            if finding not in self._all:
                self._all.append(finding)
        if finding.severity == "note" and not quiet:
            self.unprinted.append(finding)
        elif not quiet:
            echo(f"{self._prefix} {finding.severity}: {finding}")
        return True

    def pass_on(self, error: BaseException) -> BaseException:
        """Mark an exception of the user's that the guard raises, so that it is not taken for a fault, and return it."""
        self._users_error = error
        return error

    def add_fault(self, activity: str, error: Exception) -> None:
        """The one handler of the guard's own faults: each is a warning. What is raised on purpose is raised again."""
        if isinstance(error, FindingError) or error is self._users_error:
            raise error
        message = f"The guard could not finish {activity}: {format_error(error)}. Training is not affected."
        fix = "report this to lightning-devguard, with the model that caused it."
        self.add(Finding("warning", "guard-fault", activity, message, fix))

    @contextlib.contextmanager
    def warn_on_error(self, activity: str) -> Iterator[None]:
        """Turn a fault in the guard's own `activity` into a warning, so that it never ends a run."""
        try:
            yield
        except Exception as error:
            self.add_fault(activity, error)


def format_error(error: BaseException) -> str:
    """The exception's type and first line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {printable(lines[0].rstrip('.:'))}" if lines else type(error).__name__


def format_names(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + rest


def format_count(count: int, noun: str) -> str:
    """Such as "1 tensor" and "1,200 tensors"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dtype_name(dtype: object) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def subscript(key: object) -> str:
    """The step of a path that leads to `key`, such as `["image"]` or `[0]`."""
    return f"[{printable(json.dumps(key, ensure_ascii=False)) if isinstance(key, str) else repr(key)}]"

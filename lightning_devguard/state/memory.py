"""How much host memory this process can still take. psutil sees the machine, but not a container's or a job's limit."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")
# Version 1 of cgroups gives a group without a limit a number near 2**63.
_NO_LIMIT = 2**62


class _Layout(NamedTuple):
    """The names that one version of cgroups gives to a group's files and statistics."""

    folder: str
    limit: str
    usage: str
    prefix: str


_VERSION_1 = _Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = _Layout("", "memory.max", "memory.current", "")


def available_bytes() -> int:
    """The host memory that can be used without swapping, and without passing the limit of any enclosing cgroup."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def below_peak_bytes() -> int:
    """How much more this process has held than it holds now, and so may well need again. Known on Linux only."""
    rows = (row.split() for row in _read(_STATUS).splitlines() if row.startswith("Vm"))
    kibibytes = {name: int(amount) for name, amount, *_ in rows}
    return 1024 * max(0, kibibytes.get("VmHWM:", 0) - kibibytes.get("VmRSS:", 0))


def _room_in_cgroups() -> Iterator[int]:
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _VERSION_1 if controllers else _VERSION_2
        # Any ancestor may hold the limit, and a container may see its own group mounted as the root.
        own = PurePosixPath(group.lstrip("/"))
        for part in (own, *own.parents):
            if (room := _room_in(_CGROUPS / layout.folder / part, layout)) is not None:
                yield room


def _room_in(group: Path, layout: _Layout) -> int | None:
    """None if the group has no limit."""
    allowed = _read(group / layout.limit)
    if not allowed.isdigit() or int(allowed) > _NO_LIMIT:
        return None
    used = _read(group / layout.usage)
    if not used.isdigit():
        return None
    # Usage counts the file cache, all of which the kernel gives back before it kills anything.
    statistics = dict(row.split() for row in _read(group / "memory.stat").splitlines())
    cache = sum(int(statistics.get(layout.prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return int(allowed) - int(used) + cache


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

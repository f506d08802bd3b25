"""How much host memory this process can still take. psutil sees the machine, but not a container's or a job's limit."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")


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
        if not controllers:
            root, limit, usage, prefix = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage = _CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        # Any ancestor may hold the limit, and a container may see its own group mounted as the root.
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            allowed, used = _read(folder / limit), _read(folder / usage)
            if allowed.isdigit() and used.isdigit():
                # Usage counts the file cache, all of which the kernel gives back before it kills anything.
                stats = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                cache = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(allowed) - int(used) + cache


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

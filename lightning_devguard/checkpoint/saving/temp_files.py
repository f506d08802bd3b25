"""Names of temporary files. Each says who writes it, so that a later run can tell a dead run's from a live one's."""

import hashlib
import os
import re
import socket
import time
import uuid
from collections.abc import Callable

import psutil

ABANDONED_AFTER_S = 3600.0
_NAME = re.compile(r"\.(?P<target>.+)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<started>\d+)-[0-9a-f]{8}\.tmp")


def temporary_name(target: str) -> str:
    """A new name under which this process can write what is to become `target`."""
    return f".{target}.{_host()}-{os.getpid()}-{_started(psutil.Process())}-{uuid.uuid4().hex[:8]}.tmp"


def target_of(name: str) -> str | None:
    """What a temporary file is to become, or None for any other file."""
    return match["target"] if (match := _NAME.fullmatch(name)) else None


def is_abandoned(name: str, modified: Callable[[], float]) -> bool:
    """Whether `name` is a temporary file of the guard's that nobody writes any more."""
    if not (match := _NAME.fullmatch(name)):
        return False
    if match["host"] != _host():
        return time.time() - modified() > ABANDONED_AFTER_S
    try:
        process = psutil.Process(int(match["pid"]))
        return process.status() == psutil.STATUS_ZOMBIE or abs(_started(process) - int(match["started"])) > 1
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _host() -> str:
    """Stands for the processes that this one can see. Containers may share a host name but not their process ids."""
    namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def _started(process: psutil.Process) -> int:
    """Tells apart processes that had the same id. It counts from boot, so that setting the clock changes nothing."""
    return max(0, round(process.create_time() - psutil.boot_time()))

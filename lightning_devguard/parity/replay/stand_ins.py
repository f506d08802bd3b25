"""Let common code that writes past Python's `open` run under confinement, with the same results.

None of this protects anything. Without it, the kernel would refuse the write, and the check would be unverified.
"""

import functools
import multiprocessing.synchronize
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_devguard.parity.record.dropped_writes import Access, WriteRedirector

# What a `load_fn` writes and reads its export with: the module, the function, and where its path argument is.
_EXPORT_FUNCTIONS: tuple[tuple[str, str, int, str, Access], ...] = (
    ("torch.jit", "save", 1, "f", "write"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f", "write"),
    ("torch.jit", "load", 0, "f", "read"),
    ("torch.export", "save", 1, "f", "write"),
    ("torch.export", "load", 0, "f", "read"),
    ("onnxruntime", "InferenceSession.__init__", 1, "path_or_bytes", "read"),
)


def map_files_privately(is_users: Callable[[Any], bool]) -> None:
    """`np.memmap` opens a file for writing by default. A private map of a user's file reads the same without a copy."""
    new = np.memmap.__new__

    @functools.wraps(new)
    def private(cls: Any, filename: Any, dtype: Any = np.uint8, mode: Any = "r+", *args: Any, **kwargs: Any) -> Any:
        if mode in ("r+", "readwrite") and is_users(filename):
            mode = "c"
        return new(cls, filename, dtype, mode, *args, **kwargs)

    np.memmap.__new__ = staticmethod(private)  # type: ignore[assignment]


def share_no_memory() -> None:
    """Locks and tensors that are shared with a loader's workers live in /dev/shm. So a check has no such workers."""
    iterate = DataLoader.__iter__

    def without_workers(loader: DataLoader[Any]) -> Any:
        loader.num_workers = 0
        loader.timeout = 0
        return iterate(loader)

    DataLoader.__iter__ = without_workers  # type: ignore[method-assign]
    synchronize: Any = multiprocessing.synchronize
    synchronize.Lock = lambda *, ctx: threading.Lock()
    synchronize.RLock = lambda *, ctx: threading.RLock()
    torch.Tensor.share_memory_ = lambda tensor: tensor  # type: ignore[method-assign]


def redirect_exports(redirector: WriteRedirector) -> None:
    """Call this again after more imports. A path that is redirected twice ends where it would have ended."""
    for module, qualified_name, position, keyword, access in _EXPORT_FUNCTIONS:
        *classes, name = qualified_name.split(".")
        owner = functools.reduce(lambda found, part: getattr(found, part, None), classes, sys.modules.get(module))
        if owner is not None and hasattr(owner, name):
            setattr(owner, name, redirector.wrap(getattr(owner, name), position, keyword, access))

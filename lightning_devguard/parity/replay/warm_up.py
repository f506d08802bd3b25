"""What every check needs before it meets the user's code. The server does it once, and its forks inherit it."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import inspect
import os
import sys
import tempfile
from typing import Any, NoReturn

from lightning_devguard.parity.environment import scratch_variables
from lightning_devguard.parity.protocol import Order

# What the libraries import only on first use. A fork that meets a new file also makes `inspect` search all modules.
_IMPORTED_LATE = (
    "fsspec.implementations.chained",
    "lightning.pytorch.plugins.environments",
    "multiprocessing.popen_fork",
    "numpy.ma",
    "torch.utils.serialization",
)


def adopt_settings(order: Order, scratch: str) -> None:
    """Take on the environment and the import path that the training process has now."""
    hash_seed = {"PYTHONHASHSEED": os.environ["PYTHONHASHSEED"]}
    import_path = {"PYTHONPATH": os.pathsep.join(order.sys_path)}
    os.environ.clear()
    os.environ.update(order.environment | scratch_variables(scratch) | hash_seed | import_path)
    tempfile.tempdir = None
    sys.path[:] = order.sys_path
    importlib.invalidate_caches()


def _refuse_fit(*args: Any, **kwargs: Any) -> NoReturn:
    raise ImportError('a module starts training when it is imported; put that under `if __name__ == "__main__":`')


def _never_compile() -> None:
    """Run compiled code eagerly, which is quicker for a few batches. A strict export needs the compiler's tracer."""
    import torch

    export = torch.export.export

    @functools.wraps(export)
    def with_tracer(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.reset()  # otherwise the ninth export of one class would reach the limit on recompiling
        with torch.compiler.set_stance("default"):
            return export(*args, **kwargs)

    torch.export.export = with_tracer
    torch.compiler.set_stance("force_eager")


@functools.cache
def _import_the_check() -> None:
    sys.dont_write_bytecode = True
    # Each replay builds a Trainer, which would search every installed package for entry points again.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]
    importlib.import_module("lightning_devguard.parity.replay.answer")
    importlib.import_module("lightning_devguard.parity.replay.cpu_only").hide_mps()
    _never_compile()
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


@functools.cache
def _prepare_lightning(name: str) -> None:
    from lightning_devguard.compat.results import never_move_logged_values

    lightning = importlib.import_module(name)
    lightning.Trainer.fit = _refuse_fit
    with contextlib.suppress(Exception):  # these only save time
        # The first Trainer of a process looks for packages, which takes a while.
        lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
        never_move_logged_values(lightning)


def _index_source_files() -> None:
    """`load_from_checkpoint` calls `inspect.stack`, which searches all modules for each file that it does not know."""
    for frame in inspect.stack():
        inspect.modulesbyfile.setdefault(frame.filename, frame.frame.f_globals["__name__"])


def warm_up(order: Order, scratch: str) -> None:
    """Import torch, Lightning and the order's libraries. What has been done before is not repeated."""
    imported = len(sys.modules)
    gc.disable()  # collections would take a quarter of the imports' time
    adopt_settings(order, scratch)
    _import_the_check()
    _prepare_lightning("lightning.pytorch")
    for name in order.libraries:
        with contextlib.suppress(Exception, SystemExit):  # the check imports it again, and reports the error
            importlib.import_module(name)
    if "pytorch_lightning" in sys.modules:
        _prepare_lightning("pytorch_lightning")
    if len(sys.modules) > imported:
        _index_source_files()
        gc.freeze()  # a collection in a fork would otherwise touch, and so copy, every object of the libraries
    gc.enable()

"""The worker: `python -m lightning_devguard.parity.replay PARENT_PID SCRATCH`, started in a folder under SCRATCH."""

import contextlib
import functools
import gc
import importlib.metadata
import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from lightning_devguard.findings import format_error
from lightning_devguard.parity.protocol import READY, REPLAY_VARIABLE, CheckResult, decode_request, encode
from lightning_devguard.parity.report import unverified


def _follow(parent_pid: int, scratch: str) -> None:
    """End with the parent, however it ends and whatever the user's code is doing."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    _leave(scratch)


def _leave(scratch: str) -> NoReturn:
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    finally:
        os._exit(0)  # the user's modules may have registered exit handlers


def _give_way() -> None:
    """Training comes first: for Ctrl-C, for the processor, and when the kernel must choose whom to kill."""
    if sys.platform != "win32":
        os.setpgrp()  # not a new session: Linux shares the processor evenly among sessions, however nice they are
    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", None) or max(10, psutil.Process().nice()))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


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


def main() -> None:
    if not os.environ.get(REPLAY_VARIABLE):
        sys.exit("This is DeviceGuard's worker. To check a file, run `lightning-devguard verify FILE`.")
    _, parent_pid, parent_scratch = sys.argv
    threading.Thread(target=_follow, args=(int(parent_pid), parent_scratch), daemon=True).start()
    _give_way()
    # The user's code gets neither pipe: what it prints goes to the log, and `input()` finds nothing.
    requests, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Each replay builds a Trainer, which would search every installed package for entry points again.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]

    import lightning.pytorch

    from lightning_devguard.parity.replay.answer import check_file
    from lightning_devguard.parity.replay.cpu_only import hide_mps
    from lightning_devguard.parity.replay.sandbox import Sandbox

    lightning.pytorch.Trainer.fit = _refuse_fit  # type: ignore[method-assign]
    hide_mps()
    _never_compile()
    sandbox = Sandbox(os.getcwd(), parent_scratch)
    gc.freeze()  # so that a collection need not search the libraries
    results.write(f"{READY}\n")
    for line in requests:
        imported = len(sys.modules)
        try:
            result = check_file(decode_request(line), sandbox)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            result = CheckResult([unverified("worker", f"the checking process raised {format_error(error)}")])
        results.write(encode(result))
        gc.collect()  # the reloaded models are in reference cycles, and would pile up from check to check
        if len(sys.modules) > imported:
            gc.freeze()  # the libraries that the user's code has imported
    _leave(parent_scratch)


if __name__ == "__main__":
    main()

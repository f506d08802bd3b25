"""The life of the process that runs one check."""

import os
import secrets
import signal
import sys
import traceback
import types
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from lightning_devguard.findings import Finding
from lightning_devguard.parity.environment import check_threads
from lightning_devguard.parity.protocol import CheckRequest, CheckResult, Order, encode
from lightning_devguard.parity.replay import blame, kernel
from lightning_devguard.parity.replay.load_errors import IMPORT_FIX, describe
from lightning_devguard.parity.replay.warm_up import adopt_settings, warm_up
from lightning_devguard.parity.report import unverified

LOG_NAME = "worker.log"


def _leave_the_server(scratch: str, inherited: Sequence[int]) -> None:
    kernel.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in inherited:
        os.close(descriptor)
    os.chdir(scratch)
    log = os.open(LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _check(request: CheckRequest, scratch: str) -> CheckResult:
    # These import torch, which the server must not wait for before it watches its parent.
    import torch

    from lightning_devguard.parity.replay.answer import check_file
    from lightning_devguard.parity.replay.sandbox import Sandbox
    from lightning_devguard.state.rng import seed_host

    torch.set_num_threads(check_threads())
    seed_host(secrets.randbits(32))  # every fork would otherwise draw the same numbers
    sys.modules["__main__"] = types.ModuleType("__main__")  # for the classes of the user's script
    sandbox = Sandbox(scratch)
    try:
        result = check_file(request, sandbox)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return CheckResult([_not_finished(error, sandbox.writes.dropped)])
    return blame.excuse_errors(result, sandbox.refused + blame.restrictions_in_log(Path(scratch, LOG_NAME)))


def _not_finished(error: BaseException, dropped: Sequence[str]) -> Finding:
    if restriction := blame.restriction_behind(error, dropped):
        reason = f"the check is not allowed to {restriction}, and it raised {describe(error)}"
        return unverified("worker", reason, blame.SKIP_IT, expected=True)
    fix = IMPORT_FIX if isinstance(error, ImportError) else ""
    return unverified("worker", f"the checking process raised {describe(error)}", fix)


def run_check(server: Connection, first: Order, scratch: str, inherited: Sequence[int]) -> NoReturn:
    """Warm up for the order `first`, tell the server so, and answer the order that it then sends."""
    try:
        _leave_the_server(scratch, inherited)
        warm_up(first, scratch)
        server.send_bytes(b"")
        order: Order = server.recv()
        assert order.job is not None
        adopt_settings(order, scratch)
        server.send_bytes(encode(_check(order.job.request, scratch)).encode())
        server.poll(None)  # the server ends this process, together with any that the user's code has started
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # the user's modules may have registered exit handlers

"""One worker process for many fits, since starting it costs more than any of them."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from lightning_devguard.parity import worker_process
from lightning_devguard.parity.protocol import CheckRequest, CheckResult


class SharedWorker(worker_process.Worker):
    """Outlives each fit, and notes the worst layer's error in each result."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.layer_errors: list[float] = []
        self._turn = threading.Lock()  # a stopped fit leaves a thread behind, which must not take the next fit's answer

    def ask(self, request: CheckRequest, timeout_s: float) -> CheckResult:
        with self._turn:
            result = super().ask(request, timeout_s)
        self.layer_errors.append(result.layer_error or 0.0)
        return result

    def stop(self) -> None:
        pass

    def really_stop(self) -> None:
        super().stop()

    def in_use(self) -> contextlib.AbstractContextManager[Any]:
        """Every guard inside this context is given this worker."""
        return mock.patch.object(worker_process, "Worker", return_value=self)


@contextlib.contextmanager
def shared_worker() -> Iterator[SharedWorker]:
    with tempfile.TemporaryDirectory() as scratch:
        shared = SharedWorker(Path(scratch))
        try:
            yield shared
        finally:
            shared.really_stop()

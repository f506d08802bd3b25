"""Reload the files of one Trainer call in turn, and learn from each check how much the next can afford."""

import contextlib
import dataclasses
from pathlib import Path

from lightning_devguard.parity.protocol import Budget, CheckRequest, CheckResult, Depth
from lightning_devguard.parity.record.load_spec import LoadSpec
from lightning_devguard.parity.record.reference import to_bytes
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.sources import edited_since, read_sources
from lightning_devguard.parity.worker_process import Worker, WorkerError
from lightning_devguard.state.memory import available_bytes

# The reloaded model, the copy that each replay works on and room to run it, beside the libraries.
MODEL_COPIES = 3
_BASE_BYTES = 512 << 20
_CHEAPER: dict[Depth, Depth] = {"batches": "rows", "rows": "state"}
_SHORTEST_TIMEOUT_S = 3.0


class Reloader:
    """Runs checks through the server, which starts at once and imports its libraries while the first epoch trains.

    A check that runs out of memory is repeated with less to replay. After a timeout, later checks replay less and get a
    quarter of the time, so all timeouts of a call together take little more than `timeout_s`.

    Attributes:
        has_timed_out: Whether the latest check did.
    """

    def __init__(self, load_spec: LoadSpec | None, timeout_s: float, *, whole_batches: bool = False) -> None:
        """With `whole_batches`, the user has chosen what to replay, and a check may plan with all the spare memory."""
        self._whole_batches = whole_batches
        self.has_timed_out = False
        self._load_spec = load_spec
        self._sources = read_sources() if load_spec else {}
        self._users_timeout_s = timeout_s
        self._timeout_s = timeout_s
        self._depth: Depth = "batches"
        self._gave_up: WorkerError | None = None
        self._worker = Worker(load_spec.libraries if load_spec else ())

    def scratch(self) -> Path:
        """A folder for the files of a request. Raises OSError or WorkerError; `no_result` explains either."""
        return self._worker.scratch()

    def no_result(self, error: Exception) -> CheckResult:
        """The result of a check whose preparation raised `error`."""
        return CheckResult([self._worker.explain(error).finding])

    def check(self, request: CheckRequest, model_bytes: int = 0, *, with_load_spec: bool = True) -> CheckResult:
        """Never raises: what goes wrong makes the result unverified.

        Args:
            request: The files. The budget, the load spec and the earlier sources are filled in here.
            model_bytes: The model's size when it is reloaded.
            with_load_spec: False for a file of another run, which is loaded as its own sidecar says.
        """
        self.has_timed_out = False
        if self._gave_up is not None:
            return CheckResult([self._gave_up.finding])
        needed = MODEL_COPIES * model_bytes + _BASE_BYTES
        if needed > (free := available_bytes()):
            reason = f"reloading needs about {needed / 2**30:.1f} GB of host memory, and {free / 2**30:.1f} GB are free"
            return CheckResult([unverified("memory", reason, "run `lightning-devguard verify` on the file later.")])
        try:
            load_spec = self._written_load_spec() if with_load_spec else None
            request = dataclasses.replace(request, load_spec=load_spec, earlier_sources=edited_since(self._sources))
            return self._ask(request, spare_bytes=free - MODEL_COPIES * model_bytes)
        except Exception as error:
            return self.no_result(error)

    def _written_load_spec(self) -> str | None:
        if self._load_spec is None:
            return None
        path = self.scratch() / "load_spec"
        if not path.exists():
            partial = path.with_suffix(".partial")  # a full disk must not leave half a file for the next check
            partial.write_bytes(to_bytes(self._load_spec))
            partial.replace(path)
        return str(path)

    def _ask(self, request: CheckRequest, spare_bytes: int) -> CheckResult:
        depth = self._depth
        seconds = min(Budget.seconds, self._timeout_s / 3)
        memory_bytes = spare_bytes // 2 if self._whole_batches else min(Budget.memory_bytes, spare_bytes // 2)
        while True:
            budget = Budget(seconds, memory_bytes, depth)
            try:
                result = self._worker.ask(dataclasses.replace(request, budget=budget), self._timeout_s)
            except WorkerError as error:
                if error.ending == "timeout":
                    raise self._after_timeout(depth, error) from None
                if error.ending != "memory" or depth not in _CHEAPER:
                    raise
                depth = _CHEAPER[depth]
            else:
                self._depth = depth
                return result

    def _after_timeout(self, depth: Depth, error: WorkerError) -> WorkerError:
        """Lower the next check's depth and time. Return the error to report for this one."""
        if self._timeout_s < self._users_timeout_s:
            reason = (
                f"the check timed out after {self._timeout_s:g} s, a limit that was shortened after an earlier timeout"
            )
            error = WorkerError("timeout", unverified("timeout_s", reason, error.finding.fix))
        self.has_timed_out = True
        self._timeout_s = max(self._timeout_s / 4, min(self._timeout_s, _SHORTEST_TIMEOUT_S))
        if depth in _CHEAPER:
            self._depth = _CHEAPER[depth]
        else:
            reason = "even the cheapest check of an earlier file timed out, so this one was not tried"
            self._gave_up = WorkerError("timeout", unverified("timeout_s", reason, error.finding.fix))
        return error

    def stop(self) -> None:
        """From now on every check is unverified. Any thread may call this."""
        self._worker.stop()


def ask_once(request: CheckRequest, timeout_s: float) -> CheckResult:
    """Check one file outside a Trainer call. Never raises: what goes wrong makes the result unverified."""
    with contextlib.ExitStack() as stack:
        reloader = Reloader(None, timeout_s)
        stack.callback(reloader.stop)
        return reloader.check(request)

"""Ask for the check of a file in another process. A fit and the `verify` command both ask here."""

import concurrent.futures
import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_devguard.files.filesystem import local_copy
from lightning_devguard.findings import Finding, format_error
from lightning_devguard.parity.environment import check_environment, import_path
from lightning_devguard.parity.protocol import CheckRequest, CheckResult, Ending, Job, Order, decode_result
from lightning_devguard.parity.record.reference import passed_in_file
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.server_process import own_server
from lightning_devguard.state.memory import available_bytes

# The share of the free memory that one check may take. The rest is for training, and for the moment that a stop takes.
_MEMORY_SHARE = 0.75
_VERIFY_LATER = "run `lightning-devguard verify` on the file"


class WorkerError(Exception):
    """The check gave no result. `finding` tells the user why."""

    def __init__(self, ending: Ending, finding: Finding) -> None:
        super().__init__(finding.message)
        self.ending = ending
        self.finding = finding


def _no_result(ending: Ending, text: str, job: Job | None = None) -> WorkerError:
    if ending == "timeout" and job is not None:
        reason = f"the check timed out after {job.timeout_s:g} s"
        finding = unverified("timeout_s", reason, f"raise DeviceGuard(timeout_s=...), or {_VERIFY_LATER} later.")
    elif ending == "memory":
        reason = "the check needed more host memory than could be spared, so it was stopped"
        finding = unverified("memory", reason, f"{_VERIFY_LATER} when more memory is free.")
    elif ending == "cancelled":
        finding = unverified("stopped", "the run was stopped before the check had finished", f"{_VERIFY_LATER}.")
    else:
        finding = unverified("worker", text, f"{_VERIFY_LATER} to repeat the check. Training is not affected.")
    return WorkerError(ending, finding)


class Worker:
    """One caller's use of the server, from the start of a fit to its end.

    The server starts at once if it is not running, and imports `libraries` in the background.
    """

    def __init__(self, libraries: Iterable[str] = ()) -> None:
        self._server = own_server()
        self._libraries = list(libraries)
        self._scratch: Path | None = None
        self._stopped = False
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):  # it is tried again, and reported, at the first check
            self.scratch()
            self._server.send(self._order(None))

    def scratch(self) -> Path:
        """A folder for the files of a request. Checks can read it, and it goes when this worker stops.

        Raises:
            WorkerError: This worker has been stopped.
            OSError: There is no room for temporary files.
        """
        with self._lock:
            if self._stopped:
                raise _no_result("cancelled", "")
            if self._scratch is None or not self._scratch.is_dir():  # a cleaner may empty /tmp during a long run
                self._scratch = self._server.new_caller()
            return self._scratch

    def ask(self, request: CheckRequest, timeout_s: float) -> CheckResult:
        """Check one file in a new process. The server's start does not count towards the time.

        Raises:
            WorkerError: There is no result. The next request may still get one.
        """
        try:
            with self._with_local_files(request) as local:
                memory_limit = int(_MEMORY_SHARE * available_bytes())
                return self._run(Job(local, timeout_s, memory_limit, str(self.scratch())))
        except WorkerError:
            raise
        except Exception as error:
            raise self.explain(error) from error

    def explain(self, error: Exception) -> WorkerError:
        """What an error in the preparation of a check means to the user."""
        if isinstance(error, WorkerError):
            return error
        return _no_result("cancelled" if self._stopped else "crash", f"the check failed with {format_error(error)}")

    def _order(self, job: Job | None) -> Order:
        return Order(check_environment(), import_path(), self._libraries, job)

    @contextlib.contextmanager
    def _with_local_files(self, request: CheckRequest) -> Iterator[CheckRequest]:
        scratch = self.scratch()
        with contextlib.ExitStack() as stack:

            def local(url: str, name: str) -> str:
                return os.path.abspath(stack.enter_context(local_copy(url, scratch / name)))

            checkpoint = local(request.checkpoint, "model.ckpt")
            sidecar = local(request.sidecar, "sidecar")
            passed_in = request.passed_in or passed_in_file(request.sidecar, sidecar)
            passed_in = passed_in and local(passed_in, "passed_in")
            yield dataclasses.replace(request, checkpoint=checkpoint, sidecar=sidecar, passed_in=passed_in)

    def _run(self, job: Job) -> CheckResult:
        future = self._server.send(self._order(job))
        while not concurrent.futures.wait([future], timeout=0.05).done:
            if self._stopped:
                raise _no_result("cancelled", "")
        answer = future.result()
        if answer.ending == "done":
            return decode_result(answer.text)
        raise _no_result("cancelled" if self._stopped else answer.ending, answer.text, job)

    def stop(self) -> None:
        """Cancel the check that is under way, and leave the server to other callers. Any thread may call this."""
        with self._lock:
            self._stopped = True
            if self._scratch is not None:
                shutil.rmtree(self._scratch, ignore_errors=True)

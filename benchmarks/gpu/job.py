"""One process of the GPU command, and the results that it hands back as it goes."""

import contextlib
import json
import logging
import sys
import time
import traceback
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks.saving import device_options


@dataclass(frozen=True)
class Result:
    """A row's figure or, with `case`, one of the cases that it counts. A later result replaces an earlier one.

    Attributes:
        met: None where nothing is judged.
        detail: What went wrong.
        final: False while the job may yet replace it.
    """

    row: str
    met: bool | None
    text: str = ""
    case: str = ""
    detail: str = ""
    final: bool = True


def read_results(path):
    """The last line may lack its end, if the job was killed."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Result(**json.loads(line)) for line in lines]


class Job:
    """Made from the command line: the file for results, the device, the time of the deadline, and the job's own."""

    def __init__(self):
        path, self.accelerator, deadline, *self.arguments = sys.argv[1:]
        self._path = Path(path)
        self._deadline = float(deadline)
        self.simulated = self.accelerator == "simulated"
        if torch.cuda.is_available() == self.simulated:  # `rehearsal` would quietly take the other device
            raise RuntimeError(f"asked for {self.accelerator}, but torch.cuda.is_available() is {self.simulated}")

    def prepare(self):
        """Silence Lightning, and return the Trainer arguments for the device."""
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        return device_options(self.accelerator)

    def seconds_left(self):
        return self._deadline - time.time()

    def report(self, *args, **kwargs):
        with self._path.open("a") as file:
            file.write(json.dumps(asdict(Result(*args, **kwargs))) + "\n")

    @contextlib.contextmanager
    def attempt(self, row, case=""):
        """Report an error as this row's or case's result, and go on with the next."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.report(row, False, f"raised {type(error).__name__}", case, traceback.format_exc(limit=-3))

"""A job that signals its own process at a chosen moment, and is started again until it ends."""

import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_devguard import DeviceGuard, latest_checkpoint
from tests.resume.runs import LOGS, seed
from tests.toys import make_trainer


class Send(pl.Callback):
    """Signals the `ranks` in the call of `hook` that has number `call` in this fit. Later calls take `then_s` each."""

    def __init__(self, hook, call=1, number=signal.SIGTERM, ranks=(0,), then_s=0.0):
        self.calls = 0

        def send(trainer, *args, **kwargs):
            self.calls += 1
            if self.calls == call and trainer.global_rank in ranks:
                os.kill(os.getpid(), number)
            if self.calls >= call:
                time.sleep(then_s)

        setattr(self, hook, send)


def start(model, *callbacks, folder="run", **options):
    """Start or resume the job. Return its guard, and whether SIGTERM ended it."""
    guard = DeviceGuard(folder, parity_batches=0, ignore=LOGS)
    try:
        make_trainer(guard, *callbacks, **options).fit(model, ckpt_path=latest_checkpoint(folder))
    except SIGTERMException:
        return guard, True
    return guard, False


def preempted(build, senders, callbacks=tuple, **options):
    """The model of each start of a job that every one of `senders` ends once. Each start has another seed."""
    models = []
    for number, sender in enumerate([*senders, None]):
        seed(number)
        models.append(build())
        guard, ended = start(models[-1], *callbacks(), *filter(None, [sender]), **options)
        assert ended == (sender is not None)
        assert [finding for finding in guard.findings if finding.severity != "note"] == []
    return models


def saved_steps(folder="run"):
    return sorted(int(path.stem.partition("step=")[2].partition("-")[0]) for path in Path(folder).glob("*.ckpt"))


def slurm_variables(folder, tasks=1):
    """The environment of a SLURM job whose `scontrol` only notes its arguments in `folder`/requeued."""
    script = Path(folder, "scontrol")
    script.write_text(f'#!/bin/sh\necho "$@" >> "{folder}/requeued"\n')
    script.chmod(0o755)
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NODEID": "0", "SLURM_NODELIST": "127.0.0.1"}
    job |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"), str(tasks))
    job |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), os.environ.get("LOCAL_RANK", "0") if tasks > 1 else "0")
    return job | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}

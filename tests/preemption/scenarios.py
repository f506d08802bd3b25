"""Jobs that need processes of their own. Run as a script, it leaves each one's exit statuses and results in a folder.

The ranks are forked from this script, so that torch is imported once.
"""

import ctypes
import functools
import json
import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.forks import start_ranks, wait_or_kill
from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.compat import ranks as agreement
from lightning_devguard.parity.checker import ParityChecker
from lightning_devguard.save import saver, shards, validation
from lightning_devguard.tools.convert import convert
from tests.preemption.jobs import Send, saved_steps, slurm_variables
from tests.resume.runs import LOGS, Noisy, batches, noise, seed
from tests.toys import X, Y, make_trainer

TWO = {"devices": 2, "strategy": "ddp"}
HANG_S = 60


class Recorded(Noisy):
    def __init__(self, base_seed=0, train=lambda: batches(noise, batch_size=4), val=lambda: batches(batch_size=4)):
        super().__init__(train, val)
        self.base_seed = base_seed

    def setup(self, stage):
        seed(self.base_seed + self.global_rank)

    def on_train_end(self):
        if self.trainer.is_global_zero:
            Path("weights.json").write_text(json.dumps(self.head.weight.tolist()))


class Uneven(IterableDataset):
    """Rank 0 has two batches, and rank 1 has six."""

    def __iter__(self):
        return zip(X[: 8 + 16 * torch.distributed.get_rank()], Y, strict=False)


def fit(model, *callbacks, guard=True, **options):
    guards = [DeviceGuard("run", parity_batches=0, ignore=LOGS)] * guard
    trainer = make_trainer(*guards, *callbacks, **({"max_epochs": 2, "num_sanity_val_steps": 0} | options))
    trainer.fit(model, ckpt_path=latest_checkpoint("run"))


def run(job, ranks):
    """The exit statuses, or "hung"."""
    processes = start_ranks(job, ranks, "output.txt")
    return [process.exitcode for process in processes] if wait_or_kill(processes, HANG_S) else "hung"


def take_weights():
    weights = json.loads(Path("weights.json").read_text())
    os.remove("weights.json")
    return weights


def stopped_and_resumed(*jobs, model=Recorded, ranks=2, **options):
    """Each of `jobs` gives the callbacks of one start. The last start has none."""
    options = (TWO if ranks > 1 else {}) | options
    run(lambda: fit(model(), guard=False, **options), ranks)
    whole, statuses, steps = take_weights(), [], []
    for number, callbacks in enumerate([*jobs, list]):
        statuses.append(run(lambda: fit(model(10 * number), *callbacks(), **options), ranks))  # noqa: B023
        steps.append(saved_steps()[-1])
    return {"statuses": statuses, "steps": steps, "exact": take_weights() == whole}


def whichever_rank():
    targets = [(0, 1), (0,), (1,)]
    return stopped_and_resumed(*(lambda to=to: [Send("on_train_batch_start", 2, ranks=to)] for to in targets))


def uneven_validation():
    def send(call):
        validation._POLL_S = 0.0
        return [Send("on_validation_batch_end", call, ranks=(1,))]

    model = functools.partial(Recorded, val=lambda: DataLoader(Uneven(), 4))
    return stopped_and_resumed(lambda: send(1), lambda: send(4), model=model, val_check_interval=2)


def requeue():
    def send():
        os.environ.update(slurm_variables(os.getcwd(), tasks=2))
        return [Send("on_after_backward", 2, signal.SIGUSR1, ranks=(1,)), Send("on_train_batch_start", 3, ranks=(0,))]

    result = stopped_and_resumed(send)
    return result | {"requeued": Path("requeued").read_text(), "hpc": torch.load("hpc_ckpt_1.ckpt")["global_step"]}


def signal_with_workers(trainer, *_):
    if trainer.global_step == 1:
        time.sleep(0.3)
        for worker in psutil.Process().children():
            worker.terminate()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)


def every_process(context):
    def train():
        return batches(noise, batch_size=4, num_workers=1, multiprocessing_context=context)

    stop = LambdaCallback(on_train_batch_start=signal_with_workers)
    status = run(lambda: fit(Recorded(train=train), stop, max_epochs=1), 1)
    return {"status": status, "steps": saved_steps()}


def forked_ranks():
    def kill_main_process(trainer, *_):
        if trainer.global_step == 1 and trainer.is_global_zero:
            ranks = [child.pid for child in psutil.Process(os.getppid()).children()]
            Path("ranks.json").write_text(json.dumps(ranks))
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(0.5)

    forked = {"devices": 2, "strategy": "ddp_fork"}
    one_rank = run(lambda: fit(Recorded(), Send("on_train_batch_start", 1, ranks=(1,)), **forked), 1)
    steps = saved_steps()
    main = run(lambda: fit(Recorded(), LambdaCallback(on_train_batch_start=kill_main_process), **forked), 1)
    deadline, ranks = time.monotonic() + HANG_S, json.loads(Path("ranks.json").read_text())
    while (left := [pid for pid in ranks if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    return {"statuses": [one_rank, main], "steps": [steps, saved_steps()], "left": left}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def crash_with_workers():
    model = Recorded(train=lambda: batches(batch_size=4, num_workers=1, persistent_workers=True))
    crash = LambdaCallback(on_train_batch_end=lambda *_: 1 / 0)
    return run(lambda: fit(model, crash, devices=1, strategy="ddp_fork"), 1)


def dead_disk():
    def job():
        saver.write_archive, saver._SIGNAL_GRACE_S = lambda *args, **kwargs: time.sleep(600), 0.1
        fit(Recorded(), Send("on_train_batch_start", 2, ranks=(1,)), **TWO)

    return {"status": run(job, 2), "steps": saved_steps()}


class Blocked(IterableDataset):
    """After three batches its worker waits for ever, in native code."""

    def __iter__(self):
        yield from zip(X[:12], Y[:12], range(12), strict=True)
        libc = ctypes.CDLL(None)
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)


def blocked_workers():
    def job():
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5  # how long torch waits before it terminates them
        fit(Recorded(train=lambda: DataLoader(Blocked(), 4, num_workers=1)), limit_train_batches=2)
        for worker in multiprocessing.active_children():
            worker.join(10)
        left = multiprocessing.active_children()
        for worker in left:
            worker.kill()
        sys.exit(len(left))

    return run(job, 1)


def slow_checks():
    """Rank 0 waits for its checks for longer than the process group waits for a collective."""

    def job():
        ParityChecker.wait, agreement._HEARTBEAT_S = lambda *_, **__: time.sleep(4), 0.1
        shorten = LambdaCallback(on_train_end=lambda *_: _set_pg_timeout(timedelta(seconds=3)))
        fit(Recorded(), shorten, **TWO)

    return run(job, 2)


class Sharded(Recorded):
    def configure_model(self):
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        self.head.reshard()
        weight = self.head.weight.full_tensor()
        if self.trainer.is_global_zero:
            Path("weights.json").write_text(json.dumps(weight.tolist()))


def too_large_to_gather():
    def job(base_seed, *callbacks, guard=True):
        def refuse(strategy):
            assert strategy._save_distributed_checkpoint, "this would gather the weights"
            return state_dict(strategy)

        state_dict, ModelParallelStrategy.lightning_module_state_dict = (
            ModelParallelStrategy.lightning_module_state_dict,
            refuse,
        )
        shards.available_bytes = lambda: 3 * 136 * 4  # the weights and Adam's moments, with nothing to spare
        fit(Sharded(base_seed), *callbacks, guard=guard, devices=2, strategy=ModelParallelStrategy(2, 1))

    run(lambda: job(0, guard=False), 2)
    whole = take_weights()
    statuses = [run(lambda: job(0, Send("on_train_batch_start", 2, ranks=(1,))), 2), run(lambda: job(10), 2)]
    convert(latest_checkpoint("run"), "joined.ckpt")
    joined = torch.load("joined.ckpt")
    return {
        "statuses": statuses,
        "steps": saved_steps(),
        "exact": take_weights() == whole == joined["state_dict"]["head.weight"].tolist(),
        "moments": list(joined["optimizer_states"][0]["state"][0]["exp_avg"].shape),
        "warnings": Path("output.txt").read_text().count("DeviceGuard warning"),
    }


SCENARIOS = {
    "slow_checks": slow_checks,
    "too_large_to_gather": too_large_to_gather,
    "whichever_rank": whichever_rank,
    "uneven_validation": uneven_validation,
    "requeue": requeue,
    "forked_workers": lambda: every_process("fork"),
    "spawned_workers": lambda: every_process("spawn"),
    "forked_ranks": forked_ranks,
    "crash_with_workers": crash_with_workers,
    "dead_disk": dead_disk,
    "blocked_workers": blocked_workers,
}


def main(scenarios):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    root = Path.cwd()
    fit(Recorded(), max_epochs=1)  # imports what each fork would otherwise import for itself
    for name in sys.argv[1:] or scenarios:
        (root / name).mkdir()
        os.chdir(root / name)
        started = time.monotonic()
        try:
            result = scenarios[name]()
        except Exception as error:
            result = repr(error)
        Path("result.json").write_text(json.dumps(result))
        print(f"{name} took {time.monotonic() - started:.1f} s: {result}")


if __name__ == "__main__":
    main(SCENARIOS)

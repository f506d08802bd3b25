"""Every multi-process resume inside an epoch. `processes.py` runs them. Each part leaves a file for each rank."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devguard import DeviceGuard, latest_checkpoint
from tests.resume.runs import LOGS, Samples, noise, plateau, seed
from tests.resume.stops import Logging
from tests.toys import make_trainer


class Shard(IterableDataset):
    """Each rank's stream has a state of its own."""

    def __init__(self):
        self.at = 16 * torch.distributed.get_rank()

    def __iter__(self):
        for _ in range(16 - self.at % 16):
            self.at += 1
            yield Samples()[(self.at - 1) % 32]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def odd(**options):
    """31 samples, so that two processes need padding."""
    return lambda: DataLoader(Subset(Samples(noise), range(31)), 2, **({"shuffle": True} | options))


class Part(Logging):
    def __init__(self, name, number, train, stop):
        super().__init__(train, schedule=plateau)
        self.name, self.number, self.stop = name, number, stop

    def setup(self, stage):
        seed(10 * self.number + self.global_rank)

    def on_train_batch_end(self, *args):
        self.trainer.should_stop = len(self.seen) == self.stop

    def on_train_end(self):
        guards = [callback for callback in self.trainer.callbacks if isinstance(callback, DeviceGuard)]
        findings = {f.kind: (f.severity, str(f)) for guard in guards for f in guard.findings}
        result = {"weights": self.state_dict(), "seen": self.seen, "epochs": self.epochs, "findings": findings}
        torch.save(result | {"validations": self.validations}, f"{self.name}-{self.number}-{self.global_rank}.pt")


def run(name, train, *parts, guarded=True, **options):
    """Each part is a number of processes, and the number of batches after which it stops."""
    for number, (processes, stop) in enumerate(parts):
        pl.seed_everything(number, verbose=False)  # Lightning's sampler takes this seed
        strategy = {"devices": processes, "strategy": "ddp_fork"} if processes > 1 else {}
        trainer = make_trainer(*[DeviceGuard(name, parity_batches=0, ignore=LOGS)] * guarded, **strategy, **options)
        trainer.fit(Part(name, number, train, stop), ckpt_path=latest_checkpoint(name))


SAME = {
    "shuffled": (odd(), {"accumulate_grad_batches": 2}),
    "stateful stream": (lambda: StatefulDataLoader(Shard(), 2), {}),
}
OTHER = {
    "two to one": (odd(), [(2, 3), (1, None)]),
    "one to two": (odd(), [(1, 5), (2, None)]),
    "to and fro, with a worker": (odd(num_workers=1), [(2, 2), (1, 3), (1, 2), (2, None)]),
    "less than a batch left": (odd(drop_last=True, shuffle=False), [(1, 14), (2, None)]),
}


def run_all():
    for name, (train, options) in SAME.items():
        run(f"{name} unbroken", train, (2, None), guarded=False, max_epochs=2, **options)
        run(name, train, (2, 3), (2, 8), (2, None), max_epochs=2, **options)
    for name, (train, parts) in OTHER.items():
        run(name, train, *parts)

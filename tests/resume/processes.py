"""Every multi-process resume, as a script that leaves one result file for each run and rank.

Forking is cheap, but autograd refuses it once a process has run a backward pass on an accelerator, as pytest has.
"""

import lightning.pytorch as pl
import torch

from lightning_devguard import DeviceGuard
from tests.resume import inside_processes
from tests.resume.runs import Noisy, batches, cosine, fit, noise, portable, seed, stock


class Recorded(Noisy):
    def __init__(self, name, base_seed):
        super().__init__(lambda: batches(noise, batch_size=4), schedule=cosine)
        self.name, self.base_seed = name, base_seed

    def setup(self, stage):
        seed(self.base_seed + self.global_rank)

    def on_train_end(self):
        guards = [callback for callback in self.trainer.callbacks if isinstance(callback, DeviceGuard)]
        result = {
            "weights": self.state_dict(),
            "step": self.global_step,
            "ended": self.ended,
            "rate": self.optimizers().param_groups[0]["lr"],
            "findings": {f.kind: (f.severity, str(f)) for guard in guards for f in guard.findings},
        }
        torch.save(result, f"{self.name}-{self.global_rank}.pt")


def run(name, processes, ckpt_path=None, **options):
    strategy = {"devices": processes, "strategy": "ddp_fork"} if processes > 1 else {}
    fit(Recorded(name, 100 if ckpt_path else 0), name, ckpt_path, **({"max_epochs": 4} | strategy | options))


if __name__ == "__main__":
    torch.set_num_threads(1)
    pl.seed_everything(0)
    run("two", 2)
    run("two-to-two", 2, portable(1, "two"))
    run("two-to-one", 1, portable(1, "two"))
    run("two-to-one-accumulating", 1, portable(1, "two"), accumulate_grad_batches=2)
    run("one", 1)
    run("one-to-two", 2, portable(1, "one"))
    path = stock(Recorded("stock", 0), max_epochs=2, devices=2, strategy="ddp_fork")
    run("stock-two-to-one", 1, path, max_epochs=None, max_steps=16)
    inside_processes.run_all()

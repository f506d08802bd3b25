"""Find a GPU's placement error on a laptop: this model runs on the CPU, and would crash on a GPU."""

import lightning.pytorch as pl
import torch
from torch import Tensor
from toy import Classifier, loaders

from lightning_devguard import DeviceGuard, rehearsal


class Noisy(Classifier):
    def forward(self, x: Tensor) -> Tensor:
        noise = 0.1 * torch.randn(x.shape)
        return self.net(x + noise)


guard = DeviceGuard(every_n_epochs=0)
try:
    pl.Trainer(callbacks=[guard], fast_dev_run=True, **rehearsal()).fit(Noisy(), *loaders())
except RuntimeError:
    print(guard.findings[-1])

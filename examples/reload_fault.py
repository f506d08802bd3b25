"""A model that validates well and reloads wrong, and the one line that mends it."""

import lightning.pytorch as pl
import torch
from torch import Tensor
from toy import Classifier, loaders

from lightning_devguard import DeviceGuard


class Faulty(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.mix = torch.randn(16, 16) / 4  # not in the state_dict, so every load draws a new one

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x @ self.mix.to(x.device))


class Mended(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mix", torch.randn(16, 16) / 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x @ self.mix)


for model in (Faulty(), Mended()):
    guard = DeviceGuard()
    pl.Trainer(callbacks=[guard], max_epochs=2, devices=1).fit(model, *loaders())
    print(f"{type(model).__name__}: {guard.reports[-1].verdict}")

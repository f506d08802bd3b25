"""A run on CUDA is unchanged by the guard, and goes on exactly from its files."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, loader, make_trainer, problems

OVERFLOWING_BATCH = 1


class Noisy(Classifier):
    """It draws on the device, and under a gradient scaler one batch of each epoch overflows and is skipped."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.3))

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        loss = super().training_step([batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]], batch_idx)
        return loss * 1e4 if batch_idx == OVERFLOWING_BATCH else loss


def final_state(*callbacks, precision, seed=0, ckpt_path=None):
    pl.seed_everything(seed, verbose=False)
    model = Noisy()
    trainer = make_trainer(*callbacks, accelerator="cuda", precision=precision, max_epochs=2)
    trainer.fit(model, loader(shuffle=True), loader(), ckpt_path=ckpt_path)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return {"weights": model.state_dict(), "scale": scaler.get_scale() if scaler else 1.0}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_resume_from_inside_an_epoch_and_from_its_end_is_exact(precision):
    stock = final_state(precision=precision)
    assert (stock["scale"] in (1.0, 2.0**16)) == (precision != "16-mixed")  # the scaler has skipped steps
    guard = DeviceGuard("first", every_n_train_steps=3, keep_last=9)
    torch.testing.assert_close(final_state(guard, precision=precision), stock, rtol=0, atol=0)
    assert problems(guard.findings) == []
    files = {torch.load(path)["global_step"]: path for path in Path("first").glob("*.ckpt")}
    for step in (3, 4):
        guard = DeviceGuard(f"from-{step}")
        resumed = final_state(guard, precision=precision, seed=1, ckpt_path=files[step])
        torch.testing.assert_close(resumed, stock, rtol=0, atol=0)
        assert problems(guard.findings) == []

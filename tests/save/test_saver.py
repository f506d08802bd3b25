import os
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

from lightning_devguard import DeviceGuard
from lightning_devguard.files.manifest import MANIFEST_KEY, Manifest
from lightning_devguard.save.capture import capture, unsupported_strategy
from tests.end_to_end.processes import run_python, run_two_ranks
from tests.save.savers import fit, listing
from tests.toys import Classifier, loader, make_trainer, problems


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["plain", "async"])
def test_the_file_holds_what_the_stock_one_holds(accelerator, plugins):
    guard = fit(None, ModelCheckpoint("stock"), enable_checkpointing=True, plugins=plugins(), **accelerator)
    ours = torch.load("out/epoch=0-step=4.ckpt")
    stock = torch.load("stock/epoch=0-step=4.ckpt", map_location="cpu")
    assert ours.keys() - stock.keys() == {MANIFEST_KEY}
    torch.testing.assert_close(ours["state_dict"], stock["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(*(file["optimizer_states"][0]["state"] for file in (ours, stock)), rtol=0, atol=0)
    assert (Manifest.of(ours).epoch, Manifest.of(ours).step) == (0, 4)
    assert not problems(guard.findings)
    assert listing(".") == ["out", "stock"]


STOCK_ONLY = """
import sys
sys.modules["lightning_devguard"] = None
import lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel
print(BoringModel.load_from_checkpoint(sys.argv[1]).layer.bias.tolist())
trainer = pl.Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=3, limit_val_batches=0, logger=False,
                     enable_progress_bar=False, enable_model_summary=False)
trainer.fit(BoringModel(), ckpt_path=sys.argv[1])
print(trainer.global_step)
"""


def test_stock_lightning_takes_the_file_without_the_device_or_this_package(accelerator):
    model, guard = BoringModel(), DeviceGuard("out", parity_batches=0)
    make_trainer(guard, limit_train_batches=2, limit_val_batches=0, **accelerator).fit(model)
    out, err = run_python("-c", STOCK_ONLY, "out/epoch=0-step=2.ckpt")
    assert out.splitlines() == [str(model.layer.bias.tolist()), "5"], err
    assert "callbacks" not in err


def test_capturing_consumes_no_random_numbers_even_if_a_hook_does(accelerator, device):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item()

    class Drawing(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["drawn"] = draw()

    trainer = make_trainer(**accelerator)
    trainer.fit(Drawing(), loader(), loader())
    assert capture(trainer)["drawn"] == draw()
    assert listing(".") == []


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_ordinary_strategies_are_supported(namespace):
    assert unsupported_strategy(namespace.Trainer(accelerator="cpu", strategy="ddp", logger=False)) is None


def test_deepspeed_is_named_as_unsupported(monkeypatch):
    trainer = make_trainer()
    # Its constructor wants the deepspeed package, which this decision does not need.
    monkeypatch.setattr(pl.Trainer, "strategy", object.__new__(DeepSpeedStrategy))
    text = str(unsupported_strategy(trainer))
    assert text.startswith("DeepSpeedStrategy keeps")
    assert "no portable checkpoints" in text


class Sharded(Classifier):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        torch.save(self.head.weight.full_tensor().detach(), f"weight-{self.global_rank}.pt")


def train_sharded():
    def trainer(dirpath):
        guard = DeviceGuard(dirpath, parity_batches=0)
        return make_trainer(guard, strategy=ModelParallelStrategy(2, 1), devices=2, max_epochs=2)

    trainer("out").fit(Sharded(), loader(), loader())
    with pytest.raises(OSError, match="cannot write checkpoints") as refusal:
        trainer("weight-0.pt/sub").fit(Sharded(), loader(), loader())
    Path(f"refusal-{os.environ['LOCAL_RANK']}").write_text(str(refusal.value))


@pytest.mark.needs("torch", "2.8")
def test_a_sharded_model_gives_one_file_that_resumes_in_one_process():
    run_two_ranks(train_sharded)
    assert listing() == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"]
    assert Path("refusal-0").read_text() == Path("refusal-1").read_text()
    checkpoint = torch.load("out/epoch=1-step=4.ckpt")
    assert torch.equal(checkpoint["state_dict"]["head.weight"], torch.load("weight-1.pt"))
    assert checkpoint["optimizer_states"][0]["state"][0]["exp_avg"].shape == (8, 16)
    trainer = make_trainer(max_epochs=3)
    trainer.fit(Classifier(), loader(), loader(), ckpt_path="out/epoch=1-step=4.ckpt")
    assert trainer.global_step == 8

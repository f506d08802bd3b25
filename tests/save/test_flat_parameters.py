"""FSDP with `use_orig_params=False`, on two CPU processes, and other tensors whose memory has been freed."""

import os

import torch
from lightning.pytorch.plugins.precision import FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.parity.record.state_copies import StateCopier, Uncopied
from lightning_devguard.state.unsaved import StateKey
from tests.end_to_end.processes import run_two_ranks
from tests.save.savers import listing, of_kind
from tests.toys import Classifier, loader, make_trainer, problems


class OnCpu(FSDPStrategy):
    """Lightning refuses the class itself without a GPU."""


class Block(nn.Sequential):
    pass


class Blocks(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(Block(nn.Linear(16, 64), nn.ReLU()), Block(nn.Linear(64, 64)), nn.Linear(64, 8))

    def configure_optimizers(self):
        return torch.optim.Adam(self.trainer.model.parameters(), 0.02)


def train_and_resume():
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrap = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *args, **kwargs: wrap(
        *args, **kwargs | {"device_id": torch.device("cpu")}
    )
    for max_epochs in (1, 2):
        guard = DeviceGuard("out", monitor="val_acc", mode="max")
        strategy = OnCpu(auto_wrap_policy={Block}, use_orig_params=False)
        options = {"strategy": strategy, "devices": 2, "plugins": [FSDPPrecision("32-true")], "max_epochs": max_epochs}
        make_trainer(guard, **options).fit(Blocks(), loader(), loader(), ckpt_path=latest_checkpoint("out"))
        assert not problems(guard.findings)
        assert "use_orig_params=False" in str(*of_kind(guard, "saved-in-shards"))
        assert os.path.isdir(guard.best_model_path)


def test_flat_parameters_are_never_read_and_are_saved_in_shards():
    run_two_ranks(train_and_resume)
    assert [name for name in listing() if name.endswith(".ckpt")] == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"]


def test_a_view_of_freed_memory_is_left_behind():
    model, whole = nn.Linear(2, 2), torch.ones(10**7)
    model.view = whole[5:]
    whole.untyped_storage().resize_(0)
    copy = StateCopier(model).copy(10**9)[StateKey("attribute", "", "view")]
    assert copy == Uncopied(sketches=None)

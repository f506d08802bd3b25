"""The parts of a save in shards that need no second process. `tests/preemption/scenarios.py` has the whole."""

import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import ShardingStrategy

from lightning_devguard.compat.lightning import sharded_weights_key
from lightning_devguard.save import saver as saver_module
from lightning_devguard.save.folder import open_folder
from lightning_devguard.save.shards import gathered_bytes
from tests.save.savers import listing, make_saver, manifest, of_kind

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.mark.parametrize(
    ("sharding", "group_size", "local_values"),
    [(ShardingStrategy.FULL_SHARD, 8, 10), (ShardingStrategy.HYBRID_SHARD, 2, 40), (ShardingStrategy.NO_SHARD, 8, 80)],
)
def test_the_size_of_fsdps_flat_shards_adds_up_over_the_ranks(sharding, group_size, local_values, monkeypatch):
    """FSDP needs a GPU. Each of eight ranks holds an equal, flat piece of 80 values and of Adam's two moments."""
    module = torch.nn.ParameterList([torch.zeros(local_values)])
    optimizer = types.SimpleNamespace(state={module[0]: {"moments": [module[0].data.clone() for _ in range(2)]}})
    strategy = FSDPStrategy(parallel_devices=[torch.device("cpu")], cluster_environment=LightningEnvironment())
    strategy._model = types.SimpleNamespace(sharding_strategy=sharding, world_size=group_size)
    trainer = types.SimpleNamespace(strategy=strategy, lightning_module=module, optimizers=[optimizer], world_size=8)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total: total.mul_(8))
    assert gathered_bytes(trainer) == 80 * 3 * 4
    assert sharded_weights_key(trainer) == "model"


def save(saver, epoch=0):
    return saver.save_shards({"state_dict": {"weight": torch.ones(3)}}, manifest(epoch), 12)


def test_folders_are_pruned_like_files_and_take_no_name_twice():
    saver, _ = make_saver(keep_last=1)
    for epoch in range(2):
        save(saver, epoch).result()
    assert listing() == ["epoch=1-step=8.ckpt"]
    assert listing("out/epoch=1-step=8.ckpt") == [".metadata", "__0_0.distcp", "meta.pt"]
    assert Path(save(make_saver()[0], 1).result()).name.startswith("epoch=1-step=8-")
    assert len(listing()) == 2


def test_a_failed_write_leaves_nothing_and_ends_no_run(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    saver, log = make_saver()
    monkeypatch.setattr(torch.distributed.checkpoint.FileSystemWriter, "finish", full)
    assert save(saver).exception()
    assert "No space left on device" in str(*of_kind(log, "save-failed"))
    assert listing() == []


def test_shards_that_went_to_another_nodes_disk_are_named(monkeypatch):
    write = saver_module.write_shards
    monkeypatch.setattr(saver_module, "write_shards", lambda *args: (write(*args)[0], {"__0_0.distcp", "__1_0.distcp"}))
    saver, log = make_saver()
    save(saver).result()
    assert "does not see __1_0.distcp in" in str(*of_kind(log, "shards-elsewhere"))


def test_a_killed_runs_unfinished_folder_is_cleared_and_a_finished_one_stays(monkeypatch):
    folder = open_folder("out")
    for stem, files in [("unfinished", []), ("finished", ["meta.pt"]), ("foreign", ["notes.txt"])]:
        name, _ = folder.reserve(stem)
        for file in ("__0_0.distcp", *files):
            folder.below(name).write(file, lambda _: None)
    folder.remove_stale_temp_files()
    assert len(listing()) == 6
    monkeypatch.setattr(type(folder), "_is_abandoned", lambda *_: True)
    folder.remove_stale_temp_files()
    assert listing() == ["finished.ckpt", "foreign.ckpt"]

import os
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from lightning_devguard import load_model
from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.integrity import require_intact
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file
from tests.files.samples import CreatesFile, assert_same_state
from tests.toys import Classifier, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def save_sharded(weights_key="state_dict", **extra):
    """The layout of Lightning's sharding strategies, with each weight in two pieces as from two ranks."""
    trainer, model = make_trainer(), Classifier()
    trainer.fit(model, loader())
    trainer.save_checkpoint("whole.ckpt")
    rest = {
        key: value for key, value in torch.load("whole.ckpt").items() if key not in ("state_dict", "optimizer_states")
    }
    optimizer = get_optimizer_state_dict(model, trainer.optimizers[0])
    state = {weights_key: model.state_dict(), "optimizer_0": optimizer, **extra}
    dcp.save(state, checkpoint_id="sharded.ckpt", planner=InHalves())
    torch.save(rest, "sharded.ckpt/meta.pt")
    return model


class InHalves(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        plan.items[:] = [half for item in plan.items for half in self.split(item)]
        return plan

    def split(self, item):
        if item.tensor_data is None or not item.tensor_data.size:
            return [item]
        rows, *others = item.tensor_data.size
        halves = []
        for start in (0, rows // 2):
            chunk = dcp.ChunkStorageMetadata(torch.Size([start] + [0] * len(others)), torch.Size([rows // 2, *others]))
            index = dcp.metadata.MetadataIndex(item.index.fqn, chunk.offsets)
            data = replace(item.tensor_data, chunk=chunk)
            halves.append(replace(item, index=index, type=dcp.planner.WriteItemType.SHARD, tensor_data=data))
        return halves

    def lookup_object(self, index):
        value = self.state_dict[index.fqn]
        return value.chunk(2)[bool(index.offset[0])].clone() if index.offset else value


@pytest.mark.parametrize("weights_key", ["state_dict", "model"])
def test_a_joined_folder_resumes_like_the_whole_file(weights_key):
    model = save_sharded(weights_key)
    found = inspect_file("sharded.ckpt")
    assert (found.step, found.values, [finding.kind for finding in found.findings]) == (4, 136, ["sharded-folder"])
    assert_same_state(load_model(Classifier, "sharded.ckpt").state_dict(), model.state_dict())
    convert("sharded.ckpt", "joined.ckpt")
    resumed = [Classifier(), Classifier()]
    for each, path in zip(resumed, ("joined.ckpt", "whole.ckpt"), strict=True):
        make_trainer(max_epochs=2).fit(each, loader(), ckpt_path=path)
    assert_same_state(resumed[0].state_dict(), resumed[1].state_dict())


def test_nothing_in_a_folder_runs():
    save_sharded(note=CreatesFile(open, "marker", "w"))
    convert("sharded.ckpt", "joined.ckpt")
    Path("sharded.ckpt/.metadata").write_bytes(pickle.dumps(CreatesFile(open, "marker", "w")))
    with pytest.raises(DamageError, match="which no shard index needs"):
        convert("sharded.ckpt", "again.ckpt")
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("__0_0.distcp", os.remove, "the shard __0_0.distcp is missing"),
        ("__0_0.distcp", lambda path: os.truncate(path, 3000), "is truncated"),
        (".metadata", os.remove, "not their index"),
    ],
)
def test_an_incomplete_folder(name, spoil, cause):
    save_sharded()
    spoil(f"sharded.ckpt/{name}")
    with pytest.raises(DamageError, match=cause):
        require_intact("sharded.ckpt")

import pickle
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from torch import nn
from torch.testing import assert_close
from torch.utils import backend_registration
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from lightning_devguard import rehearsal

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
        self.accuracy = Accuracy("multiclass", num_classes=2)
        self.seen = set()

    def training_step(self, batch):
        self.seen |= {batch[0].device, self.net[0].weight.device, self.device}
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        assert batch[0].device == self.device == self.trainer.strategy.root_device
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def loader(**options):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=16, **options)


def fit(root, epochs, ckpt_path=None, data=None, **options):
    torch.manual_seed(0)
    model, trainer = Classifier(), pl.Trainer(default_root_dir=root, max_epochs=epochs, **QUIET, **options)
    trainer.fit(model, data or loader(), loader(), ckpt_path=ckpt_path)
    return model, trainer


def test_trainer_fit_validate_test(tmp_path, dev):
    model, trainer = fit(tmp_path, 4, gradient_clip_val=1.0, **rehearsal())
    assert model.seen == {dev}
    assert model.device.type == "cpu"  # Lightning moves it back afterwards
    assert trainer.validate(model, loader(), verbose=False)[0]["accuracy"] > 0.85
    assert trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)[0]["accuracy"] > 0.85
    on_cpu, _ = fit(tmp_path / "cpu", 4, gradient_clip_val=1.0, accelerator="cpu")
    assert_close(model.state_dict(), on_cpu.state_dict())


def test_trainer_resumes_exactly(tmp_path, dev):
    path = fit(tmp_path / "a", 1, **rehearsal())[1].checkpoint_callback.best_model_path
    assert {t.device for t in torch.load(path)["state_dict"].values()} == {dev}
    assert Classifier.load_from_checkpoint(path).device == dev
    assert Classifier.load_from_checkpoint(path, map_location="cpu").device.type == "cpu"
    resumed, trainer = fit(tmp_path / "b", 3, ckpt_path=path, **rehearsal())
    straight, _ = fit(tmp_path / "c", 3, **rehearsal())
    assert trainer.global_step == 12
    assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_trainer_with_pinned_memory(tmp_path, workers, dev):
    model, _ = fit(tmp_path, 1, data=loader(pin_memory=True, num_workers=workers), **rehearsal())
    assert model.seen == {dev}


def test_one_set_of_arguments_serves_both_namespaces_and_many_trainers(dev):
    arguments, seen = rehearsal(), []
    watch = pytorch_lightning.callbacks.LambdaCallback(on_train_batch_start=lambda t, m, batch, i: seen.append(batch))
    pytorch_lightning.Trainer(max_steps=1, callbacks=[watch], **QUIET, **arguments).fit(BoringModel())
    assert [batch.device for batch in seen] == [dev]
    for _ in range(2):
        trainer = pl.Trainer(**QUIET, **arguments)
        assert pickle.loads(pickle.dumps(trainer)).strategy.root_device == arguments["strategy"].root_device == dev


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    with pytest.raises(RuntimeError, match=r"(?s)on torch 2\.8\.0.*pip install 'torch>=2\.11"):
        rehearsal()


def test_a_torch_without_python_backends_is_refused(monkeypatch):
    monkeypatch.delattr(backend_registration, "_setup_privateuseone_for_python_backend")
    with pytest.raises(RuntimeError, match="needs the Python backends"):
        rehearsal()


def test_another_backend_is_not_displaced(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(RuntimeError, match="'npu' has taken it"):
        rehearsal()


def test_a_real_gpu_is_used_rather_than_displaced(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert rehearsal() == {"accelerator": "cuda", "devices": 1}
    assert "CUDA_VISIBLE_DEVICES" in capsys.readouterr().err


FRESH_PROCESS = """
import pytest, torch
with pytest.raises(RuntimeError, match="restore data location.*simgpu:0"):
    torch.load("x.pt")
assert torch.load("x.pt", map_location="cpu").tolist() == [0, 1, 2]
assert torch.load("device.pt").index == 0

torch.ones(1, requires_grad=True).sum().backward()  # autograd starts before the device exists
from lightning_devguard.simulation.backend import register
device = register()
pending = torch.nn.Linear(4, 4).to(device)(torch.randn(4, 4, device=device)).sum()
pending.backward(retain_graph=True)  # exit straight after, with tensors and a graph alive
"""


def test_a_fresh_process_needs_map_location_registers_late_and_exits_cleanly(dev):
    torch.save(torch.arange(3.0, device=dev), "x.pt")
    torch.save(dev, "device.pt")
    assert torch.load("device.pt") == dev
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr

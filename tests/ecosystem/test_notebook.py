"""In a notebook every class lives in `__main__`, which no other process can import."""

import pytest

pytestmark = pytest.mark.ecosystem

DEFINITIONS = """
from dataclasses import dataclass, field
import enum
import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter
from lightning_devguard import DeviceGuard, rehearsal

writer = SummaryWriter("by_hand")
x = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
data = TensorDataset(x, x[:, :3].argmax(1))

class Activation(enum.Enum):
    RELU = "ReLU"
    TANH = "Tanh"

@dataclass
class Optimizer:
    rate: float = 0.05

@dataclass
class Config:
    width: int = 16
    activation: Activation = Activation.RELU
    optimizer: Optimizer = field(default_factory=Optimizer)

class Net(pl.LightningModule):
    def __init__(self, config: Config):
        super().__init__()
        self.save_hyperparameters()
        activation = getattr(nn, config.activation.value)()
        self.layers = nn.Sequential(nn.Linear(8, config.width), activation, nn.Dropout(), nn.Linear(config.width, 3))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        accuracy = (self.layers(batch[0]).argmax(1) == batch[1]).float().mean()
        writer.add_scalar("accuracy", accuracy.item(), self.global_step)
        self.log("val_acc", accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.config.optimizer.rate)

def train(*callbacks, seed=0, resume_from=None, **options):
    pl.seed_everything(seed)
    model = Net(Config(width=24, activation=Activation.TANH))
    trainer = pl.Trainer(max_epochs=2, callbacks=list(callbacks), **{"accelerator": "cpu", **options})
    loaders = DataLoader(data, 32, shuffle=True), DataLoader(data, 48)
    trainer.fit(model, *loaders, ckpt_path=resume_from, weights_only=False)
    return model

def assert_passed(guard):
    assert {report.verdict for report in guard.reports} == {"pass"}, "\\n".join(map(str, guard.reports))
    assert {finding.severity for finding in guard.findings} <= {"note"}, guard.findings

def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)

def points_written():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    writer.flush()
    return len(EventAccumulator("by_hand").Reload().Scalars("accuracy"))
"""


@pytest.fixture
def run_cell(tmp_path):
    """Runs code in a new kernel that has the definitions, and fails with the cell's error."""
    pytest.importorskip("ipykernel")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=str(tmp_path))

    def run(code):
        reply = client.execute_interactive(code, timeout=300)["content"]
        assert reply["status"] == "ok", f"{reply['ename']}: {reply['evalue']}"

    try:
        run(DEFINITIONS)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_run_passes_is_unchanged_loads_and_resumes(run_cell):
    run_cell("plain = train(); points = points_written()")
    run_cell("guard = DeviceGuard(); guarded = train(guard); assert_passed(guard)")
    run_cell("assert_same_weights(guarded, plain); assert points_written() == 2 * points")
    run_cell("earlier, last = (report.checkpoint for report in guard.reports)")
    run_cell("assert_same_weights(Net.load_from_checkpoint(last, 'cpu', weights_only=False), plain)")
    run_cell("guard = DeviceGuard(); resumed = train(guard, seed=1, resume_from=earlier); assert_passed(guard)")
    run_cell("assert_same_weights(resumed, plain)")


@pytest.mark.parametrize("options", ["precision='bf16-mixed'", "**rehearsal()"])
def test_other_hardware_passes_after_the_definitions_ran_twice(run_cell, options):
    run_cell(DEFINITIONS)
    run_cell(f"guard = DeviceGuard(); train(guard, {options}); assert_passed(guard)")


def test_a_warning_under_the_rich_progress_bar_does_not_end_the_run(run_cell):
    run_cell("model = Net(Config()); model.strays = [nn.Linear(2, 2)]; guard = DeviceGuard(every_n_epochs=0)")
    run_cell("pl.Trainer(max_epochs=1, callbacks=[pl.callbacks.RichProgressBar(), guard]).fit(model, DataLoader(data))")
    run_cell("assert [finding.severity for finding in guard.findings] == ['warning'], guard.findings")

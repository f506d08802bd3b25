"""What a GPU user would pay for the guard: waits in a training step, work on other threads, and device memory."""

import gc
import threading

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from benchmarks.gpu.table import MOST_COPIES, MOST_EXTRA_MB
from lightning_devguard import DeviceGuard
from tests.cuda import meters
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def assert_passed(guard):
    assert problems(guard.findings) == []
    assert {report.verdict for report in guard.reports} == {"pass"}


def operations_by_step(*callbacks, **options):
    """What the device is asked to do from the end of each training batch to the end of the next, within an epoch."""
    steps = []

    def at_batch_end(trainer, model, outputs, batch, index):
        if index:
            steps.append([(operation.name, operation.waits) for operation in seen])
        seen.clear()

    marker = pl.callbacks.LambdaCallback(on_train_batch_end=at_batch_end)
    with meters.operations() as seen:
        trainer = make_trainer(*callbacks, marker, accelerator="cuda", max_epochs=3, **options)
        trainer.fit(Classifier(), loader(), loader())
    return steps


@pytest.mark.usefixtures("only_the_stand_in")
@pytest.mark.parametrize("on_mismatch", ["warn", "repair"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_a_training_step_gains_no_wait_and_no_operator(precision, on_mismatch):
    guard = DeviceGuard(on_mismatch=on_mismatch)
    guarded = operations_by_step(guard, precision=precision)
    assert_passed(guard)
    assert len(guarded) == 9
    assert guarded == operations_by_step(precision=precision)


class WithBackbone(Classifier):
    """Its frozen backbone is passed in and left out of the file, so the check needs the live one's weights."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone.requires_grad_(False)
        self.strict_loading = False

    def forward(self, x):
        return self.head(self.backbone(x))

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return {key: value for key, value in state.items() if not key.startswith("backbone")}


class WithUnsavedState(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(1, 2, 16), persistent=False)
        self.outputs = []

    def forward(self, x):
        return self.head(x * self.scale)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.outputs.append(self(batch[0]))


@pytest.mark.usefixtures("only_the_stand_in")
@pytest.mark.parametrize(
    "make_model", [WithUnsavedState, lambda: WithBackbone(nn.Linear(16, 16))], ids=["own", "given"]
)
def test_only_the_main_thread_uses_the_device(make_model):
    guard = DeviceGuard(every_n_train_steps=3)
    checkpoint = pl.callbacks.ModelCheckpoint("own")
    trainer = make_trainer(guard, checkpoint, accelerator="cuda", max_epochs=2, enable_checkpointing=True)
    with meters.operations() as seen:
        trainer.fit(make_model(), loader(), loader())
    assert_passed(guard)
    assert {operation.thread for operation in seen} == {threading.main_thread()}


class Large(Classifier):
    """Its weights and its logits each exceed the bound. Frozen layers have no optimizer state to hide a copy."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(*(nn.Conv2d(512, 512, 3, padding=1) for _ in range(9)))
        self.convolutions.requires_grad_(False).to(memory_format=torch.channels_last)
        self.words = nn.Linear(16, 300_000).requires_grad_(False)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("spread", self.words(batch[0]).std() + self.convolutions(batch[0].view(-1, 512, 1, 1)).std())


def peak_bytes(*callbacks):
    """The most device memory in use while training can go on, and over the whole fit."""
    gc.collect()  # an earlier model and its Trainer hold each other
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    peaks = []
    # The last epoch begins after a whole epoch with its validation and its save.
    meter = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: peaks.append(torch.cuda.max_memory_allocated()))
    trainer = make_trainer(*callbacks, meter, accelerator="cuda", max_epochs=2, num_sanity_val_steps=0)
    data = loader(X[:32], Y[:32])
    trainer.fit(Large(), data, data)
    return peaks[-1] - before, torch.cuda.max_memory_allocated() - before


def test_extra_device_memory_stays_within_the_bounds():
    model_bytes = sum(parameter.nbytes for parameter in Large().parameters())
    assert model_bytes > 3 * MOST_EXTRA_MB * 1e6
    guard = DeviceGuard()
    training, whole_fit = peak_bytes(guard)
    stock_training, stock_whole_fit = peak_bytes()
    assert_passed(guard)
    assert training - stock_training <= MOST_EXTRA_MB * 1e6
    assert whole_fit - stock_whole_fit <= MOST_COPIES * model_bytes

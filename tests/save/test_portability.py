import argparse
import dataclasses
import enum
import pickle
import threading
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics

from lightning_devguard.findings import FindingError
from lightning_devguard.save.portability import portability_notes
from tests.save.savers import fit, listing, make_saver, manifest, of_kind
from tests.toys import Classifier, problems

REFUSED = "refused-by-weights-only"


@dataclasses.dataclass
class Config:
    width: int = 8


class Activation(enum.Enum):
    RELU = "relu"


class WithExtra(Classifier):
    def __init__(self, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)


def test_a_note_names_each_refused_hyperparameter_and_objects_stay_objects(accelerator):
    extra = {"plain": "a", "path": Path("data"), "rate": np.float64(0.1), "config": Config()}
    guard = fit(WithExtra(extra | {"metric": torchmetrics.MeanSquaredError()}), max_epochs=2, **accelerator)
    notes = of_kind(guard, REFUSED)
    names = ["path", "rate", "config", "metric"]
    assert [note.path for note in notes] == [f'hyper_parameters["extra"]["{name}"]' for name in names]
    assert "numpy.float64" in notes[1].message
    assert "save_hyperparameters(ignore=" in notes[1].fix
    assert not problems(guard.findings)
    loaded = WithExtra.load_from_checkpoint(f"out/{listing()[-1]}", weights_only=False).hparams.extra
    assert all(loaded[name] == value and type(loaded[name]) is type(value) for name, value in extra.items())


@pytest.mark.parametrize(
    "value",
    [
        *(argparse.Namespace(), Activation.RELU, {Activation.RELU: 1}, defaultdict(list), frozenset(), range(2), b""),
        *(np.zeros(2), Config, len, torch.nn.ReLU(), torch.__version__, {Path()}),
        *(None, (1, 2.0), {1}, b"x", bytearray(b"x"), 1j, 2**80, OrderedDict(a=1), Counter("a"), torch.float16),
        *(torch.Size([1]), torch.device("cpu"), torch.nn.Parameter(torch.ones(1))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_there_is_a_note_exactly_when_torch_refuses_the_file(value):
    saver, log = make_saver()
    path = saver.save({"extra": [value]}, manifest()).result()
    try:
        torch.load(path, weights_only=True)
        refused = False
    except pickle.UnpicklingError:
        refused = True
    assert [note.path.startswith("extra[0]") for note in of_kind(log, REFUSED)] == [True] * refused


def test_a_value_that_appears_in_a_later_epoch_is_named():
    saver, log = make_saver()
    saver.save({"best": None}, manifest(0))
    saver.save({"best": np.float32(1)}, manifest(1)).result()
    assert [note.path for note in of_kind(log, REFUSED)] == ["best"]


def test_a_flood_of_values_ends_with_a_note_that_says_so():
    notes = portability_notes({"files": [Path(str(index)) for index in range(5000)]})
    assert len(notes) == 101
    assert "no longer listed" in notes[-1].message


def test_a_numpy_schedule_does_not_spoil_the_file():
    class Cosine(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 9))]

    model = Cosine()
    assert not of_kind(fit(model), REFUSED)
    live = model.trainer.optimizers[0].param_groups[0]["lr"]
    assert type(live) is np.float64
    assert torch.load(f"out/{listing()[0]}")["optimizer_states"][0]["param_groups"][0]["lr"] == live


def test_a_device_argument_is_not_changed_in_silence():
    (note,) = of_kind(fit(WithExtra(torch.device("cuda:1"))), "device-argument")
    assert note.message.startswith('hyper_parameters["extra"] is the device cuda:1.')


def test_a_value_that_cannot_be_pickled_is_named():
    class Locked(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["cache"] = {"lock": threading.Lock()}

    model = Locked()
    with pytest.raises(FindingError, match=r'cache\["lock"\] cannot be pickled'):
        fit(model, max_epochs=2)
    assert model.global_step == 8

"""What other people's libraries do to a model or a callback, each without the library."""

import asyncio
import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch

from lightning_devguard import DeviceGuard
from tests.toys import Classifier, loader, make_trainer, problems


def assert_passes(model, *callbacks, **options):
    guard = DeviceGuard()
    make_trainer(*callbacks, guard, **options).fit(model, loader(), loader())
    assert [report.verdict for report in guard.reports] == ["pass"], guard.reports[0]
    assert problems(guard.findings) == []
    return guard


def test_callbacks_saved_with_a_model_load_where_foreign_classes_are_refused():
    guard = assert_passes(Classifier())
    torch.save({"callbacks": [guard]}, "model.pt")
    (name,) = torch.serialization.get_unsafe_globals_in_checkpoint("model.pt")
    assert name.endswith(".callbacks.callback.Callback")
    for twin in (copy.deepcopy(guard), pickle.loads(pickle.dumps(guard))):
        assert twin.reports == guard.reports


def test_a_callback_may_hold_native_objects_that_hide_their_attributes():
    """A notebook's progress bar leads to the kernel's event loop."""
    bar, loop = pl.Callback(), asyncio.new_event_loop()
    bar.pending = loop.create_future()
    loop.close()
    assert_passes(Classifier(), bar)


class Waves(torch.nn.Module):
    def __init__(self, frequencies):
        super().__init__()
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, x):
        return (x * self.frequencies).sin()


class OnBackbone(Classifier):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.mark.parametrize(
    ("frequencies", "verdict"),
    [
        (lambda: 1 / 10_000 ** (torch.arange(16) / 16), "pass"),
        (lambda: torch.linspace(0.1, 1, 16), "pass"),
        (lambda: torch.rand(16).sort().values, "unverified"),
    ],
    ids=["geometric", "linear", "random"],
)
def test_a_backbone_that_is_passed_in_may_hold_an_unsaved_progression(frequencies, verdict):
    guard = DeviceGuard()
    make_trainer(guard).fit(OnBackbone(Waves(frequencies())), loader(), loader())
    assert [report.verdict for report in guard.reports] == [verdict]
    assert problems(guard.findings) == []

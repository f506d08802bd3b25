"""Which differences in unsaved state are certain enough for a warning, where no replay shows them."""

import dataclasses

import pytest
from torch import nn

from lightning_devguard.parity.replay import state_readers
from lightning_devguard.parity.replay.target import Override
from lightning_devguard.state.unsaved import StateKey


@dataclasses.dataclass
class Config:
    length: int
    hash_at_creation: int = dataclasses.field(compare=False)


@pytest.mark.parametrize(
    ("package", "live", "is_lost"),
    [("library", Config(20, 2), False), ("library", Config(50, 2), True), (None, Config(20, 2), True)],
)
def test_a_librarys_object_is_judged_by_its_own_equality(monkeypatch, package, live, is_lost):
    monkeypatch.setattr(state_readers, "installed_package", lambda module: package)
    model = nn.Module()
    model.config = Config(20, 1)
    override = Override(StateKey("attribute", "", "config"), lambda: live)
    assert bool(state_readers.certainly_lost([override], model)) == is_lost

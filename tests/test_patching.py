import contextlib
import types

import pytest

from lightning_devguard.compat.events import Events
from lightning_devguard.compat.patching import patched
from lightning_devguard.findings import FindingLog


def events_of(trainer):
    """A fault in a subscriber fails the test."""
    log = FindingLog()
    log.add_fault = lambda activity, error: pytest.fail(repr(error))
    return Events(trainer, log)


def marking(events, name):
    @contextlib.contextmanager
    def around():
        events.append(f"<{name}")
        yield
        events.append(f"{name}>")

    return around


def test_patched_leaves_the_namespace_as_it_was():
    owner = types.SimpleNamespace(old=1)
    with contextlib.suppress(KeyError), patched(owner, "old", 2), patched(owner, "new", 3):
        inside = dict(vars(owner))
        raise KeyError
    assert (inside, vars(owner)) == ({"old": 2, "new": 3}, {"old": 1})

import contextlib
import types

from lightning_devguard.compat.patching import around_next_call, patched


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


def test_around_next_call_serves_one_call_or_none():
    events, owner = [], types.SimpleNamespace(method=str.upper)
    around_next_call(owner, "method", marking(events, "unused")).close()
    with around_next_call(owner, "method", marking(events, "once")):
        assert [owner.method("a"), owner.method("b")] == ["A", "B"]
    assert (events, owner.method) == (["<once", "once>"], str.upper)

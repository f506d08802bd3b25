import pytest
from torch import nn

from lightning_devguard.files.keys import match_keys, rename_state, strip_wrappers


@pytest.mark.parametrize(
    "pairs",
    [
        {"module.a.weight": "a.weight"},
        {"_orig_mod.module.a.weight": "module._orig_mod.a.weight"},
        {"net._orig_mod.0.module.bias": "net.0.bias", "head.bias": "head._orig_mod.bias"},
        {"module.weight": "module.weight", "weight": "weight"},
        {"module.weight": "weight", "module.module.weight": "module.weight"},
        {"_orig_mod.module.weight": "module.weight", "_orig_mod.weight": "weight"},
        {"module.module": "module", "module._orig_mod": "_orig_mod"},
        {"module.a.module.w": "a.module.w", "module.module.a.w": "module.a.w", "module.a.w": "a.w"},
    ],
)
def test_wrappers_match_in_both_directions(pairs):
    assert match_keys(pairs, reversed(pairs.values())) == pairs
    assert match_keys(pairs.values(), pairs) == {new: old for old, new in pairs.items()}


def test_no_key_is_guessed_or_used_twice():
    assert match_keys(["submodule.w", "b.w"], ["w", "sub.w"]) == {}
    assert match_keys(["w", "module.w"], ["w"]) == {"w": "w"}
    assert match_keys(["w", "_orig_mod.w"], ["w"]) == {"w": "w"}


@pytest.mark.parametrize("wrap_saved", [True, False])
def test_layer_versions_follow_their_layers(wrap_saved):
    plain = nn.Sequential(nn.BatchNorm1d(2))
    wrapped = nn.Sequential(nn.DataParallel(nn.BatchNorm1d(2)))
    source, target = (wrapped, plain) if wrap_saved else (plain, wrapped)
    state = source.state_dict()
    state["stray"] = 1
    renamed = rename_state(state, match_keys(state, target.state_dict()))
    assert list(renamed) == [*target.state_dict(), "stray"]
    assert renamed._metadata["0" if wrap_saved else "0.module"] == {"version": 2}


def test_without_a_model_module_goes_only_when_it_leads_every_key():
    assert list(strip_wrappers(["_orig_mod.module.a._orig_mod.w", "module.b"]).values()) == ["a.w", "b"]
    assert list(strip_wrappers(["module.w", "head.module.w"]).values()) == ["module.w", "head.module.w"]

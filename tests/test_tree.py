import itertools
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_devguard.state.tree import BUDGET, MAX_DEPTH, bare_tensors, is_ignored, map_plain, replace, tensors, walk

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Frozen:
    left: object
    right: object


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def object_array(items):
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def keyed(kind):
    return lambda items: kind({f'k"{index}' if index % 2 else index: item for index, item in enumerate(items)})


CONTAINERS = [
    *(list, tuple, deque, object_array),
    *map(keyed, (dict, OrderedDict, UserDict, AttributeDict, MappingProxyType, lambda d: defaultdict(list, d))),
    lambda items: Pair(items[:1], items[1:]),
    lambda items: Frozen(items[:1], items[1:]),
    lambda items: SimpleNamespace(**{f"a{index}": item for index, item in enumerate(items)}),
]
plans = st.recursive(
    st.sampled_from(["tensor", "text", None, 3]),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), st.lists(inner, max_size=4)),
    max_leaves=20,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)


def build(plan, planted):
    if plan == "tensor":
        planted.append(torch.tensor(len(planted)))
        return planted[-1]
    return plan[0]([build(item, planted) for item in plan[1]]) if isinstance(plan, tuple) else plan


@seeded
@given(plans)
def test_every_tensor_is_found_in_order_at_a_path_that_leads_to_it(plan):
    planted = []
    root = build(plan, planted)
    found = tensors(root, "root")
    assert [id(tensor) for _, tensor in found] == [id(tensor) for tensor in planted]
    assert all(eval(path, {"root": root}) is tensor for path, tensor in found)
    if (bare := bare_tensors(root)) is not None:
        assert sorted(map(id, bare)) == sorted(map(id, planted))


@seeded
@given(plans, st.integers(1, 3))
def test_replace_changes_the_chosen_leaves_of_a_copy(plan, every):
    planted = []
    root = build(plan, planted)
    before = walk(root, "root")
    replaced = replace(root, [(tensor, tensor + 100) for tensor in planted[::every]])
    after = walk(replaced, "root")
    assert [int(t) for _, t in tensors(replaced, "root")] == [i + 100 * (i % every == 0) for i in range(len(planted))]
    assert [(path, type(node)) for path, node in after.containers] == [(p, type(n)) for p, n in before.containers]
    assert [id(tensor) for _, tensor in tensors(root, "root")] == [id(tensor) for tensor in planted]


@seeded
@given(plans, st.integers(1, 30))
def test_a_budget_is_kept_and_what_it_cuts_is_reported(plan, budget):
    root = build(plan, [])
    short, full = walk(root, "root", budget=budget), walk(root, "root")
    assert len(short.leaves) + len(short.containers) <= budget
    for path in {path for path, _ in full.leaves} - {path for path, _ in short.leaves}:
        assert path.startswith(tuple(short.skipped))
    assert full.skipped == []


def test_a_cycle_is_walked_once_and_closes_on_the_copy():
    root = SimpleNamespace(x=torch.zeros(1))
    root.parents = (root,)
    assert [path for path, _ in tensors(root, "root")] == ["root.x"]
    assert bare_tensors(root) is None
    replaced = replace(root, [(root.x, torch.ones(1))])
    assert replaced.parents[0] is replaced
    assert (replaced.x.item(), root.x.item()) == (1, 0)


def test_long_containers_do_not_hide_a_later_tensor():
    words = ["word"] * 1_000_000
    root = {"words": words, "rows": [[word] for word in words[:50_000]], "late": {"deep": [torch.zeros(1)]}}
    found = walk(root, "root")
    assert 'root["late"]["deep"][0]' in dict(found.leaves)
    assert found.skipped[:2] == ['root["words"]', 'root["rows"]']
    assert len(found.leaves) <= BUDGET
    replaced = replace(root, [(root["late"]["deep"][0], 1)])
    assert replaced["late"] == {"deep": [1]}
    assert replaced["words"] is words


def test_depth_is_bounded():
    root = []
    for _ in range(5_000):
        root = [root]
    assert walk(root, "root").skipped == ["root" + "[0]" * MAX_DEPTH]


def test_sets_are_entered_and_iterators_are_not():
    counter, tensor = itertools.count(), torch.zeros(1)
    root = [{tensor}, (number for number in counter)]
    assert [path for path, _ in tensors(root, "root")] == ["root[0][0]"]
    assert replace(root, [(tensor, 1)])[0] == {1}
    assert next(counter) == 0


@pytest.mark.parametrize(
    ("glob", "expected"),
    [("batch['meta']", True), ("*.id?", True), ("batch", True), ("batch[0]", False), ("bat", False)],
)
def test_globs_match_a_path_or_its_parents(glob, expected):
    assert is_ignored('batch["meta"].ids[0]', [glob]) is expected


def test_a_map_keeps_what_is_shared_and_closes_a_cycle_on_the_copy():
    tensor = torch.zeros(1)
    row = [tensor, "text"]
    root = {"row": row, "again": (row, tensor)}
    root["root"] = root
    mapped = map_plain(lambda leaf: leaf + 1, root, unchanged={str})
    assert mapped["row"] == [1, "text"]
    assert mapped["again"][0] is mapped["row"]
    assert mapped["again"][1] is mapped["row"][0]
    assert mapped["root"] is mapped
    assert row == [0, "text"]

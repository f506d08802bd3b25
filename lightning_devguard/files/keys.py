"""Match saved keys to a model's own, across the names that `DataParallel` and `torch.compile` insert."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lightning_devguard.compat.serialization import layer_versions, set_layer_versions

COMPILED = "_orig_mod"
PARALLEL = "module"
WRAPPERS = (COMPILED, PARALLEL)


def strip_wrapper_names(key: str, names: Collection[str] = WRAPPERS) -> str:
    """`key` without these module names at any depth. Its last part names a tensor, so it always stays."""
    *modules, leaf = key.split(".")
    return ".".join([*(name for name in modules if name not in names), leaf])


def _uncompiled(key: str) -> str:
    return strip_wrapper_names(key, (COMPILED,))


def _is_within(short: str, long: str) -> bool:
    """Whether the parts of `short` occur in `long`, in order."""
    parts = iter(long.split("."))
    return all(part in parts for part in short.split("."))


def _pair(saved: list[str], expected: list[str]) -> dict[str, str]:
    """Pair keys that differ only in wrappers. There are several when a real submodule is called `module`."""
    if len(saved) == len(expected) == 1:
        return {saved[0]: expected[0]}
    plain = {_uncompiled(key): key for key in expected}
    same = {key: plain[name] for key in saved if (name := _uncompiled(key)) in plain}
    if len(set(same.values())) < len(same):
        return {key: key for key in saved if key in expected}
    if len(same) < len(saved) == len(expected):
        return _pair_by_depth(saved, expected) or same
    return same


def _pair_by_depth(saved: list[str], expected: list[str]) -> dict[str, str] | None:
    """Pair the keys in order of depth, if one side has every wrapper of the other.

    A wrapper adds the same prefix to `weight` and `module.weight`. Pairing equal names would then be wrong, since the
    saved `module.weight` is the model's `weight`.
    """
    pairs = dict(zip(sorted(saved, key=_depths), sorted(expected, key=_depths), strict=True))
    shorter = list(map(_uncompiled, pairs))
    longer = list(map(_uncompiled, pairs.values()))
    is_consistent = all(map(_is_within, shorter, longer)) or all(map(_is_within, longer, shorter))
    return pairs if is_consistent else None


def _depths(key: str) -> list[int]:
    """How many times `module` stands before each other part of `key`."""
    depths = [0]
    for part in _uncompiled(key).split(".")[:-1]:
        if part == PARALLEL:
            depths[-1] += 1
        else:
            depths.append(0)
    return depths


def match_keys(saved: Iterable[str], expected: Iterable[str]) -> dict[str, str]:
    """Map each saved key that can be matched to the model's real key. No two keys map to the same one."""
    saved = list(saved)
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys in enumerate((saved, expected)):
        for key in keys:
            groups[strip_wrapper_names(key)][side].append(key)
    found = {old: new for group in groups.values() for old, new in _pair(*group).items()}
    return {key: found[key] for key in saved if key in found}


def strip_wrappers(keys: Iterable[str]) -> dict[str, str]:
    """Map keys to plain ones when there is no model: drop any `_orig_mod.`, and `module.` if it starts every key."""
    mapping = {key: _uncompiled(key) for key in keys}
    if len(set(mapping.values())) < len(mapping):
        return {key: key for key in mapping}
    while mapping and all(name.startswith(f"{PARALLEL}.") for name in mapping.values()):
        mapping = {key: name.removeprefix(f"{PARALLEL}.") for key, name in mapping.items()}
    return mapping


def _owners(key: str) -> dict[str, str]:
    """The modules above `key`, by their unwrapped names. Of a wrapper and what it wraps, the inner one is kept."""
    parts = key.split(".")[:-1]
    paths = (parts[:length] for length in range(len(parts) + 1))
    return {".".join(p for p in path if p not in WRAPPERS): ".".join(path) for path in paths}


def rename_state(state: Mapping[str, Any], mapping: Mapping[str, str]) -> "OrderedDict[str, Any]":
    """`state` under its new keys. `_metadata` follows, since layers read their format version from it."""
    renamed = OrderedDict((mapping.get(key, key), value) for key, value in state.items())
    versions = layer_versions(state)
    if versions is not None:
        moved = _moved_layers(mapping)
        kept = OrderedDict((path, value) for path, value in versions.items() if path not in moved)
        kept.update((new, versions[old]) for old, new in moved.items() if old in versions)
        set_layer_versions(renamed, kept)
    return renamed


def _moved_layers(mapping: Mapping[str, str]) -> dict[str, str]:
    """The new path of each module above a renamed key."""
    moved = {}
    for old, new in mapping.items():
        if old != new:
            owners = _owners(new)
            moved.update({path: owners[name] for name, path in _owners(old).items() if name in owners})
    return moved

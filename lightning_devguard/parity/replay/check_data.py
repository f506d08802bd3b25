"""Build the DataModule anew, and name the batch field that comes out differently."""

import functools
import itertools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.checkpoint_target import CheckpointTarget
from lightning_devguard.parity.replay.loading import ModelLoader
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import tree
from lightning_devguard.state.equality import same
from lightning_devguard.state.rng import seed_host

_BATCHES = 4
_SAVE_IN_DATAMODULE = "return them from the DataModule's state_dict and apply them in its load_state_dict"
# A batch field by its dataloader's index and its path, and its value in each batch.
Field = tuple[int, str]
Fields = dict[Field, list[Any]]


class _Rebuilt(NamedTuple):
    fields: Fields
    shuffles: bool


def _as_on_rank_zero(loader: Any, world_size: int) -> Any:
    if world_size == 1 or type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return loader
    sampler: Any = DistributedSampler(loader.dataset, world_size, rank=0, shuffle=False)
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn)


def _fields(batches: list[list[Any]]) -> Fields:
    fields: Fields = {}
    for loader, kept in enumerate(batches):
        for path, leaf in (leaf for batch in kept for leaf in tree.walk(batch, "batch").leaves):
            if not isinstance(leaf, torch.device) and not callable(leaf):
                fields.setdefault((loader, path), []).append(leaf)
    return fields


def _new_datamodule(loader: ModelLoader, target: CheckpointTarget, reference: Reference) -> Any:
    cls = loader.code.data_class
    assert loader.spec.data_arguments is not None
    datamodule = cls(**loader.spec.data_arguments.load(loader.resolve))
    datamodule.trainer = target.module.trainer = target.trainer()
    datamodule.prepare_data()
    if reference.stage == "test":
        datamodule.setup("test")
    else:
        datamodule.setup("validate" if reference.weights.from_file else "fit")
    if (saved_state := loader.checkpoint.get(cls.__qualname__)) is not None:
        datamodule.load_state_dict(saved_state)
    setattr(datamodule.trainer, "testing" if reference.stage == "test" else "validating", True)
    return datamodule


def _after_transfer_hooks(batch: Any, dataloader_idx: int, datamodule: Any, model: Any) -> Any:
    """As in Lightning, the DataModule's hook takes the place of the model's."""
    base = lightning_package(model).LightningDataModule
    for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
        owner = model if getattr(type(datamodule), name) is getattr(base, name) else datamodule
        batch = getattr(owner, name)(batch, dataloader_idx)
    return batch


def _rebuild(loader: ModelLoader, target: CheckpointTarget, reference: Reference, counts: Sequence[int]) -> _Rebuilt:
    """The leading validation batches of a new DataModule, as a step would get them."""
    assert reference.run is not None
    model = target.module
    seed_host(secrets.randbits(32))
    datamodule = _new_datamodule(loader, target, reference)
    combine = lightning_package(model).utilities.CombinedLoader
    dataloaders = combine(getattr(datamodule, reference.dataloader_name)(), "sequential").flattened
    batches = []
    for index, (dataloader, count) in enumerate(zip(dataloaders, counts, strict=False)):
        leading = itertools.islice(_as_on_rank_zero(dataloader, reference.run.world_size), count)
        batches.append([_after_transfer_hooks(batch, index, datamodule, model) for batch in leading])
        index_if_several = [index] if len(dataloaders) > 1 else []
        for position, batch in enumerate(batches[-1]):  # batches are recorded as this hook leaves them
            getattr(model, f"on_{reference.stage}_batch_start")(batch, position, *index_if_several)
    shuffles = any(isinstance(getattr(dataloader, "sampler", None), RandomSampler) for dataloader in dataloaders)
    return _Rebuilt(_fields(batches), shuffles)


def _is_discrete(values: list[Any]) -> bool:
    return not any(isinstance(value, float) or "float" in str(getattr(value, "dtype", "")) for value in values)


def _not_rebuilt(error: Exception) -> Finding:
    fix = "let its __init__, prepare_data and setup run in a new process, or leave out rebuild_data=True."
    if isinstance(error, TypeError) and "__init__()" in str(error):
        fix = "call self.save_hyperparameters() in the DataModule's __init__."
    return unverified("rebuild_data", f"the DataModule could not be rebuilt ({format_error(error)})", fix)


def _subject(fields: list[Field], hook: str) -> str:
    paths = format_names(dict.fromkeys(path for _, path in fields))
    return f"{paths} from {hook} {fields[0][0]} differs when the DataModule is rebuilt in a new process"


def _steady_difference(live: Fields, fields: list[Field], hook: str) -> Finding:
    """For fields that are the same in each rebuild, but not the live ones."""
    fix = (
        f"if it is scaled with fitted statistics, {_SAVE_IN_DATAMODULE}. If it depends on the DataModule's "
        "arguments, call self.save_hyperparameters() in its __init__."
    )
    if _is_discrete(live.get(fields[0], [])):
        fix = f"if these ids come from iterating over a set, iterate over sorted(...); else {_SAVE_IN_DATAMODULE}."
    return Finding("error", "data-differs", fields[0][1], f"{_subject(fields, hook)}.", fix)


def _random_difference(live: Fields, fields: list[Field], hook: str, shuffles: bool) -> Finding:
    """For fields that differ between two rebuilds as well."""
    path = fields[0][1]
    if shuffles or not any(_is_discrete(live.get(field, [])) for field in fields):
        reason = f"{_subject(fields, hook)}. It changes with the seed, as shuffled or randomly augmented data does"
        return unverified(path, reason, "make the validation loader deterministic.")
    message = f"{_subject(fields, hook)}: it depends on the global random seed."
    fix = f"draw the indices or ids from a fixed generator of their own, or {_SAVE_IN_DATAMODULE}."
    return Finding("error", "data-differs", path, message, fix)


def _differing(a: Fields, b: Fields, ignore: Sequence[str], dtype: torch.dtype) -> list[Field]:
    fields = [field for field in {**a, **b} if not tree.is_ignored(field[1], ignore)]
    return [field for field in fields if not same(a.get(field), b.get(field), torch.finfo(dtype).eps)]


def check_data(loader: ModelLoader, target: CheckpointTarget, reference: Reference) -> list[Finding]:
    """Compare the leading batches of a DataModule that is built anew with the recorded ones."""
    differing = functools.partial(_differing, ignore=loader.spec.ignore, dtype=reference.dtype)
    counts = [min(_BATCHES, len(steps)) for steps in target.live.steps]
    live = _fields([[target.batch(i, j, as_recorded=True) for j in range(count)] for i, count in enumerate(counts)])
    try:
        rebuilt = _rebuild(loader, target, reference, counts)
        wrong = differing(live, rebuilt.fields)
        if not wrong:
            return []
        unsteady = differing(rebuilt.fields, _rebuild(loader, target, reference, counts).fields)
    except Exception as error:
        return [_not_rebuilt(error)]
    if steady := [field for field in wrong if field not in unsteady]:
        return [_steady_difference(live, steady, reference.dataloader_name)]
    return [_random_difference(live, wrong, reference.dataloader_name, rebuilt.shuffles)]

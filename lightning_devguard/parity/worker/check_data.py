"""Build the DataModule anew, and name the batch field that comes out differently."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.precision import seeded
from lightning_devguard.parity.reference import Reference
from lightning_devguard.parity.report import unverified
from lightning_devguard.parity.worker.checkpoint_target import Replay
from lightning_devguard.state import tree
from lightning_devguard.state.equality import same

_BATCHES = 4
Fields = dict[tuple[int, str], list[Any]]


def _rank_zero_share(loader: Any, world_size: int) -> Any:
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


def _rebuild(build: Callable[[], Any], model: Any, replay: Replay, evidence: Reference) -> tuple[Fields, bool]:
    """The leading validation batches of a new DataModule as a step would get them, and whether a loader shuffles."""
    lightning = lightning_package(model)
    with seeded(int.from_bytes(os.urandom(4), "little")):
        datamodule = build()
        trainer = datamodule.trainer
        trainer.validating = True
        loaders = lightning.utilities.CombinedLoader(datamodule.val_dataloader(), "sequential").flattened
        batches = []
        for index, (loader, record) in enumerate(zip(loaders, evidence.loaders, strict=True)):
            kept = list(
                itertools.islice(_rank_zero_share(loader, evidence.run.world_size), min(_BATCHES, record.batches))
            )
            for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
                own = getattr(type(datamodule), name) is not getattr(lightning.LightningDataModule, name)
                kept = [getattr(datamodule if own else model, name)(batch, index) for batch in kept]
            batches.append(kept)
    return _fields(batches), any(isinstance(getattr(loader, "sampler", None), RandomSampler) for loader in loaders)


def _is_discrete(values: list[Any]) -> bool:
    return not any(isinstance(v, float) or "float" in str(getattr(v, "dtype", "")) for v in values)


def compare_data(
    make: Callable[[], Any], saved_state: Any, model: Any, replay: Replay, evidence: Reference, ignore: Sequence[str]
) -> list[Finding]:
    """`make` calls the DataModule's constructor; `saved_state` is what the checkpoint holds for it, if anything."""

    def build() -> Any:
        datamodule = make()
        datamodule.trainer = model.trainer = replay.trainer()
        datamodule.prepare_data()
        datamodule.setup("fit")
        if saved_state is not None:
            datamodule.load_state_dict(saved_state)
        return datamodule

    def differing(a: Fields, b: Fields) -> list[tuple[int, str]]:
        keys = [key for key in {**a, **b} if not tree.is_ignored(key[1], ignore)]
        return [key for key in keys if not same(a.get(key), b.get(key), evidence.state.dtype)]

    counts = [min(_BATCHES, record.batches) for record in evidence.loaders]
    live = _fields([[replay.batch(i, j, lambda t: t) for j in range(count)] for i, count in enumerate(counts)])
    try:
        rebuilt, shuffles = _rebuild(build, model, replay, evidence)
        wrong = differing(live, rebuilt)
        unsteady = differing(rebuilt, _rebuild(build, model, replay, evidence)[0]) if wrong else []
    except Exception as error:
        fix = "call self.save_hyperparameters() in the DataModule's __init__."
        return [unverified("rebuild_data", f"the DataModule could not be rebuilt ({format_error(error)})", fix)]
    if not wrong:
        return []
    steady = [key for key in wrong if key not in unsteady]
    loader, path = (steady or wrong)[0]
    paths = format_names(dict.fromkeys(path for _, path in steady or wrong))
    subject = f"{paths} from val_dataloader {loader} differs when the DataModule is rebuilt in a new process"
    if steady:
        fix = (
            "if it is scaled with fitted statistics, return them from the DataModule's state_dict; save its arguments."
        )
        if _is_discrete(live.get((loader, path), [])):
            fix = "if these ids come from iterating over a set, iterate over sorted(...); else save the mapping."
        return [Finding("error", "data-differs", path, f"{subject}.", fix)]
    if shuffles or not any(_is_discrete(live.get(key, [])) for key in wrong):
        reason = f"{subject}, and again with each seed, as shuffled or randomly augmented data does"
        return [unverified(path, reason, "make the validation loader deterministic.")]
    fix = "give the split or the mapping its own fixed generator, or save it in the DataModule's state_dict."
    return [Finding("error", "data-differs", path, f"{subject}: it depends on the global random seed.", fix)]

"""Build the DataModule anew, and name the batch field that comes out differently."""

import itertools
import secrets
from collections.abc import Callable
from typing import Any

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


def _rebuild(build: Callable[[], Any], model: Any, counts: list[int], reference: Reference) -> tuple[Fields, bool]:
    """The leading validation batches of a new DataModule as a step would get them, and whether a loader shuffles."""
    assert reference.run is not None
    lightning, world_size = lightning_package(model), reference.run.world_size
    seed_host(secrets.randbits(32))
    datamodule = build()
    setattr(datamodule.trainer, "testing" if reference.stage == "test" else "validating", True)
    loaders = lightning.utilities.CombinedLoader(
        getattr(datamodule, reference.dataloader_name)(), "sequential"
    ).flattened
    batches = []
    for index, (loader, count) in enumerate(zip(loaders, counts, strict=False)):
        kept = list(itertools.islice(_rank_zero_share(loader, world_size), count))
        for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
            own = getattr(type(datamodule), name) is not getattr(lightning.LightningDataModule, name)
            kept = [getattr(datamodule if own else model, name)(batch, index) for batch in kept]
        for position, batch in enumerate(kept):  # batches are recorded as this hook leaves them
            getattr(model, f"on_{reference.stage}_batch_start")(batch, position, *[index] * (len(loaders) > 1))
        batches.append(kept)
    return _fields(batches), any(isinstance(getattr(loader, "sampler", None), RandomSampler) for loader in loaders)


def _is_discrete(values: list[Any]) -> bool:
    return not any(isinstance(v, float) or "float" in str(getattr(v, "dtype", "")) for v in values)


def check_data(loader: ModelLoader, target: CheckpointTarget, reference: Reference) -> list[Finding]:
    """Compare the leading batches of a DataModule that is built anew with the recorded ones."""
    cls, arguments, run = loader.code.data_class, loader.spec.data_arguments, reference.run
    model: Any = target.module
    assert arguments is not None
    assert run is not None

    def build() -> Any:
        datamodule = cls(**arguments.load(loader.resolve))
        datamodule.trainer = model.trainer = target.trainer()
        datamodule.prepare_data()
        datamodule.setup("test" if reference.stage == "test" else "validate" if reference.weights.from_file else "fit")
        if (saved_state := loader.checkpoint.get(cls.__qualname__)) is not None:
            datamodule.load_state_dict(saved_state)
        return datamodule

    def differing(a: Fields, b: Fields) -> list[tuple[int, str]]:
        keys = [key for key in {**a, **b} if not tree.is_ignored(key[1], loader.spec.ignore)]
        return [key for key in keys if not same(a.get(key), b.get(key), torch.finfo(reference.dtype).eps)]

    counts = [min(_BATCHES, len(steps)) for steps in target.live.steps]
    live = _fields([[target.batch(i, j, as_recorded=True) for j in range(count)] for i, count in enumerate(counts)])
    try:
        rebuilt, shuffles = _rebuild(build, model, counts, reference)
        wrong = differing(live, rebuilt)
        unsteady = differing(rebuilt, _rebuild(build, model, counts, reference)[0]) if wrong else []
    except Exception as error:
        fix = "let its __init__, prepare_data and setup run in a new process, or leave out rebuild_data=True."
        if isinstance(error, TypeError) and "__init__()" in str(error):
            fix = "call self.save_hyperparameters() in the DataModule's __init__."
        return [unverified("rebuild_data", f"the DataModule could not be rebuilt ({format_error(error)})", fix)]
    return _explain(live, wrong, unsteady, shuffles, reference.dataloader_name) if wrong else []


def _explain(
    live: Fields, wrong: list[tuple[int, str]], unsteady: list[tuple[int, str]], shuffles: bool, hook: str
) -> list[Finding]:
    """The `wrong` fields differ from the live ones, and the `unsteady` ones also between two rebuilds."""
    steady = [key for key in wrong if key not in unsteady]
    loader, path = (steady or wrong)[0]
    paths = format_names(dict.fromkeys(path for _, path in steady or wrong))
    subject = f"{paths} from {hook} {loader} differs when the DataModule is rebuilt in a new process"
    if steady:
        fix = (
            f"if it is scaled with fitted statistics, {_SAVE_IN_DATAMODULE}. If it depends on the DataModule's "
            "arguments, call self.save_hyperparameters() in its __init__."
        )
        if _is_discrete(live.get((loader, path), [])):
            fix = f"if these ids come from iterating over a set, iterate over sorted(...); else {_SAVE_IN_DATAMODULE}."
        return [Finding("error", "data-differs", path, f"{subject}.", fix)]
    if shuffles or not any(_is_discrete(live.get(key, [])) for key in wrong):
        reason = f"{subject}, and again with each seed, as shuffled or randomly augmented data does"
        return [unverified(path, reason, "make the validation loader deterministic.")]
    fix = f"draw the indices or ids from a fixed generator of their own, or {_SAVE_IN_DATAMODULE}."
    return [Finding("error", "data-differs", path, f"{subject}: it depends on the global random seed.", fix)]

"""Tell whether a resumed run has the datasets of the saved one, as far as that shows without loading a sample."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Subset

from lightning_devguard.compat.loops import fit_loaders
from lightning_devguard.findings import Finding
from lightning_devguard.resume.data.facts import dataset_length

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A dataset's length, and a checksum of its indices if it is a Subset.
Datasets = dict[str, tuple[int, int | None]]
_INDICES_COMPARED = 256


def _subset_checksum(dataset: Any) -> int | None:
    checksum = None
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # indices of another kind
        while isinstance(dataset, Subset):
            some = dataset.indices[:: len(dataset.indices) // _INDICES_COMPARED + 1]
            checksum = zlib.crc32(np.asarray(some, np.int64).tobytes(), checksum or 0)
            dataset = dataset.dataset
    return checksum


def describe_datasets(trainer: "Trainer") -> Datasets:
    """Those with a length, by the loader's hook, and by its number where the hook returns several."""
    return {
        hook + f"[{index}]" * (len(found) > 1): (length, _subset_checksum(loader.dataset))
        for hook, found in fit_loaders(trainer).items()
        for index, loader in enumerate(found)
        if (length := dataset_length(loader)) is not None
    }


def dataset_changes(saved: Sequence[Mapping[str, Any]], current: Datasets) -> Iterator[Finding]:
    """`saved` describes them at the start of the saved run and at the save, which hooks may make differ."""
    for name, (length, subset) in current.items():
        known = [tuple(one[name]) for one in saved if name in one]
        if not known or (length, subset) in known:
            continue
        if all(length != old for old, _ in known):
            message = f"The dataset of {name} had {known[-1][0]} samples at the save and now has {length}."
            fix = "resume with the saved run's data if the run is to go on as it would have."
            yield Finding("warning", "dataset-length-changed", name, message, fix)
        elif subset is not None and known[-1][1] is not None:
            message = (
                f"The Subset of {name} holds other indices than at the save. If it is a random split, samples have "
                "moved between training and validation."
            )
            fix = "split under the saved run's seed; in a new run, give random_split a generator with a fixed seed."
            yield Finding("warning", "split-changed", name, message, fix)

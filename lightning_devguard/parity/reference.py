"""The companion file beside a checkpoint: the recipe, the validation batches, and what the live model made of them."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lightning_devguard.parity.layer_outputs import LayerRecord
from lightning_devguard.parity.metric_values import MetricValue
from lightning_devguard.parity.predictions import Predictions
from lightning_devguard.parity.serialization import Pickled
from lightning_devguard.parity.state_copies import ModelState
from lightning_devguard.state.sketches import Sketch

RECIPE, EVIDENCE = "recipe", "evidence"


@dataclass
class LoaderRecord:
    """What the live validation did with the kept batches of one loader.

    `readings` are taken after 1, 2, 4... batches and after the last, so the worker can stop where its time runs out.
    The sketches and `returned` are of the first step's outermost calls.
    """

    batches: int = 0
    whole: bool = True
    readings: dict[int, dict[str, MetricValue]] = field(default_factory=dict)
    predictions: list[Predictions | None] = field(default_factory=list)
    inputs: dict[str, Sketch] = field(default_factory=dict)
    outputs: dict[str, Sketch] = field(default_factory=dict)
    returned: list[Pickled | None] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """The live Trainer, as far as a step may ask about it."""

    id: str
    epoch: int
    step: int
    max_epochs: int | None
    max_steps: int
    precision: str
    world_size: int
    sharded: bool
    learning_rates: list[list[float]]


@dataclass(frozen=True)
class Reference:
    """The live side of one check.

    Attributes:
        layers: The strict replay of the recorded calls, or why there is none.
        validated: Whether `state` and the loaders' records are of the same weights. If not, `state` is as saved.
        swapped: Tensors that were exchanged for the length of the validation.
        no_batches: Why `loaders` is empty.
        definitions: The script's own classes that the checkpoint pickles by name.
        by_time: Whether the worker may replay fewer batches than were kept.
    """

    run: Run
    state: ModelState
    layers: LayerRecord | str
    loaders: list[LoaderRecord]
    validated: bool
    swapped: list[str]
    no_batches: str
    definitions: Pickled
    by_time: bool


def batch_entry(loader: int, index: int) -> str:
    return f"batches/{loader}/{index}"


def add_entry(archive: zipfile.ZipFile, name: str, value: Any) -> None:
    with archive.open(name, "w", force_zip64=True) as entry:
        torch.save(value, entry)


def read_entry(companion: Path, name: str) -> Any:
    """Unpickle one entry, which runs whatever code it holds."""
    with zipfile.ZipFile(companion) as archive:
        return torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=False)

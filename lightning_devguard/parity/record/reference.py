"""The reference: what the live model was and did. It is stored beside a checkpoint, in the `.parity` sidecar."""

import contextlib
import io
import posixpath
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from lightning_devguard.files.filesystem import exists
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.layer_outputs import LayerOutputs
from lightning_devguard.parity.record.load_spec import LoadSpec
from lightning_devguard.parity.record.pickling import Pickled
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.record.repeats import Repeats
from lightning_devguard.parity.report import Skipped
from lightning_devguard.state.checksums import TensorChecksum
from lightning_devguard.state.unsaved import StateKey

# What a sidecar may hold beside the first batch of each dataloader, unless the user asks for more batches.
SIDECAR_BYTES = 64_000_000
LOAD_SPEC_ENTRY = "load_spec"
REFERENCE_ENTRY = "reference"
# The weights that were passed to the constructor, and that no checkpoint holds, lie in one file for the whole run.
PASSED_IN_SUFFIX = ".passed-in"
PASSED_IN_BYTES = 2 << 30


@dataclass(frozen=True)
class LiveWeights:
    """The live model's parameters and persistent buffers.

    Attributes:
        saved: As they were when the checkpoint was taken.
        validated: As the validation that came just before it left them, if there was one.
        swapped: A sample of each tensor that had other values for the length of a validation, with those values.
        at_start: The tensors that the validation steps changed, as the first step found them. None if too large.
        set_aside: Whether the checkpoint holds other weights on purpose, such as an average, and the live ones apart.
        passed_in: The keys that the checkpoint lacks, and that still have the values that the constructor was given.
        from_file: Whether the live model had loaded the checkpoint, which may have cast the weights.
    """

    saved: dict[str, TensorChecksum]
    validated: dict[str, TensorChecksum] | None = None
    swapped: dict[str, Tensor] = field(default_factory=dict)
    at_start: dict[str, Tensor | None] = field(default_factory=dict)
    set_aside: bool = False
    passed_in: frozenset[str] = frozenset()
    from_file: bool = False

    @property
    def were_validated(self) -> bool:
        return self.saved == self.validated


@dataclass(frozen=True)
class LiveState:
    """Copies of the live model's unsaved state, as `StateCopier` makes them.

    Attributes:
        at_start: As the first validation step found it.
        at_save: As it was when the checkpoint was taken, after the end hooks.
        toggled: The keys that had another value for the length of the validation only.
        at_layers: As it was when the layers' outputs were recorded, if that is not `at_save`.
    """

    at_start: dict[StateKey, Any]
    at_save: dict[StateKey, Any]
    toggled: frozenset[StateKey] = frozenset()
    at_layers: dict[StateKey, Any] | None = None


@dataclass(frozen=True)
class RunInfo:
    """The live Trainer, as far as a step may ask about it.

    Attributes:
        scheduled: The index of each scheduler's optimizer.
        definitions: The script's own classes that the checkpoint pickles by name.
    """

    id: str
    epoch: int
    step: int
    max_epochs: int | None
    max_steps: int
    world_size: int
    sharded: bool
    learning_rates: list[list[float]]
    scheduled: list[int]
    default_dtype: torch.dtype
    definitions: Pickled


@dataclass(frozen=True)
class Reference:
    """The live side of one check.

    Attributes:
        batches: The batch of each recorded step, or the name of the sidecar's entry that holds it.
        lengths: The number of batches in each dataloader; `whole` if all of them were recorded.
        by_time: Whether the worker may replay fewer batches than were recorded.
        layers: None unless training was over, and the layers had to be run on the live model's device.
        stage: Whose steps were recorded: "validation" or "test".
        batch_size: That of the first dataloader, if this check is to try other batches. Otherwise 0.
        is_example: Whether the one batch is `example_input_array`, on which the live model ran no step.
        is_last: Whether the file was saved at the end of a fit.
        repeats: The dataloaders of which the distributed sampler repeats samples.
    """

    weights: LiveWeights
    state: LiveState
    device: str
    dtype: torch.dtype
    precision: Precision
    record: EvalRecord | Skipped
    batches: list[list[Pickled | str]] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)
    whole: bool = True
    by_time: bool = False
    layers: LayerOutputs | Skipped | None = None
    run: RunInfo | None = None
    stage: str = "validation"
    batch_size: int = 0
    is_example: bool = False
    is_last: bool = False
    repeats: tuple[Repeats, ...] = ()

    @property
    def step_name(self) -> str:
        return "forward" if self.is_example else f"{self.stage}_step"

    @property
    def dataloader_name(self) -> str:
        return "test_dataloader" if self.stage == "test" else "val_dataloader"


def to_bytes(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def from_bytes(data: bytes) -> Any:
    """This runs whatever code the data holds."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def write_sidecar(
    file: IO[bytes], reference: Reference, spec: LoadSpec | None, batches: Iterable[tuple[str, bytes]]
) -> None:
    """`batches` are those that the reference holds by name only, each as `to_bytes` made it."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = reference.run.id.encode() if reference.run else b""
        for name, value in ((REFERENCE_ENTRY, reference), (LOAD_SPEC_ENTRY, spec)):
            with archive.open(name, "w", force_zip64=True) as entry:
                torch.save(value, entry)
        for name, data in batches:
            archive.writestr(name, data)


def passed_in_file(sidecar: str, local_sidecar: str) -> str | None:
    """The file of passed-in weights that lies beside `sidecar`, if its run wrote one. This unpickles nothing."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(local_sidecar) as archive:
        path = posixpath.join(posixpath.dirname(sidecar), archive.comment.decode() + PASSED_IN_SUFFIX)
        return path if archive.comment.isalnum() and exists(path) else None
    return None


def read_entry(sidecar: str, name: str) -> Any:
    """One entry, or None if the sidecar has none of that name."""
    with zipfile.ZipFile(sidecar) as archive:
        return from_bytes(archive.read(name)) if name in archive.namelist() else None

"""The hardware, precision and batch settings of a run, read from the Trainer or from a checkpoint."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lightning_devguard.compat.loops import TRAIN, Position, fit_loaders
from lightning_devguard.findings import dtype_name
from lightning_devguard.resume.data.facts import batch_size
from lightning_devguard.state.modules import stored_tensors

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class RunConfig:
    """Stored in checkpoints under these field names, so plain data only. None means unknown."""

    device: str | None = None
    precision: str | None = None
    dtype: str | None = None
    processes: int | None = None
    samples_per_batch: int | None = None  # over all processes
    batches_per_epoch: int | None = None
    steps_per_epoch: int | None = None
    accumulation: int | None = None
    torch_version: str | None = None

    @property
    def samples_per_step(self) -> int | None:
        return self.samples_per_batch * self.accumulation if self.samples_per_batch and self.accumulation else None


def _main_dtype(weights: Mapping[str, Any]) -> str | None:
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for value in weights.values():
        if isinstance(value, torch.Tensor):
            sizes[value.dtype] += value.numel()
    floats = [dtype for dtype in sizes if dtype.is_floating_point]
    return dtype_name(max(floats, key=sizes.__getitem__)) if floats else None


def current_config(trainer: "Trainer") -> RunConfig:
    size = batch_size(fit_loaders(trainer)[TRAIN][0])
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    batches = int(trainer.num_training_batches) if math.isfinite(trainer.num_training_batches) else None
    accumulation = int(trainer.accumulate_grad_batches)
    return RunConfig(
        device=trainer.strategy.root_device.type,
        precision=str(trainer.precision),
        dtype=_main_dtype(stored_tensors(trainer.lightning_module)),
        processes=trainer.world_size,
        samples_per_batch=size and int(size * replicas),
        batches_per_epoch=batches,
        steps_per_epoch=batches and math.ceil(batches / accumulation),
        accumulation=accumulation,
        torch_version=str(torch.__version__),
    )


def _epoch_length(position: Position | None) -> tuple[int | None, int | None]:
    """Batches and optimizer steps in a whole epoch, where the loop counters show them."""
    if position is None:
        return None, None
    if position.at_last_batch:
        return position.batches, position.steps or position.batches
    if position.epoch > 0 and position.earlier_batches % position.epoch == 0:
        batches = position.earlier_batches // position.epoch
        return batches, position.earlier_steps // position.epoch or batches
    return None, None


def inferred_config(checkpoint: Mapping[str, Any], position: Position | None, device: str | None) -> RunConfig:
    """Infer it from a checkpoint without a manifest. Float32 weights and no scaler may be 32-true or bf16-mixed."""
    batches, steps = _epoch_length(position)
    has_scaler = any(isinstance(value, dict) and "growth_interval" in value for value in checkpoint.values())
    return RunConfig(
        device=device,
        precision="16-mixed" if has_scaler else None,
        dtype=_main_dtype(checkpoint.get("state_dict", {})),
        batches_per_epoch=batches,
        steps_per_epoch=steps,
    )

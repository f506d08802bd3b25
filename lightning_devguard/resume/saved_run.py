"""What `Manifest.resume` holds: gathered from every process at a save, and read back at a resume."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_devguard.compat import loops
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.resume.inside_epoch import EpochState
from lightning_devguard.resume.process_state import ProcessState
from lightning_devguard.resume.run_config import RunConfig, inferred_config

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def gather(trainer: "Trainer", own: dict[str, Any]) -> dict[str, list[Any]]:
    """For each key that every process has in `own`, their values by rank. Call it on every rank."""
    parts = [own] * trainer.world_size
    if trainer.world_size > 1:
        if not dist.is_initialized():
            return {}
        dist.all_gather_object(parts, own)
    return {key: [part[key] for part in parts] for key in own if all(key in part for part in parts)}


def has_place_in_epoch(manifest: Manifest) -> bool:
    return "epoch" in manifest.resume


@dataclass(frozen=True)
class SavedRun:
    """The parts of a checkpoint needed after Lightning has freed it. Only the guard's files have those with a default.

    The lists go by rank, except `datasets`. `epoch` is filled for a file from inside an epoch. Once the epoch has no
    batch left, `loader_states` and `last_passes` say where it left the loaders.
    """

    step: int
    position: loops.Position | None
    config: RunConfig
    processes: list[ProcessState] = field(default_factory=list)
    epoch: list[EpochState] = field(default_factory=list)
    loader_states: list[list[Any]] = field(default_factory=list)
    loader_draws: list[dict[str, Any]] = field(default_factory=list)
    last_passes: list[list[Any]] = field(default_factory=list)
    datasets: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: dict[str, Any], manifest: Manifest | None, device: str | None) -> "SavedRun":
        step, position = checkpoint.get("global_step", 0), loops.saved_position(checkpoint)
        if manifest is None or not manifest.resume:
            return cls(step, position, inferred_config(checkpoint, position, device))
        resume = manifest.resume
        return cls(
            step,
            position,
            RunConfig(**resume["conditions"]),
            [ProcessState(**state) for state in resume["processes"]],
            [EpochState(**state) for state in resume.get("epoch", ())],
            resume.get("loader_states", []),
            resume.get("loader_draws", []),
            resume.get("last_passes", []),
            resume.get("datasets", []),
        )

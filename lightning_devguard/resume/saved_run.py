"""What `Manifest.resume` holds, as a resume reads it back."""

from dataclasses import dataclass, field
from typing import Any

from lightning_devguard.compat import loops
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.resume import first_layout
from lightning_devguard.resume.process_state import ProcessState
from lightning_devguard.resume.run_config import RunConfig, inferred_config

# The key of the processes' states. Files of release 0.1 have other keys, which `first_layout` reads.
STATES = "states"


def has_place_in_epoch(manifest: Manifest) -> bool:
    return "epoch" in manifest.resume or any(state["inside_epoch"] for state in manifest.resume.get(STATES, ()))


@dataclass(frozen=True)
class SavedRun:
    """The parts of a checkpoint that are needed after Lightning has freed it.

    Only the guard's files have `processes`, which goes by rank, and `datasets`, from the run's start and from the save.
    """

    step: int
    position: loops.Position | None
    config: RunConfig
    processes: list[ProcessState] = field(default_factory=list)
    datasets: list[dict[str, Any]] = field(default_factory=list)

    @property
    def inside_epoch(self) -> bool:
        """Whether the guard can go on inside the saved epoch."""
        return any(process.inside_epoch for process in self.processes)

    @property
    def is_restorable(self) -> bool:
        if not self.processes or self.position is None:
            return False
        return self.inside_epoch or self.position.between_epochs

    def process(self, rank: int) -> ProcessState:
        """With more processes than were saved, some share one."""
        return self.processes[rank % len(self.processes)]

    @classmethod
    def of(cls, checkpoint: dict[str, Any], manifest: Manifest | None, device: str | None) -> "SavedRun":
        step = checkpoint.get("global_step", 0)
        position = loops.saved_position(checkpoint)
        if manifest is None or not manifest.resume:
            return cls(step, position, inferred_config(checkpoint, position, device))
        resume = manifest.resume
        if STATES in resume:
            processes = [ProcessState.of(state) for state in resume[STATES]]
        else:
            processes = first_layout.process_states(resume, manifest.training, position)
        return cls(step, position, RunConfig(**resume["conditions"]), processes, resume.get("datasets", []))

"""What training changes and Lightning does not save: the optimizers' parameter groups, and a request to stop."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.swa_utils import SWALR

from lightning_devguard.compat import loops
from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import is_sharded, loads_weights_only, overrides
from lightning_devguard.files.formats import Format
from lightning_devguard.files.manifest import Manifest
from lightning_devguard.files.placeholders import refused_entries
from lightning_devguard.files.read import read_metadata
from lightning_devguard.findings import Finding, FindingLog, Severity, echo
from lightning_devguard.resume import optimizers
from lightning_devguard.resume.cudnn import cudnn_dropout
from lightning_devguard.resume.early_stop import restore_stop
from lightning_devguard.state.gradients import parameters_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRAINING_STATE = ("optimizer_states", "lr_schedulers", "callbacks", "loops")


def _classes(trainer: "Trainer") -> list[str]:
    """The optimizers and schedulers, as far as a saved state cannot turn one into another."""
    found = [type(optimizer).__name__ for optimizer in trainer.optimizers]
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        functions = len(getattr(scheduler, "lr_lambdas", ()))
        found.append(type(scheduler).__name__ + (f" with {functions} lr_lambdas" if functions > 1 else ""))
    return found


class TrainingChanges:
    """Notes how a fit starts, describes at each save what has changed since, and repeats that in a resumed fit."""

    def __init__(self, trainer: "Trainer", events: Events, log: FindingLog) -> None:
        self._trainer = trainer
        self._log = log
        self._obstacle = ""
        self._checkpoint: dict[str, Any] | None = None
        self._saved: Mapping[str, Any] = {}
        self._classes: list[str] = []
        self._initial: list[list[Tensor]] = []  # each optimizer's parameters
        self._layouts: tuple[object, list[optimizers.Layout]] = (None, [])
        self._patches = contextlib.ExitStack()
        events.around_next(Event.TRAINING_STATE_RESTORE, self._around_restore, "preparing the optimizers")

    def close(self) -> None:
        self._patches.close()

    def resume(self, checkpoint: dict[str, Any], manifest: Manifest | None) -> None:
        """Take the checkpoint that is being loaded. Its manifest holds what `describe` gave for it."""
        self._checkpoint = checkpoint
        self._saved = manifest.training if manifest else {}

    def describe(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """What `Manifest.training` holds. It also says so if `checkpoint` will not resume."""
        trainer = self._trainer
        saved: dict[str, Any] = {"should_stop": bool(trainer.should_stop)}
        with self._log.warn_on_error("recording the optimizers"):
            if not is_sharded(trainer):  # a sharded optimizer is saved by name, and loaded by its strategy
                layouts = self._current_layouts()
                saved["optimizers"] = [vars(layout) for layout in layouts]
                if trainer.strategy.root_device.type != "cpu":
                    saved["on_device"] = optimizers.device_tensors(checkpoint)
                self._check_resumable(layouts)
        return saved

    def obstacle(self, path: str) -> str:
        """Why the last file described, which is at `path`, will not resume. Empty if it will."""
        refused = (finding.path for finding in self._log.findings if finding.kind == "refused-by-weights-only")
        is_refused = any(entry.startswith(_TRAINING_STATE) for entry in refused) and loads_weights_only(self._trainer)
        if not self._obstacle and is_refused:
            with self._log.warn_on_error("reading the newest checkpoint"):
                content = read_metadata(path, Format.ZIP).content
                for entry in refused_entries({key: content.get(key) for key in _TRAINING_STATE}):
                    return f"{entry.path} loads only with weights_only=False beside ckpt_path"
        return self._obstacle

    def _current_layouts(self) -> list[optimizers.Layout]:
        trainer = self._trainer
        # Naming the parameters walks the whole model, which would lengthen every save.
        key = [[list(map(id, group["params"])) for group in each.param_groups] for each in trainer.optimizers]
        if key != self._layouts[0]:
            pairs = zip(trainer.optimizers, self._initial, strict=False)
            layouts = [optimizers.layout_of(each, self._named(first), first) for each, first in pairs]
            self._layouts = (key, layouts)
        return self._layouts[1]

    def _named(self, initial: list[Tensor]) -> dict[str, Tensor]:
        return optimizers.name_parameters(self._trainer.lightning_module, initial)

    def _check_resumable(self, layouts: list[optimizers.Layout]) -> None:
        trainer = self._trainer
        now = _classes(trainer)
        # StochasticWeightAveraging brings its own scheduler back.
        if now != self._classes and not any(isinstance(c.scheduler, SWALR) for c in trainer.lr_scheduler_configs):
            cause = f"training replaced {' and '.join(self._classes)} by {' and '.join(now)}"
        elif any(optimizers.FOREIGN in layout.added for layout in layouts):
            cause = "training added a tensor to the optimizer's parameter groups that is not a parameter of the model"
        else:
            self._obstacle = ""
            return
        # A module with a load hook may well do what the fix says.
        severity: Severity = "note" if overrides(type(trainer.lightning_module), "on_load_checkpoint") else "warning"
        self._obstacle = cause if severity == "warning" else ""
        message = f"From step {trainer.global_step} on, a checkpoint does not fit what configure_optimizers builds"
        fix = (
            "note the change in on_save_checkpoint, read it in on_load_checkpoint, and make it in configure_optimizers."
        )
        message += f", and will not resume unless your code repeats the change: {cause}."
        self._log.add(Finding(severity, "will-not-resume", "configure_optimizers", message, fix))

    @contextlib.contextmanager
    def _around_restore(self) -> Iterator[None]:
        trainer = self._trainer
        checkpoint = self._checkpoint
        self._checkpoint = None
        self._classes = _classes(trainer)
        self._initial = [parameters_of(optimizer) for optimizer in trainer.optimizers]
        if checkpoint is not None:
            self._report(restore_stop(trainer, checkpoint, self._saved.get("should_stop")))
            if self._saved:
                self._report(cudnn_dropout(trainer.lightning_module, trainer.strategy.root_device))
            self._rebuild_optimizers()
            if paths := self._saved.get("on_device"):
                optimizers.move_to_device(checkpoint, paths, trainer.strategy.root_device)
        yield

    def _rebuild_optimizers(self) -> None:
        trainer = self._trainer
        saved = () if is_sharded(trainer) else self._saved.get("optimizers", ())
        for index, (optimizer, initial, layout) in enumerate(
            zip(trainer.optimizers, self._initial, saved, strict=False)
        ):
            path = f"optimizers[{index}]"
            self._report(optimizers.rebuild(optimizer, self._named(initial), optimizers.Layout(**layout), path))
            had = set(map(id, initial))
            if restored := [tensor for tensor in parameters_of(optimizer) if id(tensor) not in had]:
                for owner in (optimizer, loops.optimizer_wrappers(trainer)[index]):
                    self._patches.enter_context(optimizers.skip_repeated_groups(owner, restored))

    def _report(self, finding: Finding | None) -> None:
        """Print notes too, since they explain what happens next."""
        if finding and self._log.add(finding, quiet=True) and self._trainer.is_global_zero:
            echo(f"DeviceGuard{'' if finding.severity == 'note' else ' ' + finding.severity}: {finding}")

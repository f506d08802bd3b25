"""Follow what ModelCheckpoint saves, so that its best and last files can be checked when the fit ends."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import lightning_package, logged_by_evaluation
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.file_check import CheckJob, Origin, already_written
from lightning_devguard.parity.live_side import Recorded
from lightning_devguard.parity.record.recorder import PendingSidecar
from lightning_devguard.state.modules import plain_name

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_WEIGHTS_ONLY_FIX = (
    "if a callback swaps those weights in, as WeightAveraging does, drop save_weights_only=True, under which Lightning "
    "skips every callback's save hook; else put them into checkpoint['state_dict'] in on_save_checkpoint."
)


@dataclass(frozen=True)
class _Score:
    """A file's monitored value, which the validation at step `validated_at` gave."""

    name: str
    value: float
    validated_at: int


@dataclass(frozen=True)
class _Saved:
    recorded: Recorded
    score: _Score | None
    is_weights_only: bool


def _key(path: Any) -> str:
    """Links are followed, since `save_last="link"` makes the last file one."""
    return os.fspath(path) if "://" in os.fspath(path) else os.path.realpath(path)


class ModelCheckpoints:
    """Keeps the live side of a check in memory for each file that may still end up as the best or the last."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._saved: dict[str, _Saved] = {}

    def _callbacks(self) -> list[Any]:
        cls = lightning_package(self._trainer).callbacks.ModelCheckpoint
        return [callback for callback in self._trainer.checkpoint_callbacks if isinstance(callback, cls)]

    def _files(self) -> list[tuple[str, str]]:
        """The role and the path of each file. Without a monitored metric, the "best" file is only the newest."""
        files = []
        for callback in self._callbacks():
            files.append(("best" if callback.monitor else "newest", callback.best_model_path))
            files.append(("last", callback.last_model_path))
        return [(role, os.fspath(path)) for role, path in files if path]

    def is_saving(self, path: str) -> bool:
        """ModelCheckpoint takes note of a path before it writes there."""
        among_the_best = [own for callback in self._callbacks() for own in callback.best_k_models]
        return path in among_the_best or path in dict.fromkeys(own for _, own in self._files())

    def add(self, path: str, checkpoint: Mapping[str, Any], recorded: Recorded, validated_at: int | None) -> None:
        """Call this once the file has been written, or handed to a writer."""
        wanted = {_key(own) for _, own in self._files()}
        self._saved = {key: saved for key, saved in self._saved.items() if key in wanted}
        score = None if validated_at is None else self._score(path, validated_at)
        self._saved[_key(path)] = _Saved(recorded, score, is_weights_only="callbacks" not in checkpoint)

    def _score(self, path: str, validated_at: int) -> _Score | None:
        by_validation = logged_by_evaluation(self._trainer)
        for callback in self._callbacks():
            if path in callback.best_k_models and callback.monitor in by_validation:
                return _Score(callback.monitor, float(callback.best_k_models[path]), validated_at)
        return None

    def finish(self) -> Iterator[tuple[str, str, CheckJob | None]]:
        """The label, the path and the job of each best and last file. One from an earlier run has no job."""
        seen = set()
        for role, path in self._files():
            if (key := _key(path)) not in seen:
                seen.add(key)
                label = f"ModelCheckpoint's {role} file"
                saved = self._saved.pop(key, None)
                yield label, path, None if saved is None else self._job(label, path, saved)
        self._saved.clear()

    def _job(self, label: str, path: str, saved: _Saved) -> CheckJob:
        live = saved.recorded.live.with_findings(*self._stale_score(saved))
        reload = saved.recorded.reload(is_beside_the_file=False)
        fixes = {"validated-not-saved": _WEIGHTS_ONLY_FIX} if saved.is_weights_only else {}
        return CheckJob(Origin.MODEL_CHECKPOINT, already_written(path), live, reload, label, fixes)

    def _stale_score(self, saved: _Saved) -> list[Finding]:
        score = saved.score
        step = saved.recorded.live.step
        if score is None or saved.recorded.sidecar is None:
            return []
        if score.validated_at != step:
            cause = f"it was measured at step {score.validated_at}, and the file was saved at step {step}"
            fix = (
                "let ModelCheckpoint save when a validation ends: drop every_n_train_steps and train_time_interval, "
                "pass save_on_train_epoch_end=False, and set the interval with Trainer(val_check_interval=...)."
            )
        elif changed := self._changed_parameters(saved.recorded.sidecar):
            cause = f"a hook changed {format_names(changed)} between the validation and the save"
            fix = "pass ModelCheckpoint(save_on_train_epoch_end=False), or change the weights before the validation."
        else:
            return []
        message = f"Its recorded score, {score.name} {score.value:.4g}, belongs to other weights: {cause}."
        return [Finding("error", "stale-score", score.name, message, fix)]

    def _changed_parameters(self, sidecar: PendingSidecar) -> list[str]:
        """Those that were swapped for the validation are left out: the worker tells which of them the file holds."""
        weights = sidecar.weights()
        validated = weights.validated or {}
        changed = []
        for name, _ in self._trainer.lightning_module.named_parameters():
            key = plain_name(name)
            if key not in weights.saved:
                key = key.removesuffix("_orig")  # a pruned weight is saved under its plain name
            if key in validated and key not in weights.swapped and validated[key] != weights.saved.get(key):
                changed.append(key)
        return changed

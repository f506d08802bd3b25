"""Follow what ModelCheckpoint saves, so that its best and last files can be checked when the fit ends."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import lightning_package, logged_by_evaluation
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.file_check import FileCheck
from lightning_devguard.parity.record.recorder import PendingSidecar
from lightning_devguard.state.modules import plain_name

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_WEIGHTS_ONLY_FIX = (
    "if a callback swaps those weights in, as WeightAveraging does, drop save_weights_only=True, under which Lightning "
    "skips every callback's save hook; else put them into checkpoint['state_dict'] in on_save_checkpoint."
)


@dataclass(frozen=True)
class _Saved:
    """`score` names the file's monitored value, if a validation gave that; it ran at step `validated_at`."""

    check: FileCheck
    sidecar: PendingSidecar | None
    score: str
    validated_at: int | None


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
        files = [
            (role, os.fspath(path))
            for one in self._callbacks()
            for role, path in (
                ("best" if one.monitor else "newest", one.best_model_path),
                ("last", one.last_model_path),
            )
        ]
        return [(role, path) for role, path in files if path]

    def is_saving(self, path: str) -> bool:
        """ModelCheckpoint takes note of a path before it writes there."""
        return any(path == own for _, own in self._files()) or any(
            path in one.best_k_models for one in self._callbacks()
        )

    def add(
        self,
        path: str,
        checkpoint: Mapping[str, Any],
        check: FileCheck,
        sidecar: PendingSidecar | None,
        validated_at: int | None,
    ) -> None:
        """Call this once the file has been written, or handed to a writer."""
        by_validation = logged_by_evaluation(self._trainer)
        scored = [one for one in self._callbacks() if path in one.best_k_models and one.monitor in by_validation]
        score = f"{scored[0].monitor} {float(scored[0].best_k_models[path]):.4g}" if scored else ""
        check.fixes = {} if "callbacks" in checkpoint else {"validated-not-saved": _WEIGHTS_ONLY_FIX}
        wanted = {_key(own) for _, own in self._files()}
        self._saved = {key: saved for key, saved in self._saved.items() if key in wanted}
        self._saved[_key(path)] = _Saved(check, sidecar, score, validated_at)

    def finish(self) -> Iterator[tuple[str, str, FileCheck | None]]:
        """The label, the path and the check of each best and last file. One from an earlier run has no check."""
        saved_files, self._saved, seen = self._saved, {}, set()
        for role, path in self._files():
            if (key := _key(path)) not in seen:
                seen.add(key)
                if (saved := saved_files.get(key)) is not None:
                    saved.check.findings += self._stale_score(saved)
                yield f"ModelCheckpoint's {role} file", path, saved.check if saved else None

    def _stale_score(self, saved: _Saved) -> list[Finding]:
        if not saved.score or saved.sidecar is None or saved.validated_at is None:
            return []
        if saved.validated_at != saved.check.step:
            cause = f"it was measured at step {saved.validated_at}, and the file was saved at step {saved.check.step}"
            fix = (
                "let ModelCheckpoint save when a validation ends: drop every_n_train_steps and train_time_interval, "
                "pass save_on_train_epoch_end=False, and set the interval with Trainer(val_check_interval=...)."
            )
        elif changed := self._changed_parameters(saved.sidecar):
            cause = f"a hook changed {format_names(changed)} between the validation and the save"
            fix = "pass ModelCheckpoint(save_on_train_epoch_end=False), or change the weights before the validation."
        else:
            return []
        message = f"Its recorded score, {saved.score}, belongs to other weights: {cause}."
        return [Finding("error", "stale-score", saved.score.rpartition(" ")[0], message, fix)]

    def _changed_parameters(self, sidecar: PendingSidecar) -> list[str]:
        """Those that were swapped for the validation are left out: the worker tells which of them the file holds."""
        weights = sidecar.weights()
        names = (plain_name(name) for name, _ in self._trainer.lightning_module.named_parameters())
        names = (name.removesuffix("_orig") if name not in weights.saved else name for name in names)  # if pruned
        validated = weights.validated or {}
        return [
            n for n in names if n in validated and n not in weights.swapped and validated[n] != weights.saved.get(n)
        ]

"""The callback. Its hooks only delegate."""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_devguard.distributed import Results
from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.parity.verdicts import Verdicts
from lightning_devguard.settings import DEFAULT_INTERVAL, Settings

if TYPE_CHECKING:
    from lightning_devguard.session import Session

_WITHOUT_TRAINER = (
    "remove it from the callbacks. compare(model, inputs) checks that any model reloads on the CPU, and "
    "`with explain(model):` explains its device errors."
)


class DeviceGuard(Callback):
    """Checks batches against the model, saves portable checkpoints, and proves that they reload on the CPU.

    Args:
        dirpath: Where portable checkpoints go: a path or an fsspec URL. By default, "portable" beside Lightning's
            "checkpoints" folder.
        on_mismatch: What to do about a tensor on the wrong device or of the wrong dtype: "warn", "raise" or "repair".
        on_divergence: What to do when a reloaded checkpoint is not the validated model: "warn" or "raise".
        on_unverified: What to do when the newest file could not be checked: "warn" or "raise", which is for CI.
        every_n_epochs: How often to save. The last epoch is saved too. With 0 and neither of the next two, only
            placement is checked.
        every_n_train_steps: Also save every this many optimizer steps.
        train_time_interval: Also save when this long has passed without a save. None: never.
        keep_last: How many files to keep, or -1 for all. The newest file that passed its check is kept as well.
        monitor: Also keep the best portable file by the value that is logged under this name.
        mode: Whether the best value of `monitor` is the lowest, "min", or the highest, "max".
        parity_batches: How many batches of each validation loader to replay: "auto", "all" or a count. With 0, files
            are saved without a check.
        load_fn: Turns a checkpoint's path into a model, the way you will load it, or into any callable, such as an
            export. By default, the class's load_from_checkpoint.
        rebuild_data: Also rebuild the DataModule in the new process, and compare its batches.
        timeout_s: How many seconds one check may take before it is "unverified".
        ignore: Globs of batch paths, attribute paths or logged names to leave alone.
    """

    _session: "Session | None" = None  # of the Trainer call that is under way

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        *,
        on_mismatch: Literal["warn", "raise", "repair"] = "warn",
        on_divergence: Literal["warn", "raise"] = "warn",
        on_unverified: Literal["warn", "raise"] = "warn",
        every_n_epochs: int = 1,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = DEFAULT_INTERVAL,
        keep_last: int = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        parity_batches: Literal["auto", "all"] | int = "auto",
        load_fn: Callable[[str], Any] | None = None,
        rebuild_data: bool = False,
        timeout_s: float = 600.0,
        ignore: Sequence[str] = (),
    ) -> None:
        _serve_both_namespaces()
        if every_n_epochs == 0 and every_n_train_steps is None and train_time_interval is DEFAULT_INTERVAL:
            train_time_interval = None  # only an interval that the user passed turns saving back on
        is_list = isinstance(ignore, (Sequence, set, frozenset)) and not isinstance(ignore, str)  # Hydra has its own
        self._settings = Settings(
            dirpath=dirpath,
            on_mismatch=on_mismatch,
            on_divergence=on_divergence,
            on_unverified=on_unverified,
            every_n_epochs=every_n_epochs,
            every_n_train_steps=every_n_train_steps,
            train_time_interval=train_time_interval,
            keep_last=keep_last,
            monitor=monitor,
            mode=mode,
            parity_batches=parity_batches,
            load_fn=load_fn,
            rebuild_data=rebuild_data,
            timeout_s=timeout_s,
            ignore=tuple(ignore) if is_list else ignore,  # type: ignore[arg-type]
        )
        self._results = Results([], Verdicts())

    @property
    def findings(self) -> list[Finding]:
        """Everything that the guard has noticed, each once."""
        return self._results.findings

    @property
    def reports(self) -> list[ParityReport]:
        """One report for each portable file, and for each new `ckpt_path` of `validate` or `test`, oldest first."""
        return self._results.verdicts.reports

    @property
    def best_model_path(self) -> str:
        """The best portable file by `monitor`, or "" until there is one."""
        best = self._session.best_file if self._session else self._results.best
        return best.path if best else ""

    def report_for(self, path: str | os.PathLike) -> ParityReport | None:
        """The report on a portable file or on one of yours. None if it was not checked, or has changed since."""
        return self._results.verdicts.report_for(os.fspath(path), self._settings.dirpath)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and results, and no part in a running call."""
        return {"_settings": self._settings, "_results": self._results}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` stores an idle Callback, so that a model saved with its callbacks loads without this package.

        It alone uses pickle's protocol 2. `copy`, `pickle` and spawned processes use later ones, and get a guard.
        """
        return (DeviceGuard.__bases__[-1], ()) if protocol <= 2 else super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _serve_both_namespaces()
        vars(self).update(state)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from lightning_devguard.session import open_session  # only now, so that importing the guard stays cheap

        if sum(isinstance(callback, DeviceGuard) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("This Trainer has more than one DeviceGuard among its callbacks; keep only one.")
        self._close()
        self._session = open_session(trainer, self._settings, self._results, stage)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._session:
            self._session.on_load_checkpoint(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.on_fit_start()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.on_train_start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._session:
            self._session.on_train_batch_start(batch)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.placement.check_batch(batch, "val", dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.on_evaluation_epoch_end()

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.placement.check_batch(batch, "test", dataloader_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.on_evaluation_epoch_end()

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.placement.check_batch(batch, "predict", dataloader_idx)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.on_fit_end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._session:
                self._session.on_exception(exception)
        finally:
            self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._results.return_to_main_process(trainer)

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Fabric calls this hook, and none of the others."""
        message = "DeviceGuard needs a Lightning Trainer, and does nothing in Fabric."
        finding = Finding("warning", "no-trainer", "callbacks", message, _WITHOUT_TRAINER)
        FindingLog(self.findings).add(finding, quiet=finding in self.findings)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer of the transformers library calls this hook first."""
        message = "DeviceGuard needs a Lightning Trainer, and does not work in that of the transformers library."
        raise TypeError(f"{message}\n  Fix: {_WITHOUT_TRAINER}")

    def _close(self) -> None:
        session = self._session
        self._session = None
        if session is not None:
            session.close()


def _serve_both_namespaces() -> None:
    """`pytorch_lightning` has a Callback class of its own. Derive from it too, but only if the user has imported it."""
    other = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
    if other is not None and not issubclass(DeviceGuard, other):
        DeviceGuard.__bases__ += (other,)


_serve_both_namespaces()

"""Placement over one call of a Trainer: the audit, the batch check, repairs and the explanation of an error."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import is_sharded, step_that_fetches, users_transfer_hooks
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.placement.batch import BatchRules
from lightning_devguard.placement.cast_loss import cast_loss_warning
from lightning_devguard.placement.explain.explain import explain_error, name_dataloader
from lightning_devguard.placement.explain.fixes import Run
from lightning_devguard.placement.model import (
    ModelPlacement,
    audit_split,
    audit_unregistered,
    placement_of,
    unregistered_values,
)
from lightning_devguard.placement.repair import cast_floats, frozen_parts, frozen_warning, repair_batch, repair_model
from lightning_devguard.state.tree import is_ignored, tensors

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
# Reading values costs more than reading metadata, so only a dataloader's first batches are checked for cast loss.
_BATCHES_READ = 3


class PlacementChecker:
    """Built in `Callback.setup`. `batches_checked` counts the batches of each dataloader, by its name."""

    def __init__(
        self, trainer: "Trainer", events: Events, log: FindingLog, on_mismatch: str, ignore: Iterable[str]
    ) -> None:
        self.batches_checked: dict[str, int] = {}
        self._trainer, self._model, self._log = trainer, trainer.lightning_module, log
        self._mode, self._ignore = on_mismatch, tuple(ignore)
        self._true_dtype = _TRUE_DTYPES.get(str(trainer.precision))
        self._rules: BatchRules | None = None
        self._dataloader: tuple[str, int] | None = None
        self._dataloader_name = ""  # empty if the step fetches its own batches, which no hook sees
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._already_reported: set[tuple[Any, ...]] = set()  # `fast_check` results that need no full check
        self._audited = False
        self._at_start: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # unregistered, by id
        self._buffer_warnings: list[Finding | None] = []
        self._last_cast: tuple[Any, Any] | None = None
        self._undo = contextlib.ExitStack()
        if self._true_dtype is not None:
            events.through(Event.MODULE_CAST, self._convert_module, "checking the cast of the model")
            events.through(Event.BATCH_CAST, self._convert_input, "checking the cast of a batch")
        if on_mismatch == "repair":
            events.through(Event.BATCH_TRANSFER, self._batch_to_device, "repairing a batch")

    def check_batch(self, batch: Any, stage: str, dataloader_idx: int) -> None:
        """Check a batch as its step is about to get it."""
        try:  # not `with warn_on_error`, which would double the cost of a check
            rules, name = self._rules_for(stage, dataloader_idx), self._dataloader_name
            if name and rules is not None:
                count = self.batches_checked[name] = self.batches_checked.get(name, 0) + 1
                if self._last_cast is not None:
                    self._check_cast(*self._last_cast, count)
                if (unexpected_dtypes := rules.fast_check(batch)) not in self._already_reported:
                    self._report(rules.full_check(batch, name), name)
                    if unexpected_dtypes is not None:
                        self._already_reported.add(unexpected_dtypes)
        except Exception:
            with self._log.warn_on_error("checking a batch"):
                raise

    def on_exception(self, exception: BaseException) -> None:
        """Explain `exception` if it is about placement."""
        run = Run(
            self._stage(),
            self._trainer.strategy.root_device,
            self._true_dtype,
            tuple(self._hooks),
            may_repair=lambda path: self._mode != "repair" and not is_ignored(path, self._ignore),
            was_there_at_start=lambda value: id(value) in self._at_start if self._audited else None,
        )
        explain_error(exception, self._model, self._log, run)

    def close(self) -> None:
        """Undo every patch and repair. Safe to call again."""
        self._last_cast = None
        with self._log.warn_on_error("moving repaired state back"):
            self._undo.close()

    def _stage(self) -> str:
        stage = self._trainer.state.stage
        return (stage.dataloader_prefix if stage else None) or "train"

    def _report(self, findings: Iterable[Finding | None], dataloader_name: str | None = None) -> None:
        wanted = [finding for finding in findings if finding and not is_ignored(finding.path, self._ignore)]
        fatal = [finding for finding in wanted if self._mode == "raise" and finding.severity != "note"]
        for finding in wanted:
            self._log.add(finding, key=dataloader_name, quiet=bool(fatal))
        if fatal:
            raise FindingError("\n".join(["DeviceGuard stopped the run (on_mismatch='raise'):", *map(str, fatal[:10])]))

    def _rules_for(self, stage: str, index: int) -> BatchRules | None:
        """Read the model's placement again for each new dataloader, since hooks may have moved or cast the model."""
        if (stage, index) == self._dataloader:
            return self._rules
        self._dataloader, self._dataloader_name = (stage, index), name_dataloader(stage, index)
        self._already_reported = {()}
        if step := step_that_fetches(self._model, stage):
            message = f"{step} fetches its own batches from dataloader_iter, so they are not checked."
            self._report([Finding("note", "batch-skipped", "dataloader_iter", message)], stage)
            self._dataloader_name = ""
        root_device = self._trainer.strategy.root_device
        placement = placement_of(self._model, root_device)
        if is_sharded(self._trainer):  # it may offload parameters to the CPU, yet it computes on the root device
            placement = replace(placement, device=root_device, devices=frozenset([root_device]))
        self._hooks = users_transfer_hooks(self._trainer)
        self._rules = BatchRules(placement, bool(self._hooks), self._ignore)
        if not self._audited:
            self._audited = True
            if self._mode == "repair":  # only once: a tensor that a step later keeps on the CPU is meant to stay
                self._report(repair_model(self._model, placement.device, self._ignore, self._undo))
            with self._log.warn_on_error("auditing the model"):
                self._report([*self._buffer_warnings, *self._audit(placement)])
        return self._rules

    def _audit(self, placement: ModelPlacement) -> Iterator[Finding]:
        values = unregistered_values(self._model)
        self._at_start.update((id(item.value), item.value) for item in values)
        values = [item for item in values if not is_ignored(item.path, self._ignore)]
        if sharded := is_sharded(self._trainer):  # sharding leaves plain views and offloaded parameters in the model
            values = [item for item in values if isinstance(item.value, nn.Module)]
        yield from audit_unregistered(self._model, values, placement.device)
        if not sharded:
            groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
            optimized = {id(parameter) for group in groups for parameter in group["params"]} or None
            yield from audit_split(self._model, placement, optimized)

    def _check_cast(self, before: Any, after: Any, count: int) -> None:
        self._last_cast, name = None, self._dataloader_name
        if count <= _BATCHES_READ:
            dtypes = {path: tensor.dtype for path, tensor in tensors(after, "batch")}
            findings = [
                cast_loss_warning(path, f"{path} from {name}", tensor, dtypes[path], by_column=True)
                for path, tensor in tensors(before, "batch")
                if tensor.is_cpu and dtypes.get(path, tensor.dtype) != tensor.dtype
            ]
            self._report(findings, name)

    def _convert_module(self, convert: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        if self._true_dtype is not None and self._true_dtype != torch.float64:
            with self._log.warn_on_error("checking the cast of the model"):
                self._buffer_warnings = [
                    cast_loss_warning(path, f"The buffer {path}", buffer, self._true_dtype, by_column=False)
                    for path, buffer in self._model.named_buffers()
                    # BatchNorm statistics always lie close together, and training estimates them again.
                    if not path.endswith(("running_mean", "running_var"))
                ]
        return convert(module)

    def _convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        assert self._true_dtype is not None
        by_guard = self._mode == "repair" and frozen_parts(batch, moving=False)
        converted = cast_floats(batch, self._true_dtype) if by_guard else convert(batch)
        if self._true_dtype != torch.float64:
            self._last_cast = batch, converted
        return converted

    def _batch_to_device(
        self, transfer: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0
    ) -> Any:
        stage, frozen = self._stage(), []
        with self._log.warn_on_error("repairing a batch"):
            self._rules_for(stage, dataloader_idx)
            if "transfer_batch_to_device" not in self._hooks and (frozen := frozen_parts(batch, moving=True)):
                self._report([frozen_warning(frozen[0], self._dataloader_name)], self._dataloader_name)
        # Cast before the move, since MPS has no float64. Elsewhere a hook of the user's gets to see the digits first.
        if "transfer_batch_to_device" not in self._hooks or self._trainer.strategy.root_device.type == "mps":
            batch = self._repaired(batch, user_moves=True)
        after = self._hooks.get("on_after_batch_transfer")
        if "transfer_batch_to_device" in self._hooks or not (frozen or after):
            return self._repaired(transfer(batch, device, dataloader_idx), user_moves=bool(self._hooks))
        # Run the transfer and the user's hook separately, with the repair between: the hook expects a moved batch.
        if not frozen:
            device = device or self._trainer.strategy.root_device
            batch = self._model.transfer_batch_to_device(batch, device, dataloader_idx)
        batch = self._repaired(batch, user_moves=False)
        return self._repaired(after(batch, dataloader_idx), user_moves=True) if after else batch

    def _repaired(self, batch: Any, *, user_moves: bool) -> Any:
        with self._log.warn_on_error("repairing a batch"):
            assert self._rules is not None
            rules, name = BatchRules(self._rules.placement, user_moves, self._ignore), self._dataloader_name
            if rules.fast_check(batch) != ():
                batch, findings = repair_batch(batch, rules, name, cast_all=self._true_dtype is not None)
                self._report(findings, name)
        return batch

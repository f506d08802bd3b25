"""Placement over one call of a Trainer: the audit, the batch check, repairs and the explanation of an error."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_devguard.compat.events import Event, Events
from lightning_devguard.compat.lightning import is_sharded, step_that_fetches, users_transfer_hooks
from lightning_devguard.findings import Finding, FindingError, FindingLog
from lightning_devguard.placement.audit import audit_devices, audit_dtypes, audit_unregistered
from lightning_devguard.placement.batch import BatchRules
from lightning_devguard.placement.cast_loss import ruined_buffers, ruined_fields
from lightning_devguard.placement.explain.explain import explain_error, name_dataloader
from lightning_devguard.placement.explain.fixes import Run
from lightning_devguard.placement.model import ModelPlacement, placement_of, unregistered_values
from lightning_devguard.placement.repair import BatchRepair, cast_floats, frozen_parts, repair_model
from lightning_devguard.state.tree import is_ignored

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
# Reading values costs more than reading metadata, so only a dataloader's first batches are checked for cast loss.
_BATCHES_READ = 3


@dataclass(frozen=True)
class _Dataloader:
    """The dataloader that is running.

    Attributes:
        hooks: The user's hooks that choose its batches' devices, by name.
        is_checked: False if the step fetches its own batches, which no hook sees.
        reported: The results of `fast_check` that need no full check.
    """

    stage: str
    index: int
    rules: BatchRules
    hooks: dict[str, Callable[..., Any]]
    is_checked: bool
    reported: set[tuple[Any, ...]] = field(default_factory=lambda: {()})


class PlacementChecker:
    """Built in `Callback.setup`. `batches_checked` counts the batches of each dataloader, by its name."""

    def __init__(
        self, trainer: "Trainer", events: Events, log: FindingLog, on_mismatch: str, ignore: Iterable[str]
    ) -> None:
        self.batches_checked: dict[str, int] = {}
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._log = log
        self._mode = on_mismatch
        self._ignore = tuple(ignore)
        self._true_dtype = _TRUE_DTYPES.get(str(trainer.precision))
        self._repair = BatchRepair(trainer, log, self._report, cast_all=self._true_dtype is not None)
        self._dataloader: _Dataloader | None = None  # None until the first batch, which starts the audit
        self._at_start: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # unregistered, by id
        self._ruined_buffers: list[Finding] = []
        self._last_cast: tuple[Any, Any] | None = None  # a batch before and after a cast to half precision
        self._undo = contextlib.ExitStack()
        if self._true_dtype is not None:
            events.through(Event.MODULE_CAST, self._convert_module, "checking the cast of the model")
            events.through(Event.BATCH_CAST, self._convert_input, "checking the cast of a batch")
        if on_mismatch == "repair":
            # The repair calls the user's hooks, whose errors must reach the user. It catches its own faults itself.
            events.through(Event.BATCH_TRANSFER, self._batch_to_device, "repairing a batch", may_raise=(Exception,))

    def check_batch(self, batch: Any, stage: str, dataloader_idx: int) -> None:
        """Check a batch as its step is about to get it."""
        try:  # not `with warn_on_error`, which would double the cost of a check
            dataloader = self._running(stage, dataloader_idx)
            if not dataloader.is_checked:
                return
            rules = dataloader.rules
            name = rules.dataloader_name
            self.batches_checked[name] = self.batches_checked.get(name, 0) + 1
            if self._last_cast is not None:
                self._check_cast(*self._last_cast, name)
            if rules.is_flat_and_right(batch):
                return
            if (unexpected_dtypes := rules.fast_check(batch)) not in dataloader.reported:
                self._report(rules.full_check(batch), name)
                if unexpected_dtypes is not None:
                    dataloader.reported.add(unexpected_dtypes)
        except Exception as error:
            self._log.add_fault("checking a batch", error)

    def on_exception(self, exception: BaseException) -> None:
        """Explain `exception` if it is about placement."""
        run = Run(
            self._stage(),
            self._trainer.strategy.root_device,
            self._true_dtype,
            tuple(self._dataloader.hooks if self._dataloader else ()),
            may_repair=lambda path: self._mode != "repair" and not is_ignored(path, self._ignore),
            was_there_at_start=lambda value: id(value) in self._at_start if self._dataloader else None,
        )
        explain_error(exception, self._model, self._log, run)

    def close(self) -> None:
        """Undo every repair of the model. Safe to call again."""
        self._last_cast = None
        with self._log.warn_on_error("moving repaired state back"):
            self._undo.close()

    def _stage(self) -> str:
        stage = self._trainer.state.stage
        return (stage.dataloader_prefix if stage else None) or "train"

    def _report(self, findings: Iterable[Finding], dataloader_name: str | None = None) -> None:
        wanted = [finding for finding in findings if not is_ignored(finding.path, self._ignore)]
        fatal = [finding for finding in wanted if self._mode == "raise" and finding.severity != "note"]
        for finding in wanted:
            self._log.add(finding, key=dataloader_name, quiet=bool(fatal))
        if fatal:
            raise FindingError("\n".join(["DeviceGuard stopped the run (on_mismatch='raise'):", *map(str, fatal[:10])]))

    def _running(self, stage: str, index: int) -> _Dataloader:
        previous = self._dataloader
        if previous is not None and previous.stage == stage and previous.index == index:
            return previous
        dataloader = self._dataloader = self._read_dataloader(stage, index)
        if previous is None:
            self._before_the_first_step(dataloader.rules.placement)
        return dataloader

    def _read_dataloader(self, stage: str, index: int) -> _Dataloader:
        """Read the model's placement again for each new dataloader, since hooks may have moved or cast the model."""
        if step := step_that_fetches(self._model, stage):
            message = f"{step} fetches its own batches from dataloader_iter, so they are not checked."
            self._report([Finding("note", "batch-skipped", "dataloader_iter", message)], stage)
        root_device = self._trainer.strategy.root_device
        placement = placement_of(self._model, root_device)
        if is_sharded(self._trainer):  # it may offload parameters to the CPU, yet it computes on the root device
            placement = replace(placement, device=root_device, devices=frozenset([root_device]))
        hooks = users_transfer_hooks(self._trainer)
        rules = BatchRules(name_dataloader(stage, index), placement, bool(hooks), self._ignore)
        return _Dataloader(stage, index, rules, hooks, is_checked=not step)

    def _before_the_first_step(self, placement: ModelPlacement) -> None:
        if self._mode == "repair":  # only now: a tensor that a step later keeps on the CPU is meant to stay
            self._report(repair_model(self._model, placement.device, self._ignore, self._undo))
        with self._log.warn_on_error("auditing the model"):
            self._report(
                [*self._ruined_buffers, *self._audit_unregistered(placement), *self._audit_parameters(placement)]
            )

    def _audit_unregistered(self, placement: ModelPlacement) -> Iterator[Finding]:
        values = unregistered_values(self._model)
        self._at_start.update((id(item.value), item.value) for item in values)
        values = [item for item in values if not is_ignored(item.path, self._ignore)]
        if is_sharded(self._trainer):  # sharding leaves plain views of its parameters in the model
            values = [item for item in values if isinstance(item.value, nn.Module)]
        return audit_unregistered(self._model, values, placement.device)

    def _audit_parameters(self, placement: ModelPlacement) -> Iterator[Finding]:
        if is_sharded(self._trainer):  # sharding may offload them
            return
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        yield from audit_devices(self._model, placement, optimized)
        yield from audit_dtypes(self._model, placement)

    def _check_cast(self, before: Any, after: Any, dataloader_name: str) -> None:
        self._last_cast = None
        if self.batches_checked[dataloader_name] <= _BATCHES_READ:
            self._report(ruined_fields(before, after, dataloader_name), dataloader_name)

    def _convert_module(self, convert: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
        if self._true_dtype is not None and self._true_dtype != torch.float64:
            self._ruined_buffers = list(ruined_buffers(self._model, self._true_dtype))
        return convert(*args, **kwargs)

    def _convert_input(self, convert: Callable[[Any], Any], data: Any) -> Any:
        assert self._true_dtype is not None
        by_guard = self._mode == "repair" and frozen_parts(data)
        converted = cast_floats(data, self._true_dtype) if by_guard else convert(data)
        if self._true_dtype != torch.float64:
            self._last_cast = (data, converted)
        return converted

    def _batch_to_device(
        self, transfer: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0
    ) -> Any:
        def by_lightning(batch: Any) -> Any:
            return transfer(batch, device, dataloader_idx)

        try:
            dataloader = self._running(self._stage(), dataloader_idx)
        except Exception as error:
            self._log.add_fault("repairing a batch", error)
            return by_lightning(batch)
        return self._repair.transfer(batch, dataloader.rules, dataloader.hooks, by_lightning, dataloader_idx)

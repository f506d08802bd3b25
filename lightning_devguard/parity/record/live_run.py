"""Describe the live run for a reference: its Trainer, its recorded steps, and what its layers return."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_devguard.compat import lightning as internals
from lightning_devguard.parity.record.eval_record import EvalRecord, StepRecord
from lightning_devguard.parity.record.layer_outputs import Call, LayerOutputs, record_layers
from lightning_devguard.parity.record.pickling import Pickled, code_references, dumps, script_definitions
from lightning_devguard.parity.record.precision import live_precision
from lightning_devguard.parity.record.recording import RecordedSteps
from lightning_devguard.parity.record.reference import LiveState, LiveWeights, Reference, RunInfo
from lightning_devguard.parity.record.repeats import repeated_samples
from lightning_devguard.parity.report import Skipped
from lightning_devguard.state import modules

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# What a check can replay: recorded steps, the arguments that `example_input_array` stands for, or nothing.
Inputs = RecordedSteps | Pickled | Skipped


@dataclass(frozen=True)
class LiveRun:
    """One call of a Trainer.

    Attributes:
        stage: Whose steps are recorded: "validation" or "test".
        definitions: The classes and functions that the worker is sent by value.
        by_time: Whether the worker may replay fewer batches than were recorded.
    """

    trainer: "Trainer"
    stage: str
    definitions: Sequence[Any]
    by_time: bool

    def inputs_without_evaluation(self) -> Pickled | Skipped:
        trainer = self.trainer
        if trainer.state.fn != "fit":
            return Skipped(f"the {self.stage} had no batch", expected=True)
        if (example := trainer.lightning_module.example_input_array) is not None:
            pickled = dumps(_as_arguments(example), code_references(self.definitions))
            return dataclasses.replace(pickled, on_accelerator=[True] * len(pickled.tensors))
        absent = "no validation has run yet" if trainer.enable_validation else "the fit has no validation loader"
        fix = "set self.example_input_array to an input of forward, or give fit a validation loader; one batch will do."
        return Skipped(absent, expected=True, fix=fix)

    def script_definitions(self, checkpoint: Mapping[str, Any]) -> Pickled:
        """The script's own classes that `checkpoint` pickles by name."""
        small = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        return dumps(script_definitions(small), code_references(self.definitions))

    def reference(self, inputs: Inputs, run_id: str, in_checkpoint: Pickled) -> Reference:
        """The reference without its weights, state and layers. `in_checkpoint` comes from `script_definitions`."""
        trainer = self.trainer
        device = trainer.strategy.root_device
        dtype = modules.float_dtype(trainer.lightning_module)
        dtypes = {dtype, *inputs.dtypes} if isinstance(inputs, RecordedSteps) else {dtype}
        return Reference(
            weights=LiveWeights({}),
            state=LiveState({}, {}),
            device=str(device),
            dtype=dtype,
            precision=live_precision(str(trainer.precision), dtypes, device),
            by_time=self.by_time,
            run=self._info(run_id, in_checkpoint),
            stage=self.stage,
            repeats=repeated_samples(trainer, inputs.lengths) if isinstance(inputs, RecordedSteps) else (),
            **_replay_fields(inputs),
        )

    def layers(self, inputs: Inputs, weights: Mapping[str, Tensor] | None = None) -> LayerOutputs | Skipped:
        """Run a clone of the model on the first recorded calls. Call it only once training is over."""
        model = self.trainer.lightning_module
        device = self.trainer.strategy.root_device
        if internals.is_sharded(self.trainer):
            return Skipped("the model is sharded over several processes", expected=True)
        if isinstance(inputs, Pickled):
            in_eval = dict.fromkeys(modules.layers(model), False)
            return record_layers(model, [Call("", inputs)], in_eval, device, self.definitions, weights)
        if isinstance(inputs, Skipped) or not (inputs.calls or inputs.calls_left_out):
            compiled = internals.has_compiled_steps(vars(model))
            return Skipped("its steps are compiled" if compiled else "the step calls no layer", expected=True)
        layers = record_layers(model, inputs.calls, inputs.record.modes, device, self.definitions, weights)
        if isinstance(layers, Skipped):
            return layers
        return dataclasses.replace(layers, left_out=[*layers.left_out, *inputs.calls_left_out])

    def _info(self, run_id: str, in_checkpoint: Pickled) -> RunInfo:
        trainer = self.trainer
        optimizers = trainer.optimizers
        scheduled = [getattr(config.scheduler, "optimizer", None) for config in trainer.lr_scheduler_configs]
        return RunInfo(
            id=run_id,
            epoch=trainer.current_epoch,
            step=trainer.global_step,
            max_epochs=trainer.max_epochs,
            max_steps=trainer.max_steps,
            world_size=trainer.world_size,
            sharded=internals.is_sharded(trainer),
            learning_rates=[[float(group.get("lr") or 0) for group in one.param_groups] for one in optimizers],
            scheduled=[optimizers.index(one) for one in scheduled if one in optimizers],
            default_dtype=torch.get_default_dtype(),
            definitions=in_checkpoint,
        )


def _as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Lightning's reading of `example_input_array`."""
    if isinstance(example, dict):
        return (), example
    return tuple(example) if isinstance(example, (list, tuple)) else (example,), {}


def _replay_fields(inputs: Inputs) -> dict[str, Any]:
    """The fields of a `Reference` that say what to replay."""
    if isinstance(inputs, Skipped):
        return {"record": inputs}
    if isinstance(inputs, Pickled):
        record = EvalRecord([[StepRecord({}, {}, [], None, None)]])
        return {"record": record, "batches": [[inputs]], "lengths": [1], "is_example": True}
    return {
        "record": inputs.record,
        "batches": inputs.store.batches,
        "lengths": inputs.lengths,
        "whole": inputs.whole,
        "batch_size": inputs.batch_size,
    }

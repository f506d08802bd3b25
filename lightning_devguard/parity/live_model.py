"""The live model at one moment, and which such moment a checkpoint has to reproduce."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import has_compiled_steps, is_sharded
from lightning_devguard.findings import format_error
from lightning_devguard.parity.eval_record import ValidationRecord
from lightning_devguard.parity.layer_outputs import LayerRecord, record_layers
from lightning_devguard.parity.state_copies import ModelState, record_state, resolver
from lightning_devguard.state import modules, tree
from lightning_devguard.state.checksums import TensorChecksum, changed_keys, digests

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Look:
    """`layers` is the strict replay of the recorded calls, or why there is none."""

    state: ModelState
    layers: LayerRecord | str


class LiveModel:
    """Reads the Trainer's model without calling it. `definitions` is the code that the worker has by value."""

    def __init__(self, trainer: "Trainer", definitions: Sequence[Any]) -> None:
        self.sharded = is_sharded(trainer)
        self._model, self._device = trainer.lightning_module, trainer.strategy.root_device
        self._definitions = definitions

    def digests(self) -> dict[str, TensorChecksum]:
        return {} if self.sharded else digests(modules.saved_tensors(self._model))

    def look(
        self,
        saved: dict[str, TensorChecksum],
        record: ValidationRecord | None,
        weights: Mapping[str, Tensor] | None = None,
    ) -> Look:
        """Record the model on the calls in `record`, with `weights` in place of its own if given."""
        model, device, modes = self._model, self._device, record.modes if record else {}
        state = record_state(model, saved, modes, device, self._definitions)
        if self.sharded:
            return Look(state, "the model is sharded over several processes")
        if record is None or not record.calls:
            compiled = has_compiled_steps(model)
            return Look(state, "its steps are compiled" if compiled else "validation_step calls no layer")

        def lend_weights(copy: nn.Module) -> None:
            for key, tensor in modules.saved_tensors(copy).items():
                if weights is not None and key in weights:
                    tensor.data = weights[key].to(tensor, copy=True)

        try:
            layers = record_layers(
                model, record.calls, lambda copy: resolver(copy, self._definitions), modes, device, lend_weights
            )
        except Exception as error:
            return Look(state, f"a float32 copy of the live model does not run ({format_error(error)})")
        return Look(state, layers)

    def as_saved(
        self, checkpoint: Mapping[str, Any], record: ValidationRecord | None, look: Look | None, swapped: Sequence[str]
    ) -> tuple[Look, bool, list[str]]:
        """The model that the file must reproduce, whether it is the validated one, and the tensors swapped for that.

        `look` is from this epoch's last validation, which ran with other values in the `swapped` tensors.
        """
        in_file = _file_tensors(checkpoint["state_dict"])
        if self.sharded:
            return self.look(digests(in_file), record), look is not None, []
        now = self.digests()
        swapped = [key for key in swapped if key in now and key in in_file]
        saves_others = any(not now[key].matches(in_file[key]) for key in swapped)
        if look is not None:
            validated = look.state.digests
            changed = changed_keys(validated, now)
            if all(key in validated and key in in_file and validated[key].matches(in_file[key]) for key in changed):
                return look, True, []
            if swapped and not saves_others:
                return look, True, swapped
        if saves_others or _live_weights_are_set_aside(checkpoint, self._model):
            saved = now | digests({key: tensor for key, tensor in in_file.items() if key in now})
            return self.look(saved, record, in_file), False, []
        return self.look(now, record), False, swapped


def _file_tensors(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    return {modules.plain_name(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}


def _live_weights_are_set_aside(checkpoint: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether `state_dict` holds other weights on purpose, such as an average, and the live ones lie elsewhere."""

    def addresses(value: Any) -> set[int]:
        return {t.data_ptr() for _, t in tree.tensors(value, "") if t.layout == torch.strided}

    live = addresses(list(model.parameters()))
    if live <= addresses(checkpoint["state_dict"]):
        return False
    return any(live <= addresses(value) for key, value in checkpoint.items() if key != "state_dict")

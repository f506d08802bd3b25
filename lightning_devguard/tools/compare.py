"""The reload check for a plain `nn.Module`, in this process."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_error, format_names
from lightning_devguard.parity.record.clone import temporary_clone
from lightning_devguard.parity.record.constructor import Constructor, read_constructor, takes_no_arguments
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector, StepRecord
from lightning_devguard.parity.record.intercept import CallWatcher, OutputHook, every_output
from lightning_devguard.parity.record.layer_outputs import Call, cpu_copy, no_side_effects, record_layers
from lightning_devguard.parity.record.memory import is_out_of_memory, missing_room
from lightning_devguard.parity.record.pickling import ModelReferences, Pickled, dumps, resolver
from lightning_devguard.parity.record.precision import live_precision
from lightning_devguard.parity.record.reference import LiveState, LiveWeights, Reference
from lightning_devguard.parity.record.state_copies import StateCopier
from lightning_devguard.parity.replay.causes import stray_layers, unregistered_layer
from lightning_devguard.parity.replay.experiments import check
from lightning_devguard.parity.replay.inherited import inherited_unsaved_tensors
from lightning_devguard.parity.replay.target import Override, Replay, overridden
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.rng import seed_host, set_rng_state
from lightning_devguard.state.unsaved import unsaved_state

_CPU = torch.device("cpu")


def compare(model: nn.Module, *inputs: Any) -> ParityReport:
    """Check `model(*inputs)` on the model's device against the CPU, before against after a save and load.

    The model, the inputs and the RNG state are left as they were. A model in train mode is compared in eval mode.
    A part whose constructor takes no arguments is built anew; the rest is copied with its saved tensors scrambled,
    and if the output depends on a tensor that such a copy merely inherited, the verdict is "unverified".

    Raises:
        TypeError: `model` is no `nn.Module`, or there are no inputs. What the model raises on `inputs` passes through.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare expected an nn.Module as `model`, but got {type(model).__name__}.")
    if not inputs:
        raise TypeError("compare expected the model's inputs after the model, as in compare(model, batch).")
    try:
        return _compare(model, inputs)
    except _ModelRaised as raised:
        raise raised.error from None
    except Exception as error:
        if is_out_of_memory(error):
            return _short_of_room(f"the copies of the model ran out of memory ({format_error(error)})")
        reason = f"{type(model).__name__} cannot be copied and reloaded ({format_error(error)})"
        return ParityReport.of([unverified("model", reason, "compare the module that it was made from.")])


def _short_of_room(reason: str) -> ParityReport:
    fix = "use a smaller batch or a device with more room, or compare the model's parts one at a time."
    return ParityReport.of([unverified("model", reason, fix)])


class _ModelRaised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def _compare(model: nn.Module, inputs: tuple[Any, ...]) -> ParityReport:
    device = next((t.device for t in itertools.chain(model.parameters(), model.buffers())), _CPU)
    # One copy stands for the live model throughout, and each run is made on a copy of that.
    if reason := missing_room(model, modules.float_dtype(model), copies=2):
        return _short_of_room(reason)
    pickled = dumps((inputs, {}), ModelReferences(model))
    modes = {path: on and not model.training for path, on in modules.modes(model).items()}
    # The clone has none of the user's forward hooks, which must not run again.
    with (
        no_side_effects(device),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        temporary_clone(model) as live,
    ):
        reference = _reference(live, pickled, modes, device)
        target = _ModuleTarget(live, pickled, reference)
        result = check(reference, target, inherited=target.inherited)
    if model.training:
        message = "The model is in train mode; it was compared in eval mode."
        result.findings.append(
            Finding("note", "mode-differs", "training", message, "call .eval() before you serve it.")
        )
    return ParityReport.of(result.findings, result.scalars)


def _call(model: nn.Module, args: Sequence[Any], watcher: CallWatcher) -> StepRecord:
    collector = StepCollector()
    with watcher.watching(collector.add_call):
        model(*args)
    return collector.finish(None)


def _reference(model: nn.Module, inputs: Pickled, modes: dict[str, bool], device: torch.device) -> Reference:
    checksums = WeightSnapshot(modules.saved_tensors(model), exact=True).checksums()
    state = StateCopier(model).copy(math.inf)
    with temporary_clone(model) as clone:
        modules.set_modes(clone, modes)
        args, watcher = inputs.load(resolver(clone), device=device)[0], CallWatcher(clone, device)
        try:
            step = _call(clone, args, watcher)
        except Exception as error:
            if is_out_of_memory(error):  # the copies took the room, so the model is not to blame
                raise
            raise _ModelRaised(error) from None
    return Reference(
        weights=LiveWeights(saved=checksums, validated=checksums),
        state=LiveState(at_start=state, at_save=state),
        device=str(device),
        dtype=modules.float_dtype(model),
        precision=live_precision("32-true", {modules.float_dtype(model), *watcher.dtypes}, device),
        record=EvalRecord([[step]], modes),
        layers=record_layers(model, [Call("", inputs)], modes, device),
    )


class _ModuleTarget:
    """A model whose `state_dict` has been saved, and loaded into a CPU model that knew none of its values."""

    def __init__(self, live: nn.Module, inputs: Pickled, reference: Reference) -> None:
        assert isinstance(reference.record, EvalRecord)
        self._live, self._inputs, self._rng = live, inputs, reference.record.steps[0][0].rng
        self._draws = self._rng is not None
        torch.save(live.state_dict(), file := io.BytesIO())
        self._file = file.getvalue()
        self.module, self._rebuilt = self._load()
        self.saved = modules.state_dict_tensors(self._state_dict())
        self.scrambled: list[torch.Tensor] = []
        self.definitions: Sequence[Any] = ()
        self.constructor = Constructor(from_sets=read_constructor(type(live), ()).from_sets)
        self.reloaded_again = functools.cache(lambda: self._load()[0])

    def _state_dict(self) -> dict[str, Any]:
        return torch.load(io.BytesIO(self._file), map_location="cpu", weights_only=False)  # this process wrote it

    def _load(self) -> tuple[nn.Module, list[str]]:
        model, rebuilt = _untrained_copy(self._live)
        model.load_state_dict(self._state_dict(), strict=False)
        return model.eval(), rebuilt

    def untrained(self) -> None:
        return None

    def batch(self, dataloader_idx: int, index: int) -> tuple[()]:
        return ()  # the inputs hold no labels

    def run(
        self,
        overrides: Sequence[Override] = (),
        batches: int = 1,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
    ) -> Replay:
        model, replay = self.module, Replay()
        args, _ = self._inputs.load(resolver(model), modules.upcast)
        with (
            overridden(model, overrides, seed) as after_hooks,
            every_output(hook) if hook else contextlib.nullcontext(),
        ):
            after_hooks()
            if self._rng is not None and not resample:
                set_rng_state(self._rng[0])
            elif self._draws:  # the generators of the user's process are touched only for a model that samples
                seed_host(seed)
            try:
                replay.record = EvalRecord([[_call(model, args, CallWatcher(model, _CPU))]], modules.modes(model))
            except Exception as error:
                replay.error, replay.error_in_layer = error, True
            replay.state = unsaved_state(model)
        if not self._draws and replay.record.steps and replay.record.steps[0][0].rng is not None:
            self._draws = True  # the live model drew on its device
            return self.run(overrides, batches, seed=seed, resample=resample, hook=hook)
        return replay

    def inherited(self, as_loaded: Replay) -> list[Finding]:
        model, values = self.module, unsaved_state(self.module)
        keys = inherited_unsaved_tensors(
            self, as_loaded, lambda key: any(modules.is_under(key.owner, p) for p in self._rebuilt)
        )
        if stray := [key for key in keys if stray_layers(values[key], model)]:
            return [unregistered_layer(key, values[key], "The output depends on them.") for key in stray]
        reason = f"the output depends on {format_names(key.path for key in keys)}, which is not in the state_dict"
        fix = "unless __init__ always gives it the same values, use register_buffer."
        return [unverified(keys[0].path, reason, fix)] if keys else []


def _untrained_copy(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """A CPU model that knows none of the saved values, and the paths of its parts that were built anew."""
    copy, generator = cpu_copy(model), torch.Generator().manual_seed(0)
    for tensor in modules.stored_tensors(copy).values():
        if tensor.layout == torch.strided and not tensor.is_quantized:
            tensor.copy_(torch.rand(tensor.shape, generator=generator) * 0.1)
    rebuilt: list[str] = []
    for path, original in modules.layers(model).items():
        cls = type(original)
        if modules.is_torch_code(cls) or not takes_no_arguments(cls) or any(modules.is_under(path, p) for p in rebuilt):
            continue
        with contextlib.suppress(Exception):  # the copy stays, and `inherited` says what that leaves open
            new = cls().to("cpu", modules.strict_dtype(modules.float_dtype(model)))
            if _shapes(new) == _shapes(original):
                new = cpu_copy(new)  # which drops the constructor's forward hooks, as the live side has
                copy.set_submodule(path, new) if path else (copy := new)
                rebuilt.append(path)
    return copy, rebuilt


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in modules.stored_tensors(module).items()}

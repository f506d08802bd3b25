"""A plain module whose `state_dict` has been saved, and loaded into a CPU model that knew none of its values."""

import contextlib
import functools
import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.record.constructor import Constructor, read_constructor, takes_no_arguments
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector, StepRecord
from lightning_devguard.parity.record.intercept import Arguments, CallWatcher, OutputHook, every_output
from lightning_devguard.parity.record.layer_outputs import cpu_copy
from lightning_devguard.parity.record.pickling import Pickled, resolver
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.replay.causes import show, stray_layers, unregistered_layer
from lightning_devguard.parity.replay.inherited import inherited_unsaved_tensors
from lightning_devguard.parity.replay.state_fixes import how_to_save
from lightning_devguard.parity.replay.target import FIRST_BATCH, Override, ReadBatch, Replay, Scope, Target, overridden
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules
from lightning_devguard.state.attribute_usage import assignments, attribute_uses
from lightning_devguard.state.ownership import is_users
from lightning_devguard.state.rng import seed_host, set_rng_state
from lightning_devguard.state.scramble import made_up
from lightning_devguard.state.unsaved import MISSING, StateKey, unsaved_state


def record_call(model: nn.Module, arguments: Arguments, watcher: CallWatcher) -> StepRecord:
    """Record one call of the model as if it were a step."""
    collector = StepCollector()
    with collector.watching(watcher):
        model(*arguments[0], **arguments[1])
    return collector.finish(None)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in modules.stored_tensors(module).items()}


def _built_anew(layer: nn.Module, dtype: torch.dtype) -> nn.Module | None:
    """Another instance of the layer's class, if its constructor needs nothing and gives the same shapes."""
    if not is_users(type(layer)) or not takes_no_arguments(type(layer)):
        return None
    with contextlib.suppress(Exception):  # the copy stays, and `inherited` says what that leaves open
        new = type(layer)().to("cpu", dtype)
        if _shapes(new) == _shapes(layer):
            return cpu_copy(new)  # which drops the constructor's forward hooks, as the live side has
    return None


def _untrained_copy(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """A CPU model that knows none of the saved values, and the paths of its parts that were built anew."""
    dtype = modules.strict_dtype(modules.float_dtype(model))
    if (new := _built_anew(model, dtype)) is not None:
        return new, [""]
    copy = cpu_copy(model)
    for tensor in modules.stored_tensors(copy).values():
        if tensor.layout == torch.strided and not tensor.is_quantized:
            tensor.copy_(made_up(tensor.shape, tensor.dtype))
    rebuilt: list[str] = []
    for path, layer in list(modules.layers(model).items())[1:]:
        if not _is_under_any(path, rebuilt) and (new := _built_anew(layer, dtype)) is not None:
            copy.set_submodule(path, new)
            rebuilt.append(path)
    return copy, rebuilt


def _is_under_any(path: str, parents: Sequence[str]) -> bool:
    return any(modules.is_under(path, parent) for parent in parents)


def _first_value(cls: type, name: str) -> Any:
    """The number that the class or its constructor writes out for an attribute. MISSING if it is computed."""
    made_by = assignments(cls, name)
    if not made_by:
        return getattr(cls, name, MISSING)
    return made_by[0].constants[0] if len(made_by) == 1 and made_by[0].constants else MISSING


class ModuleTarget(Target):
    """The recorded call of `live` on `inputs` stands for its one step."""

    def __init__(self, live: nn.Module, inputs: Pickled, reference: Reference) -> None:
        super().__init__()
        assert isinstance(reference.record, EvalRecord)
        self._live = live
        self._inputs = inputs
        self._rng = reference.record.steps[0][0].rng
        self._draws = self._rng is not None
        torch.save(live.state_dict(), file := io.BytesIO())
        self._file = file.getvalue()
        self.module, self._rebuilt = self._load()
        self.saved = modules.state_dict_tensors(self._state_dict())
        self.scrambled = []
        self.definitions = ()
        self.constructor = Constructor(from_sets=read_constructor(type(live), ()).from_sets)
        self.reloaded_again = functools.cache(lambda: self._load()[0])
        self.untrained = lambda: None

    def _state_dict(self) -> dict[str, Any]:
        return torch.load(io.BytesIO(self._file), map_location="cpu", weights_only=False)  # this process wrote it

    def _load(self) -> tuple[nn.Module, list[str]]:
        model, rebuilt = _untrained_copy(self._live)
        model.load_state_dict(self._state_dict(), strict=False)
        return model.eval(), rebuilt

    def batch(self, dataloader_idx: int, index: int, rows: int | None = None) -> tuple[()]:
        return ()  # the inputs hold no labels

    def _call(self) -> Replay:
        model = self.module
        arguments = self._inputs.load(resolver(model), modules.upcast)
        try:
            step = record_call(model, arguments, CallWatcher(model, torch.device("cpu")))
        except Exception as error:
            return Replay(state=unsaved_state(model), error=error, error_in_layer=True)
        return Replay(EvalRecord([[step]], modules.modes(model)), unsaved_state(model))

    def run(
        self,
        overrides: Sequence[Override] = (),
        scope: Scope = FIRST_BATCH,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
        read: ReadBatch | None = None,
    ) -> Replay:
        """As `Target.run`. There is only the one call, so `scope` and `read` change nothing."""
        with (
            overridden(self.module, overrides, seed) as after_hooks,
            every_output(hook) if hook else contextlib.nullcontext(),
        ):
            after_hooks()
            if self._rng is not None and not resample:
                set_rng_state(self._rng[0])
            elif self._draws:  # the generators of the user's process are touched only for a model that samples
                seed_host(seed)
            replay = self._call()
        if not self._draws and replay.record.batches and replay.record.last_step.rng is not None:
            self._draws = True  # the live model drew on its device
            return self.run(overrides, scope, seed=seed, resample=resample, hook=hook)
        return replay

    def _was_rebuilt(self, key: StateKey) -> bool:
        return _is_under_any(key.owner, self._rebuilt)

    def _inherited_tensors(self) -> list[Finding]:
        values = unsaved_state(self.module)
        keys = inherited_unsaved_tensors(self, FIRST_BATCH, self._was_rebuilt)
        if stray := [key for key in keys if stray_layers(values[key], self.module)]:
            return [unregistered_layer(key, values[key], "The output depends on them.") for key in stray]
        reason = f"the output depends on {format_names(key.path for key in keys)}, which is not in the state_dict"
        fix = "unless __init__ always gives it the same values, use register_buffer."
        return [unverified(keys[0].path, reason, fix)] if keys else []

    def _numbers_read(self) -> dict[StateKey, Any]:
        """The plain numbers that `forward` reads from the user's layers that were copied."""
        layers = modules.layers(self.module)
        uses = attribute_uses(self.module, ["forward"])
        return {
            key: value
            for key, value in unsaved_state(self.module).items()
            if key.place == "attribute" and isinstance(value, (int, float)) and not self._was_rebuilt(key)
            if (key.owner, key.name) in uses.reads - uses.writes and is_users(type(layers[key.owner]))
        }

    def _inherited_numbers(self) -> list[Finding]:
        layers = modules.layers(self.module)
        findings = []
        computed = []
        for key, value in self._numbers_read().items():
            cls = type(layers[key.owner])
            first = _first_value(cls, key.name)
            if first is MISSING:
                computed.append(key.path)
            elif first != value:
                reason = (
                    f"forward reads {key.path}, which is not in the state_dict. It is {show(value)} now, but the "
                    f"constructor of {cls.__name__} sets it to {show(first)}. The check could not build a new "
                    f"{cls.__name__}, because that needs arguments"
                )
                findings.append(unverified(key.path, reason, how_to_save(key, value, first, self.module)))
        if computed:
            message = (
                f"{format_names(computed)} was not checked: forward reads it, and it is not in the state_dict. "
                "A model that you build with the same arguments has it right, unless training has changed it."
            )
            findings.append(Finding("note", "not-checked", computed[0], message))
        return findings

    def inherited(self) -> list[Finding]:
        """What the output depends on, and the parts that were copied have only because they are copies."""
        return self._inherited_tensors() + self._inherited_numbers()

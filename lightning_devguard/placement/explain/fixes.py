"""The fix for a placement error, in code that works at the place where the user is to type it."""

import ast
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_devguard.placement.advice import OR_REPAIR, as_code, keep_tensor_advice, library_of, move_batch_advice
from lightning_devguard.placement.explain.causes import Cause, Failure, Problem
from lightning_devguard.placement.explain.cuda_questions import rehearsal_fix
from lightning_devguard.placement.explain.frames import Frame, user_frame
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.source import operands, text
from lightning_devguard.placement.explain.torch_ops import CASTS, name_of, takes_device

_REGISTER_LAYER = (
    "assign it to the model in __init__, alone or in an nn.ModuleList or nn.ModuleDict, so that it is moved and trained"
)
_UNNAMED_DEVICE = "<the model's device>"


@dataclass(frozen=True)
class Run:
    """What a fix needs to know of the Trainer's call that failed.

    Attributes:
        stage: "train", "val", "test" or "predict".
        root_device: The Trainer's device.
        chosen_dtype: The dtype of a "-true" precision. It is the expected dtype even if most layers have another.
        transfer_hooks: The names of the user's hooks that choose a batch's devices.
        may_repair: Whether `on_mismatch="repair"` is off, and would not be told to ignore this path.
        was_there_at_start: Whether the model had this plain tensor before its first step, when repair moves it.
            None until then.
    """

    stage: str
    root_device: torch.device
    chosen_dtype: torch.dtype | None
    transfer_hooks: tuple[str, ...]
    may_repair: Callable[[str], bool]
    was_there_at_start: Callable[[object], bool | None]


def fix_for(cause: Cause, failure: Failure, run: Run | None) -> str:
    """`run` is None outside a Trainer."""
    fixer = _Fixer(cause, failure, run)
    return {
        Problem.WRONG_DEVICE: fixer.wrong_device,
        Problem.NEEDS_CPU: fixer.needs_cpu,
        Problem.WRONG_DTYPE: fixer.wrong_dtype,
        Problem.NO_FLOAT64: fixer.no_float64,
        Problem.HALF_WEIGHTS: fixer.half_weights,
        Problem.OVERFLOW: fixer.overflow,
        Problem.NOT_A_TENSOR: fixer.not_a_tensor,
        Problem.FROZEN_BATCH: fixer.frozen_batch,
    }[cause.problem]()


def _cast(dtype: torch.dtype) -> str:
    return next((f".{name}()" for name, result in CASTS.items() if result == dtype), f".to({dtype})")


class _Fixer:
    def __init__(self, cause: Cause, failure: Failure, run: Run | None) -> None:
        self._cause = cause
        self._culprit = cause.culprit
        self._failure = failure
        self._run = run
        self._frame = user_frame(failure.frames)
        self._named = failure.object_at(cause.culprit.path)
        # The last place where the user's own code has the tensor in hand.
        self._use = next((site for site in reversed(cause.culprit.uses) if self._is_editable(site.frame)), None)

    def _is_editable(self, frame: Frame) -> bool:
        """Where all the code is installed, the package nearest to the error is taken for the user's own."""
        if not frame.is_installed or self._frame is None:
            return not frame.is_installed
        return self._frame.is_installed and frame.package == self._frame.package

    def _library(self) -> str | None:
        """The package that made the culprit, if the user cannot edit it."""
        site = self._culprit.site
        return site.frame.package if site and not self._is_editable(site.frame) else None

    def _is_made_by_a_factory(self) -> bool:
        site = self._culprit.site
        return self._culprit.source == "made" and site is not None and takes_device(site.node)

    def _or_repair(self) -> str:
        return f", {OR_REPAIR}" if self._run and self._run.may_repair(self._culprit.path) else ""

    def _device_at(self, site: Site | None) -> str:
        """The code for the right device at `site`, by default the line that failed."""
        if site is None and self._frame is not None:
            site = Site(self._frame, self._frame.operation or ast.Constant(None))
        device = self._cause.expected or self._failure.placement.device
        return (site and site.device_code(device)) or _UNNAMED_DEVICE

    def _at_use(self, verb: str, call: str) -> str:
        """Convert the tensor where it is used, which works whoever made it and whatever holds it."""
        use = self._use
        if use is None:
            return f"add {call} to it where it is used."
        if statement := use.converting_its_holder(call):
            return f"{verb} it where it is kept, before it is read: {statement}."
        place = None if use.frame is self._frame else use.frame.place(use.line)
        if use.can_be_assigned:
            return f"{verb} it {f'before {place}' if place else 'first'}: {use.code} = {use.code}{call}."
        return f"use {use.code}{call} {f'at {place}' if place else 'here'}."

    def _move_at_use(self) -> str:
        return self._at_use("move", f".to({self._device_at(self._use)})")

    def _assign_the_result(self, discarded: Site, call: str) -> str:
        name = text(operands(discarded.node)[0])
        return f"a tensor is not converted in place, so assign the result: {name} = {name}{call}."

    # Batches and arrays

    def frozen_batch(self) -> str:
        return f"remove frozen=True, or use a NamedTuple{self._or_repair()}."

    def not_a_tensor(self) -> str:
        if self._culprit.source == "batch":
            return (
                "return torch.as_tensor(...) of it from the dataset or collate_fn, so that it is moved with the rest."
            )
        name = self._use.code if self._use else self._culprit.path
        value = self._use and self._use.value
        is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
        dtype = f"dtype={self._failure.placement.dtype}, " if is_double else ""
        return f"use torch.as_tensor({name}, {dtype}device={self._device_at(self._use)}) here."

    def needs_cpu(self) -> str:
        if fix := rehearsal_fix(self._cause, self._failure):
            return fix
        if self._cause.argument is not None:
            return _for_numpy(self._cause.argument)
        name = self._use.code if self._use else self._culprit.alias or self._culprit.path
        is_users_call = self._frame is not None and self._cause.role in name_of(self._frame.operation)
        return f"pass {name}.cpu() {f'to {self._cause.role}' if is_users_call else 'here'}."

    # Devices

    def wrong_device(self) -> str:
        if fix := rehearsal_fix(self._cause, self._failure):
            return fix
        if self._culprit.discarded:
            return self._assign_the_result(self._culprit.discarded, f".to({self._device_at(self._use)})")
        by_source = {
            "batch": self._move_batch,
            "attribute": self._move_attribute,
            "layer": self._move_module,
            "metric": self._move_module,
            "optimizer": self._move_optimizer,
            "parameter": self._move_with_the_model,
            "buffer": self._move_buffer,
        }
        return by_source.get(self._culprit.source, self._move_local_tensor)()

    def _move_batch(self) -> str:
        if self._run and self._run.transfer_hooks:
            return f"move it in your {self._run.transfer_hooks[-1]}."
        containers = [(one.path, one.value) for one in self._failure.objects.values() if one.source == "batch"]
        advice = move_batch_advice(self._culprit.path, containers)
        return f"{advice}{self._or_repair()}." if advice else self._move_at_use()

    def _move_attribute(self) -> str:
        """Only a module in the model can register a buffer, and that does not help a tensor that a step assigns."""
        if self._named is None or (held := self._named.held) is None:
            return self._move_at_use()
        at_start = self._run and self._run.was_there_at_start(held.value)
        if at_start is False and self._use:
            return self._move_at_use()
        advice = keep_tensor_advice(held.path, held.owner, held.name, in_trainer=self._run is not None)
        return f"{advice}{self._or_repair() if at_start and not held.value.requires_grad else ''}."

    def _move_module(self) -> str:
        move = f"call .to({self._device_at(None)}) on it before that line"
        owner = self._frame.variables.get("self") if self._frame else None
        if self._culprit.path.startswith("self.") and not isinstance(owner, nn.Module):
            return f"Lightning moves only the model, so {move}." if self._run else f"{move}."
        if self._culprit.source == "metric":
            return f"assign it to the model, alone or in an nn.ModuleDict, or {move}."
        return f"{_REGISTER_LAYER}. If it has nothing to train, {move}."

    def _move_optimizer(self) -> str:
        name = self._culprit.path.partition(".state[")[0]
        reload = f"{name}.load_state_dict({name}.state_dict())"
        return f"the optimizer got its state before the model moved, so after the move call {reload}."

    def _move_with_the_model(self) -> str:
        if self._run is None:
            return "call model.to(device) once every layer exists."
        return "create the layer in __init__, remove any .cpu() or .to() on it, and let the Trainer move it."

    def _move_buffer(self) -> str:
        return self._move_at_use() if self._run and self._use else self._move_with_the_model()

    def _move_local_tensor(self) -> str:
        site = self._culprit.site
        if library := self._library():
            return self._move_librarys_tensor(library)
        if site is None or self._culprit.source == "variable":
            return self._move_at_use()
        if (device := site.device_code(self._cause.expected)) is not None:
            return self._make_it_on(device, site)
        if self._is_made_by_a_factory() and not self._use:
            return f"pass the device to {site.frame.code.co_name}, and create it with device=device."
        return self._move_at_use()

    def _make_it_on(self, device: str, site: Site) -> str:
        if self._culprit.source == "converted":
            return f"drop that conversion, or move the result back with .to({device})."
        return f"create it with device={device}." if takes_device(site.node) else f"add .to({device}) to {site.code}."

    def _move_librarys_tensor(self, library: str) -> str:
        if self._use:
            return self._move_at_use()
        device = self._device_at(None)
        if self._is_made_by_a_factory():
            return f"{library} makes it on the default device, so run that line under `with torch.device({device}):`."
        return f"{library} keeps it on the CPU, so give that call CPU tensors, and move its result with .to({device})."

    # Dtypes

    def no_float64(self) -> str:
        if self._failure.chosen_dtype == torch.float64:
            return 'use Trainer(precision="32-true").'
        return self.wrong_dtype()

    def half_weights(self) -> str:
        return (
            f"remove the {_cast(self._culprit.found)} or dtype={self._culprit.found} with which the model is built, "
            "since autocast already computes in half precision. To keep only the frozen weights in it, run this once "
            "the model is built: for p in model.parameters(): p.data = p.data.float() if p.requires_grad else p.data"
        )

    def overflow(self) -> str:
        dtype = self._culprit.found
        if library := self._library():
            precision = "bf16-mixed" if dtype == torch.float16 else "32-true"
            return f'use precision="{precision}", or choose a smaller number if {library} has a setting for it.'
        return f"use torch.finfo({dtype}).min or .max in place of that number."

    def wrong_dtype(self) -> str:
        cast = _cast(self._cause.expected)
        if self._culprit.discarded:
            return self._assign_the_result(self._culprit.discarded, cast)
        if self._named and isinstance(self._named.value, Metric):
            return f"call .set_dtype({self._cause.expected}) on the metric."
        match self._culprit.source:
            case "parameter" | "layer" if not self._cause.role:
                return self._cast_layer(cast)
            case "batch":
                return self._cast_batch(cast)
            case "attribute" | "buffer":
                return self._cast_attribute(cast)
        return self._cast_local_tensor(cast)

    def _cast_layer(self, cast: str) -> str:
        found = self._culprit.found
        if self._culprit.source == "layer" and found == torch.float32:  # the cast of the model did not reach it
            return f"{_REGISTER_LAYER}."
        fix = f"remove the {_cast(found)} on the model or this layer, or call {cast} on it"
        if found != torch.float64 or self._cause.problem is Problem.NO_FLOAT64:
            return f"{fix}."
        choice = 'use Trainer(precision="64-true")' if self._run else "call .double() on the inputs"
        return f"{fix}; to compute in float64, {choice}."

    def _cast_batch(self, cast: str) -> str:
        found = None if self._cause.role else self._culprit.found
        scale = " (and scale it, such as by / 255)" if found == torch.uint8 else ""
        repair = self._or_repair() if found == torch.float64 else ""
        return f"call {cast} on it{scale} in the dataset{repair}."

    def _cast_attribute(self, cast: str) -> str:
        if self._named and self._named.held and library_of(self._named.held.owner):
            code = as_code("self" if self._run else "model", self._culprit.path)
            return f"convert it once its layer is built: {code} = {code}{cast}."
        return f"create it with dtype={self._cause.expected}, or call {cast} on it."

    def _cast_local_tensor(self, cast: str) -> str:
        if library := self._library():
            return self._cast_librarys_tensor(library, cast)
        if self._culprit.source == "converted":
            return f"convert it with {cast} instead."
        if self._is_made_by_a_factory():
            return f"create it with dtype={self._cause.expected}, or call {cast} on it."
        if self._culprit.source == "made":
            return f"call {cast} on it where it is made."
        return self._at_use("convert", cast)

    def _cast_librarys_tensor(self, library: str, cast: str) -> str:
        if self._use:
            return self._at_use("convert", cast)
        if self._cause.problem is Problem.NO_FLOAT64:
            return f"give that call CPU tensors, since {library} computes in float64."
        return f"give that call {self._culprit.found} tensors, since {library} computes in that dtype."


def _for_numpy(argument: Site) -> str:
    """The fix for a tensor, or a list of tensors, that goes to NumPy. NumPy has no bfloat16."""
    value = argument.value
    is_list = isinstance(value, (list, tuple))
    first = next(iter(value), None) if is_list else value
    call = ".detach().cpu()"
    if isinstance(first, Tensor) and first.dtype == torch.bfloat16:
        call += ".float()"
    return f"use [each{call} for each in {argument.code}] here." if is_list else f"use {argument.code}{call} here."

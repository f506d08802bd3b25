"""The fix for a placement error, in code that works at the place where the user is to type it."""

import ast
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_devguard.placement.advice import OR_REPAIR, as_code, keep_tensor_advice, library_of, move_batch_advice
from lightning_devguard.placement.explain.diagnose import Failure, PlacementCause
from lightning_devguard.placement.explain.frames import Frame, user_frame
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.placement.explain.torch_ops import CASTS, FACTORIES, name_of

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


def fix_for(cause: PlacementCause, failure: Failure, run: Run | None) -> str:
    """`run` is None outside a Trainer."""
    fixer = _Fixer(cause, failure, run)
    return {
        "frozen-batch": fixer.frozen,
        "not-a-tensor": fixer.not_a_tensor,
        "needs-cpu": fixer.needs_cpu,
        "wrong-device": fixer.device,
        "wrong-dtype": fixer.dtype,
    }[cause.kind]()


def _cast(dtype: torch.dtype) -> str:
    return next((f".{name}()" for name, result in CASTS.items() if result == dtype), f".to({dtype})")


class _Fixer:
    def __init__(self, cause: PlacementCause, failure: Failure, run: Run | None) -> None:
        self._cause, self._culprit, self._failure, self._run = cause, cause.culprit, failure, run
        self._frame = user_frame(failure.frames)
        self._named = next((one for one in failure.objects.values() if one.path == cause.culprit.path), None)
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

    def _or_repair(self) -> str:
        return f", {OR_REPAIR}" if self._run and self._run.may_repair(self._culprit.path) else ""

    def _device_at(self, site: Site | None) -> str | None:
        """The code for the right device at `site`, by default the line that failed."""
        if site is None and self._frame is not None:
            site = Site(self._frame, self._frame.operation or ast.Constant(None))
        device = self._cause.expected or self._failure.placement.device
        return site.device_code(device) if site else None

    def _at_use(self, verb: str, call: str | None = None) -> str:
        """Convert the tensor where it is used, which works whoever made it and whatever holds it."""
        use = self._use
        call = call or f".to({self._device_at(use) or _UNNAMED_DEVICE})"
        if use is None:
            return f"add {call} to it where it is used"
        line = None if use.frame is self._frame else use.frame.place(getattr(use.node, "lineno", 0))
        if statement := use.converting_its_holder(call):
            return f"{verb} it where it is kept, before it is read: {statement}"
        if use.can_be_assigned:
            return f"{verb} it {f'before {line}' if line else 'first'}: {use.code} = {use.code}{call}"
        return f"use {use.code}{call} {f'at {line}' if line else 'here'}"

    def _thrown_away(self, call: str) -> str:
        name = self._culprit.discarded_name
        return f"a tensor is not converted in place, so assign the result: {name} = {name}{call}."

    def frozen(self) -> str:
        return f"remove frozen=True, or use a NamedTuple{self._or_repair()}."

    def not_a_tensor(self) -> str:
        if self._culprit.source == "batch":
            return (
                "return torch.as_tensor(...) of it from the dataset or collate_fn, so that it is moved with the rest."
            )
        name, value = (self._use.code, self._use.value) if self._use else (self._culprit.path, None)
        is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
        dtype = f"dtype={self._failure.placement.dtype}, " if is_double else ""
        return f"use torch.as_tensor({name}, {dtype}device={self._device_at(self._use) or _UNNAMED_DEVICE}) here."

    def needs_cpu(self) -> str:
        role, use = self._cause.role, self._use
        name = use.code if use else self._culprit.alias or self._culprit.path
        if role != "NumPy":
            is_users_call = self._frame is not None and role in name_of(self._frame.operation)
            return f"pass {name}.cpu() {f'to {role}' if is_users_call else 'here'}."
        value = self._cause.argument and self._cause.argument.value
        name = self._cause.argument.code if self._cause.argument else name
        first = next(iter(value), None) if isinstance(value, (list, tuple)) else value
        call = ".detach().cpu()" + ".float()" * (isinstance(first, Tensor) and first.dtype == torch.bfloat16)
        return f"use {name + call if first is value else f'[each{call} for each in {name}]'} here."

    def device(self) -> str:
        culprit = self._culprit
        if culprit.discarded_at:
            return self._thrown_away(f".to({self._device_at(self._use) or _UNNAMED_DEVICE})")
        match culprit.source:
            case "batch":
                return self._move_batch()
            case "attribute":
                return self._move_attribute()
            case "layer" | "metric":
                return self._move_module()
            case "optimizer":
                name = culprit.path.partition(".state[")[0]
                reload = f"{name}.load_state_dict({name}.state_dict())"
                return f"the optimizer got its state before the model moved, so after the move call {reload}."
            case "buffer" if self._run and self._use:
                return f"{self._at_use('move')}."
            case "parameter" | "buffer":
                if self._run is None:
                    return "call model.to(device) once every layer exists."
                return "create the layer in __init__, remove any .cpu() or .to() on it, and let the Trainer move it."
        if library := self._library():
            return self._move_librarys_tensor(library)
        device = self._device_at(culprit.site) if culprit.site else None
        if device and culprit.source == "converted":
            return f"drop that conversion, or move the result back with .to({device})."
        if device and culprit.site and culprit.source == "made":
            takes_device = _takes_device(culprit.site)
            return f"create it with device={device}." if takes_device else f"add .to({device}) to {culprit.site.code}."
        if culprit.source == "made" and culprit.site and not self._use and _takes_device(culprit.site):
            return f"pass the device to {culprit.site.frame.code.co_name}, and create it with device=device."
        return f"{self._at_use('move')}."

    def _move_batch(self) -> str:
        if self._run and self._run.transfer_hooks:
            return f"move it in your {self._run.transfer_hooks[-1]}."
        containers = [(one.path, one.value) for one in self._failure.objects.values() if one.source == "batch"]
        advice = move_batch_advice(self._culprit.path, containers)
        return f"{advice}{self._or_repair()}." if advice else f"{self._at_use('move')}."

    def _move_attribute(self) -> str:
        """Only a module in the model can register a buffer, and that does not help a tensor that a step assigns."""
        held = self._named and self._named.held
        at_start = self._run and held and self._run.was_there_at_start(held.value)
        if not held or (at_start is False and self._use):
            return f"{self._at_use('move')}."
        advice = keep_tensor_advice(held.path, held.owner, held.name, in_trainer=self._run is not None)
        return f"{advice}{self._or_repair() if at_start and not held.value.requires_grad else ''}."

    def _move_module(self) -> str:
        move = f"call .to({self._device_at(None) or _UNNAMED_DEVICE}) on it before that line"
        owner = self._frame.variables.get("self") if self._frame else None
        if self._culprit.path.startswith("self.") and not isinstance(owner, nn.Module):
            return f"Lightning moves only the model, so {move}." if self._run else f"{move}."
        if self._culprit.source == "metric":
            return f"assign it to the model, alone or in an nn.ModuleDict, or {move}."
        return f"{_REGISTER_LAYER}. If it has nothing to train, {move}."

    def _move_librarys_tensor(self, library: str) -> str:
        if self._use:
            return f"{self._at_use('move')}."
        site, device = self._culprit.site, self._device_at(None) or _UNNAMED_DEVICE
        if site and self._culprit.source == "made" and _takes_device(site):
            return f"{library} makes it on the default device, so run that line under `with torch.device({device}):`."
        return f"{library} keeps it on the CPU, so give that call CPU tensors, and move its result with .to({device})."

    def dtype(self) -> str:
        cause, culprit, cast = self._cause, self._culprit, _cast(self._cause.expected)
        if culprit.discarded_at:
            return self._thrown_away(cast)
        if cause.unsupported and self._failure.chosen_dtype == torch.float64:
            return 'use Trainer(precision="32-true").'
        match culprit.source:
            case "layer" if culprit.found == torch.float32:  # the cast of the model did not reach it
                return f"{_REGISTER_LAYER}."
            case "buffer" | "metric" if self._named and isinstance(self._named.value, Metric):
                return f"call .set_dtype({cause.expected}) on the metric."
            case "parameter" | "layer" if not cause.role:
                return self._cast_layer()
            case "batch":
                scale = " (and scale it, such as by / 255)" if culprit.found == torch.uint8 and not cause.role else ""
                repair = self._or_repair() if culprit.found == torch.float64 and not cause.role else ""
                return f"call {cast} on it{scale} in the dataset{repair}."
            case "made" | "converted" | "variable" if library := self._library():
                other = f"give that call {culprit.found} tensors, since {library} computes in that dtype"
                if cause.unsupported:
                    other = f"give that call CPU tensors, since {library} computes in float64"
                return f"{self._at_use('convert', cast) if self._use else other}."
            case "converted":
                return f"convert it with {cast} instead."
            case "made" if culprit.site and _takes_device(culprit.site):
                return f"create it with dtype={cause.expected}, or call {cast} on it."
            case "attribute" | "buffer" if not (
                self._named and self._named.held and library_of(self._named.held.owner)
            ):
                return f"create it with dtype={cause.expected}, or call {cast} on it."
            case "attribute" if self._named:
                code = as_code("self" if self._run else "model", culprit.path)
                return f"convert it once its layer is built: {code} = {code}{cast}."
            case "made":
                return f"call {cast} on it where it is made."
        return f"{self._at_use('convert', cast)}."

    def _cast_layer(self) -> str:
        found, cast = self._culprit.found, _cast(self._cause.expected)
        choice = 'use Trainer(precision="64-true")' if self._run else "call .double() on the inputs"
        is_possible = found == torch.float64 and not self._cause.unsupported
        alternative = f"; to compute in float64, {choice}" if is_possible else ""
        return f"remove the {_cast(found)} on the model or this layer, or call {cast} on it{alternative}."


def _takes_device(site: Site) -> bool:
    """Whether the call takes `device=` and `dtype=`. `from_numpy` and classes such as `FloatTensor` do not."""
    name = name_of(site.node)
    return name in FACTORIES - {"from_numpy"} and name.islower()

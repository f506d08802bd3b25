"""What the worker needs to load a checkpoint as the user would. It is copied before training can change anything."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.compat.lightning import CLI_CLASS_PATH, CLI_INSTANTIATOR, RUN_ATTRIBUTES
from lightning_devguard.parity.environment import import_path
from lightning_devguard.parity.record.constructor import Constructor, parameters, read_constructor
from lightning_devguard.parity.record.device_names import names_a_device
from lightning_devguard.parity.record.libraries import libraries_in_use
from lightning_devguard.parity.record.pickling import (
    Pickled,
    code_references,
    definitions_by_value,
    dumps,
    unimportable_by_value,
)
from lightning_devguard.parity.record.scripts import Script, scripts_of
from lightning_devguard.settings import Settings
from lightning_devguard.state import modules
from lightning_devguard.state.scramble import made_up

_DATA_ATTRIBUTE_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class Code:
    model_class: Any
    load_fn: Callable[[str], Any] | None
    data_class: Any


@dataclass(frozen=True)
class LoadSpec:
    """How to load a checkpoint.

    Attributes:
        code: A `Code`, and the list of the classes and functions that had to be pickled by value.
        untrained_model: The model before training, without its saved tensors.
        layer_classes: The name of each layer's class before training, by the layer's path.
        device_variables: The names of the script's globals that name the training device.
        data_state: The DataModule's attributes, without the large ones.
        libraries: The installed modules that loading the model will import.
        scripts: Where the code that is stored by value came from.
    """

    code: Pickled
    untrained_model: Pickled | None
    constructor: Constructor
    layer_classes: dict[str, str]
    device_variables: list[str]
    data_state: dict[str, Pickled]
    data_arguments: Pickled | None
    ignore: tuple[str, ...]
    sys_path: list[str]
    argv: list[str]
    cwd: str
    libraries: tuple[str, ...] = ()
    scripts: tuple[Script, ...] = ()

    @property
    def nbytes(self) -> int:
        parts = (self.code, self.untrained_model, self.data_arguments, *self.data_state.values())
        return sum(part.nbytes for part in parts if part is not None)

    def within(self, nbytes: int) -> "LoadSpec | None":
        """Shrink the spec to at most `nbytes`, or return None.

        Large DataModule attributes are dropped first, then the untrained model.
        """
        small_state = {name: value for name, value in self.data_state.items() if value.nbytes < _SMALL_BYTES}
        smaller = dataclasses.replace(self, data_state=small_state)
        choices = (self, smaller, dataclasses.replace(smaller, untrained_model=None))
        return next((spec for spec in choices if spec.nbytes <= nbytes), None)


@dataclass(frozen=True)
class _Scrambled:
    """Stands for a saved tensor, so that no copy can bring the right values with it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool | None


def saved_tensor_references(model: nn.Module) -> dict[int, Hashable]:
    return {
        id(t): _Scrambled(name, tuple(t.shape), t.dtype, t.requires_grad if isinstance(t, nn.Parameter) else None)
        for name, t in modules.stored_tensors(model).items()
        if t.layout == torch.strided and not t.is_quantized
    }


def scrambler(definitions: list[Any], made: list[Tensor]) -> Callable[[Any], Any]:
    """Resolves a spec's references. Each tensor that it invents is added to `made`."""

    def resolve(key: Any) -> Any:
        if not isinstance(key, _Scrambled):
            return definitions[key[1]]
        tensor = made_up(key.shape, key.dtype)
        made.append(tensor if key.requires_grad is None else nn.Parameter(tensor, key.requires_grad))
        return made[-1]

    return resolve


def _data_arguments(datamodule: Any) -> dict[str, Any]:
    """The DataModule's saved arguments, and the unsaved ones that it keeps under their own names."""
    arguments = dict(datamodule.hparams)
    for parameter in parameters(type(datamodule)):
        kept = next((name for name in (parameter.name, f"_{parameter.name}") if name in vars(datamodule)), None)
        if parameter.name not in arguments and kept:
            arguments[parameter.name] = vars(datamodule)[kept]
    return {name: value for name, value in arguments.items() if name not in (CLI_INSTANTIATOR, CLI_CLASS_PATH)}


def _optional_copy(value: Any, references: Mapping[int, Hashable], limit: float = math.inf) -> Pickled | None:
    """None if the value is too large or cannot be pickled. A check that needs it is then unverified."""
    try:
        return dumps(value, references, limit)
    except Exception:
        return None


def _data_state(datamodule: Any, references: Mapping[int, Hashable]) -> dict[str, Pickled]:
    state = {}
    for name, value in getattr(datamodule, "__dict__", {}).items():
        if name not in RUN_ATTRIBUTES and (copy := _optional_copy(value, references, _DATA_ATTRIBUTE_BYTES)):
            state[name] = copy
    return state


def _device_variables(definitions: list[Any], device: str) -> list[str]:
    scripts = {id(one.__globals__): one.__globals__ for one in definitions if not isinstance(one, type)}
    return [name for script in scripts.values() for name, value in script.items() if names_a_device(value, device)]


def make_load_spec(model: nn.Module, datamodule: Any, settings: Settings, device: str) -> tuple[LoadSpec, list[Any]]:
    """Return the spec and the code that it holds by value, which later pickles must refer to and not repeat."""
    code = Code(type(model), settings.load_fn, None if datamodule is None else type(datamodule))
    classes = list(dict.fromkeys(type(modules.unwrap_module(module)) for module in model.modules()))
    saved = saved_tensor_references(model)
    with unimportable_by_value([*type(model).__mro__, *classes, code.load_fn, code.data_class]):
        definitions = definitions_by_value((code, [cls for cls in classes if cls.__module__ == "__main__"]), saved)
        pickled_code = dumps((code, definitions), saved)
        references = saved | code_references(definitions)
        untrained_model = _optional_copy(model, references)  # needed only if the constructor cannot be called
        data_state = _data_state(datamodule, references)
        data_arguments = None
        if settings.rebuild_data and datamodule is not None:
            data_arguments = dumps(_data_arguments(datamodule), references)
    spec = LoadSpec(
        code=pickled_code,
        untrained_model=untrained_model,
        constructor=read_constructor(type(model), getattr(model, "hparams", {})),
        layer_classes={path: type(layer).__name__ for path, layer in modules.layers(model).items()},
        device_variables=_device_variables(definitions, device),
        data_state=data_state,
        data_arguments=data_arguments,
        ignore=settings.ignore,
        sys_path=import_path(),
        argv=sys.argv,
        cwd=os.getcwd(),
        libraries=libraries_in_use([*classes, code.load_fn, code.data_class], definitions),
        scripts=scripts_of(definitions),
    )
    return spec, definitions

"""Carry any Python value to the worker: code by value, tensors on the CPU, live resources left behind."""

import contextlib
import copyreg
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import Dataset

from lightning_devguard.compat.lightning import NAMESPACES
from lightning_devguard.state.modules import own_state

_DEFINITIONS = (type, types.FunctionType)
_NEVER_LEFT_BEHIND = (*_DEFINITIONS, nn.Module, Dataset, Mapping, tuple, types.MethodType, types.CellType)


class TooLargeError(Exception):
    pass


class NullObject:
    """Stands in for a lock, writer, logger or connection. It swallows whatever is asked of it."""

    def __getattr__(self, name: str) -> "NullObject":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "NullObject":
        return self

    __enter__ = __call__

    def __exit__(self, *exception: object) -> None:
        return None


def _placeholder(kind: str, key: Any) -> Any:
    raise NotImplementedError("Parcel.open replaces this function")


class _Unpacker(pickle.Unpickler):
    def __init__(self, fill: Callable[[str, Any], Any], file: io.BytesIO) -> None:
        super().__init__(file)
        self._fill = fill

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._fill if found is _placeholder else found


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Pickled:
    """A pickled value whose tensors travel beside it, so that they can be cast, cut or moved on arrival."""

    data: bytes
    tensors: list[Tensor]
    on_accelerator: list[bool]
    lossy: bool

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(tensor.numel() * tensor.element_size() for tensor in self.tensors)

    def open(
        self,
        resolve: Callable[[Any], Any] | None = None,
        convert: Callable[[Tensor], Tensor] = _as_is,
        device: torch.device | str = "cpu",
    ) -> Any:
        """Build a new copy. `resolve` looks up references; what was on an accelerator goes to `device`."""
        return self.open_with_definitions(resolve, convert, device)[0]

    def open_with_definitions(
        self,
        resolve: Callable[[Any], Any] | None = None,
        convert: Callable[[Tensor], Tensor] = _as_is,
        device: torch.device | str = "cpu",
    ) -> tuple[Any, list[Any]]:
        def fill(kind: str, key: Any) -> Any:
            if kind == "reference":
                return NullObject() if resolve is None else resolve(key)
            if kind == "device":
                return torch.device(device)
            original = self.tensors[key]
            tensor = convert(original.detach()).to(device if self.on_accelerator[key] else "cpu", copy=True)
            return nn.Parameter(tensor, original.requires_grad) if isinstance(original, nn.Parameter) else tensor

        unpickler = _Unpacker(fill, io.BytesIO(self.data))
        return unpickler.load(), unpickler.load()


class _Meter(io.BytesIO):
    """Stops a pickle as soon as it passes its limit, before a whole dataset has been copied."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.left = limit

    def spend(self, nbytes: int) -> None:
        self.left -= nbytes
        if self.left < 0:
            raise TooLargeError

    def write(self, data: Any) -> int:
        self.spend(memoryview(data).nbytes)
        return super().write(data)


def _restore_parametrized(module: nn.Module, state: dict[str, Any]) -> None:
    # Torch refuses to pickle the class that it makes for a parametrized module, and has no public way to remake it.
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in state["_modules"]["parametrizations"]:
        parametrize._inject_property(module, name)


def _is_run_machinery(value: object) -> bool:
    """A Trainer would drag the trained model along, and a logger would write into the user's run."""
    names = {"Trainer", "Logger", "SummaryWriter"}
    homes = (*NAMESPACES, "lightning.fabric", "lightning_fabric", "torch.utils.tensorboard", "tensorboardX")
    return any(cls.__name__ in names and cls.__module__.startswith(homes) for cls in type(value).__mro__)


class _Packer(cloudpickle.Pickler):
    def __init__(self, references: Mapping[int, Hashable], limit: float, tolerant: bool) -> None:
        self.file = _Meter(limit)
        super().__init__(self.file)
        self.references, self.tolerant = references, tolerant
        self.tensors: list[Tensor] = []
        self.definitions: list[Any] = []
        self.lossy = False

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.references:
            return _placeholder, ("reference", self.references[id(value)])
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            self.file.spend(value.numel() * value.element_size())
            self.tensors.append(value)
            return _placeholder, ("tensor", len(self.tensors) - 1)
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return _placeholder, ("device", None)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # cloudpickle fails on subclasses, such as torch.classes
        if isinstance(value, _DEFINITIONS):
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented:
                self.definitions.append(value)
            return reduced
        if _is_run_machinery(value) or (self.tolerant and self._cannot_travel(value)):
            self.lossy = True
            return NullObject, ()
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            plain = parametrize.type_before_parametrizations(value)
            return object.__new__, (plain,), own_state(value), None, None, _restore_parametrized
        if isinstance(value, nn.Module) and hasattr(value, "validation_step"):
            return copyreg.__newobj__, (type(value),), own_state(value)  # type: ignore[attr-defined]
        return NotImplemented

    def _cannot_travel(self, value: Any) -> bool:
        if isinstance(value, _NEVER_LEFT_BEHIND) or hasattr(type(value), "val_dataloader"):
            return False
        try:
            _Trial(self.references, self.file.left, tolerant=False).dump(value)
        except TooLargeError:
            raise
        except Exception:
            return True
        return False

    def parcel(self, value: Any) -> Pickled:
        self.dump(value)
        self.dump(list(self.definitions))
        copies = [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]
        copies = [
            nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
            for tensor, copy in zip(self.tensors, copies, strict=True)
        ]
        return Pickled(self.file.getvalue(), copies, [not tensor.is_cpu for tensor in self.tensors], self.lossy)


class _Trial(_Packer):
    """Tries one object. What its class or its functions refer to is judged on its own, by the real pickle."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _DEFINITIONS) and cloudpickle.Pickler.reducer_override(self, value) is not NotImplemented:
            return _placeholder, ("definition", None)
        return super().reducer_override(value)


def pack_with_definitions(
    value: Any, references: Mapping[int, Hashable] | None = None, limit: float = float("inf")
) -> tuple[Pickled, list[Any]]:
    """Like `pack`, and list the classes and functions that went by value, in the order in which they will arrive."""
    try:
        packer = _Packer(references or {}, limit, tolerant=False)
        return packer.parcel(value), packer.definitions
    except TooLargeError:
        raise
    except Exception:
        packer = _Packer(references or {}, limit, tolerant=True)
        return packer.parcel(value), packer.definitions


def pack(value: Any, references: Mapping[int, Hashable] | None = None, limit: float = float("inf")) -> Pickled:
    """Copy `value`. An object whose id is in `references` travels as that key alone.

    Raises:
        TooLargeError: The copy would take more than `limit` bytes.
    """
    return pack_with_definitions(value, references, limit)[0]


def _must_go_by_value(module: types.ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False):  # importlib's only sign that importing it again would train again
        return True
    top = module.__name__.partition(".")[0]
    return not any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


@contextlib.contextmanager
def unimportable_by_value(definitions: list[Any]) -> Iterator[None]:
    """Pack by value the modules of these classes and functions that the worker could not, or must not, import."""
    names = {getattr(definition, "__module__", None) for definition in definitions}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as stack:
        for module in (sys.modules[name] for name in names if name in sys.modules):
            if _must_go_by_value(module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def script_definitions(value: Any) -> list[Any]:
    """The classes and functions of `__main__` that a plain pickle of `value` would name."""
    found = []

    class Scanner(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, _DEFINITIONS) and item.__module__ == "__main__":
                found.append(item)
            return (tuple, ()) if isinstance(item, Tensor) else NotImplemented

    with contextlib.suppress(Exception):  # the save reports what cannot be pickled
        Scanner(io.BytesIO()).dump(value)
    return found

"""Copy any Python value for another process: code by value, tensors on the CPU, live resources left behind."""

import contextlib
import copyreg
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import Dataset

from lightning_devguard.compat.lightning import NAMESPACES, without_run
from lightning_devguard.compat.torch import PARAMETERS, restore_parametrized
from lightning_devguard.state.modules import is_freed, layers, named_layers, own_state

Resolver = Callable[[Any], Any]
_DEFINITIONS = (type, types.FunctionType)
_NEVER_LEFT_BEHIND = (*_DEFINITIONS, nn.Module, Dataset, Mapping, tuple, types.MethodType, types.CellType)
_MACHINERY = {"Trainer", "Logger", "SummaryWriter"}
_ITS_HOMES = (*NAMESPACES, "lightning.fabric", "lightning_fabric", "torch.utils.tensorboard", "tensorboardX")


class TooLargeError(Exception):
    """A copy would pass its limit in bytes."""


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
    raise NotImplementedError("Pickled.load replaces this function")


class _Unpickler(pickle.Unpickler):
    def __init__(self, resolve: Callable[[str, Any], Any], file: io.BytesIO) -> None:
        super().__init__(file)
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._resolve if found is _placeholder else found


@dataclass(frozen=True, eq=False)
class Pickled:
    """A pickle whose tensors lie beside it, so that they can be cast or moved as it is loaded.

    It is `lossy` if a resource in it was replaced by a `NullObject`.
    """

    data: bytes
    tensors: list[Tensor]
    on_accelerator: list[bool]
    lossy: bool

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(tensor.numel() * tensor.element_size() for tensor in self.tensors)

    def load(
        self,
        resolve: Resolver | None = None,
        convert: Callable[[Tensor], Tensor] | None = None,
        device: torch.device | str = "cpu",
    ) -> Any:
        """Build a new copy. `resolve` looks up references; what was on an accelerator goes to `device`."""

        def build(kind: str, key: Any) -> Any:
            if kind == "reference":
                return NullObject() if resolve is None else resolve(key)
            if kind == "device":
                return torch.device(device)
            original = self.tensors[key]
            tensor = original.detach() if convert is None else convert(original.detach())
            return _like(original, tensor.to(device if self.on_accelerator[key] else "cpu", copy=True))

        return _Unpickler(build, io.BytesIO(self.data)).load()


def _like(original: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, original.requires_grad) if isinstance(original, nn.Parameter) else data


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


def is_run_machinery(value: object) -> bool:
    """A Trainer would drag the trained model along, and a logger would write into the user's run."""
    return any(cls.__name__ in _MACHINERY and cls.__module__.startswith(_ITS_HOMES) for cls in type(value).__mro__)


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, references: Mapping[int, Hashable], limit: float, copies: Mapping[Tensor, Tensor], tolerant: bool
    ) -> None:
        self.file = _Meter(limit)
        super().__init__(self.file)
        self.references = references
        self.copies = copies
        self.tolerant = tolerant
        self.tensors: list[Tensor] = []
        self.definitions: list[Any] = []
        self.lossy = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (nn.Module, nn.Parameter)) and isinstance(self.references, ModelReferences):
            self.references.add_model()
        if id(value) in self.references:
            return _placeholder, ("reference", self.references[id(value)])
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            return self._reduce_tensor(value)
        if isinstance(value, _DEFINITIONS):
            return self._reduce_definition(value)
        return self._reduce_object(value)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if is_freed(tensor):
            raise pickle.PicklingError("a tensor's memory has been freed")
        if tensor not in self.copies:
            self.file.spend(tensor.numel() * tensor.element_size())
        self.tensors.append(tensor)
        return _placeholder, ("tensor", len(self.tensors) - 1)

    def _reduce_object(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return _placeholder, ("device", None)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # cloudpickle fails on subclasses, such as torch.classes
        if is_run_machinery(value) or (self.tolerant and self._is_resource(value)):
            self.lossy = True
            return NullObject, ()
        return _reduce_module(value) if isinstance(value, nn.Module) else NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.definitions.append(value)
        return reduced

    def _is_resource(self, value: Any) -> bool:
        if isinstance(value, _NEVER_LEFT_BEHIND) or hasattr(type(value), "val_dataloader"):
            return False
        try:
            _Trial(self.references, self.file.left, self.copies, tolerant=False).dump(value)
        except TooLargeError:
            raise
        except Exception:
            return True
        return False


class _Trial(_Pickler):
    """Tries to pickle one object. What its class or its functions refer to is judged later, on its own."""

    def _reduce_definition(self, value: Any) -> Any:
        by_name = super()._reduce_definition(value) is NotImplemented
        return NotImplemented if by_name else (_placeholder, ("definition", None))


def _load_script(data: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(data), map_location="cpu")


def _reduce_module(module: nn.Module) -> Any:
    """Torch refuses to pickle scripted and parametrized modules, and a LightningModule holds on to its run."""
    if isinstance(module, torch.jit.ScriptModule):
        torch.jit.save(module, file := io.BytesIO())
        return _load_script, (file.getvalue(),)
    if parametrize.is_parametrized(module):
        plain = parametrize.type_before_parametrizations(module)
        return object.__new__, (plain,), own_state(module), None, None, restore_parametrized
    if hasattr(module, "validation_step"):
        state = without_run(own_state(module))
        return copyreg.__newobj__, (type(module),), state  # type: ignore[attr-defined]
    return NotImplemented


def _pickle(value: Any, references: Mapping[int, Hashable], limit: float, copies: Mapping[Tensor, Tensor]) -> _Pickler:
    try:
        pickler = _Pickler(references, limit, copies, tolerant=False)
        pickler.dump(value)
    except TooLargeError:
        raise
    except Exception:  # trying every object on its own is slow, so it is done only once the whole has failed
        pickler = _Pickler(references, limit, copies, tolerant=True)
        pickler.dump(value)
    return pickler


def dumps(
    value: Any,
    references: Mapping[int, Hashable] | None = None,
    limit: float = float("inf"),
    copies: dict[Tensor, Tensor] | None = None,
) -> Pickled:
    """Copy `value`. An object whose id is in `references` is stored as that key alone.

    `copies` holds host copies by their original. They are used in place of new ones and do not count
    towards `limit`; new ones are added.

    Raises:
        TooLargeError: The copy would take more than `limit` bytes.
    """
    copies = {} if copies is None else copies
    pickler = _pickle(value, {} if references is None else references, limit, copies)
    for tensor in pickler.tensors:
        if tensor not in copies:
            copies[tensor] = _like(tensor, tensor.detach().to("cpu", copy=True))
    tensors = [copies[tensor] for tensor in pickler.tensors]
    return Pickled(pickler.file.getvalue(), tensors, [not t.is_cpu for t in pickler.tensors], pickler.lossy)


def definitions_by_value(value: Any, references: Mapping[int, Hashable]) -> list[Any]:
    """The classes and functions that `dumps` would store with their code, because they cannot be imported."""
    return _pickle(value, references, float("inf"), {}).definitions


def code_references(definitions: Sequence[Any]) -> dict[int, Hashable]:
    """Keys for classes and functions that the other process has already been sent."""
    return {id(item): ("definition", index) for index, item in enumerate(definitions)}


class ModelReferences(dict[int, Hashable]):
    """Keys for all that the other process has its own version of: that code, the layers and their parameters.

    Most values hold no layer or parameter, so the model is walked only once a pickle meets one.
    """

    def __init__(self, model: nn.Module, definitions: Sequence[Any] = (), *, with_layers: bool = True) -> None:
        super().__init__(code_references(definitions))
        self._model: nn.Module | None = model
        self._with_layers = with_layers

    def add_model(self) -> None:
        if self._model is None:
            return
        found = named_layers(self._model)
        self._model = None
        for path, module in found:
            if self._with_layers:
                self[id(module)] = ("layer", path)
            for key, parameter in getattr(module, PARAMETERS).items():
                self[id(parameter)] = ("tensor", (path, key))


def resolver(model: nn.Module, definitions: Sequence[Any] = ()) -> Resolver:
    """Looks up the keys of `ModelReferences` in another model."""
    by_path = layers(model)

    def resolve(reference: tuple[str, Any]) -> Any:
        kind, key = reference
        if kind == "definition":
            return definitions[key]
        return by_path.get(key, NullObject()) if kind == "layer" else getattr(by_path.get(key[0]), key[1], NullObject())

    return resolve


def _must_go_by_value(module: types.ModuleType) -> bool:
    if module.__name__ in sys.builtin_module_names or module.__name__.partition(".")[0] == "torch":
        return False  # the commonest batches, for which asking the import system costs more than the copy
    spec = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False):  # still being imported: a second import would start training again
        return True
    top = module.__name__.partition(".")[0]
    return not any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


@contextlib.contextmanager
def unimportable_by_value(definitions: list[Any]) -> Iterator[None]:
    """Pickle by value the modules of these classes and functions that the worker could not, or must not, import."""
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
                found.append(getattr(sys.modules["__main__"], item.__qualname__.partition(".")[0]))
            return (tuple, ()) if isinstance(item, Tensor) else NotImplemented

    with contextlib.suppress(Exception):  # the save reports what cannot be pickled
        Scanner(io.BytesIO()).dump(value)
    return found

"""Scan a checkpoint's pickle from its opcodes alone: nothing in it is imported, built or called."""

import contextlib
import io
import pickle
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from lightning_devguard.compat import serialization
from lightning_devguard.files import limits
from lightning_devguard.files.formats import DamageError, Format
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import format_error

# What zipfile and pickletools raise on corrupt bytes.
PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, LookupError, OverflowError, RuntimeError, TypeError, ValueError),
)
_PUTS = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"})
_GETS = frozenset({"GET", "BINGET", "LONG_BINGET"})
# The opcodes that push their own argument: numbers, strings and bytes. None and the booleans push None here.
_CONSTANTS = frozenset(
    op.name
    for op in pickletools.opcodes
    if not op.stack_before and op.stack_after and op.stack_after[0].name not in ("any", "mark")
    if not op.name.startswith("EMPTY")
)
_OPCODES_BETWEEN_CHECKS = 100
_SCALARS = (str, bytes, int, float, type(None))


@dataclass(frozen=True, eq=False, slots=True)
class _Global:
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class _Instance:
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """A block of tensor data that the pickle refers to."""

    count: int
    item_size: int

    @property
    def nbytes(self) -> int:
        return self.count * self.item_size


@dataclass
class PickleScan:
    """What a pickle names and how it uses each name. `literal` is its containers, strings and numbers."""

    literal: Any = None
    protocol: int = 0
    names: set[str] = field(default_factory=set)
    dict_classes: set[str] = field(default_factory=set)
    list_classes: set[str] = field(default_factory=set)
    tensor_classes: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    storages: dict[str, Storage] = field(default_factory=dict)
    # Where a pre-zip file wraps a module's class in its source code: the offsets of the MARK and the BINPERSID.
    source_records: list[tuple[int, int]] = field(default_factory=list)
    # A pre-zip reference to a storage ends in a field for a view of it. The offsets of those that are None.
    empty_view_fields: list[int] = field(default_factory=list)
    has_storage_views: bool = False
    # In a pre-zip file: where the main pickle starts, where the storages start, and their keys in that order.
    start: int = 0
    storage_order: Any = None
    end: int = 0

    @property
    def refused(self) -> list[str]:
        """The names that `weights_only=True` refuses in a process that has allowed nothing extra."""
        return sorted(self.names - serialization.allowed_by_default())


def has_checksums(archive: zipfile.ZipFile) -> bool:
    """Whether the archive has CRCs. After `torch.serialization.set_crc32_options(False)` they are all zero."""
    return any(record.CRC for record in archive.infolist())


@contextlib.contextmanager
def as_damage(path: str) -> Iterator[None]:
    """A pickle that cannot be parsed is damaged."""
    try:
        yield
    except CheckpointError:
        raise
    except PARSE_ERRORS as error:
        raise DamageError(path, f"is truncated or damaged: its pickle cannot be read ({format_error(error)})") from None


def scan_pickle(stream: IO[bytes], format: Format, path: str) -> PickleScan:
    """Scan the main pickle of a file that `torch.save` wrote."""
    stream.seek(0)
    with as_damage(path):
        if format is Format.PRE_ZIP:
            # Five pickles: a magic number, a version, facts about the system, the content, and the storages' keys.
            starts, scans = zip(*((stream.tell(), scan_opcodes(stream, path)) for _ in range(5)), strict=True)
            main, keys = scans[3:]
            if len({scan.protocol for scan in scans}) > 1:
                raise ValueError("its parts differ in protocol")
            main.start = starts[3]
            main.end = stream.tell()
            main.storage_order = keys.literal
            return main
        with limits.open_zip(stream, path) as archive:
            record = next(info for info in archive.infolist() if info.filename.partition("/")[2] == "data.pkl")
            limits.require_at_most(record.file_size, limits.MAX_PICKLE_BYTES, "bytes of pickle", path)
            if not has_checksums(archive):
                del record.CRC
            with archive.open(record) as data:
                return scan_opcodes(io.BytesIO(data.read(record.file_size)), path)


def scan_opcodes(stream: IO[bytes], path: str | None = None) -> PickleScan:
    """Scan one bare pickle. One from the file at `path` must keep within the limits."""
    return _Scanner(path).scan(stream)


class _Scanner:
    """Runs a pickle on a stack of plain containers and inert markers."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._found = PickleScan()
        self._memo: dict[Any, Any] = {}
        self._stack: list[Any] = []
        self._marks: list[tuple[int, int]] = []
        self._containers: list[Any] = []
        self._opened_at = self._closed_at = 0

    def scan(self, stream: IO[bytes]) -> PickleScan:
        for count, (op, argument, position) in enumerate(pickletools.genops(stream)):
            if not count % _OPCODES_BETWEEN_CHECKS:
                self._require_within_limits(count, position or 0)
            if op.proto > self._found.protocol > 0:
                raise ValueError(f"{op.name} is no opcode of protocol {self._found.protocol}")
            self._run(op, argument, position or 0)
        if self._stack or self._marks:
            raise ValueError("it ends with values left over")
        if self._path:
            limits.require_tractable(self._containers, self._path)
        return self._found

    def _run(self, op: pickletools.OpcodeInfo, argument: Any, position: int) -> None:
        name = op.name
        if name in _CONSTANTS:
            self._stack.append(argument)
        elif name in _PUTS:
            index = len(self._memo) if argument is None else argument
            # Python's own unpickler makes a table as long as the largest index.
            if index > len(self._memo) + limits.MAX_VALUES:
                raise ValueError(f"it stores a value under the number {index}")
            self._memo[index] = self._stack[-1]
        elif name in _GETS:
            self._stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append((len(self._stack), position))
        else:
            result = self._result(name, argument, self._operands(op), position)
            self._stack.extend([result] * len(op.stack_after))

    def _require_within_limits(self, count: int, position: int) -> None:
        if self._path is None:
            return
        limits.require_at_most(count, limits.MAX_VALUES, "pickle opcodes", self._path)
        limits.require_at_most(position, limits.MAX_PICKLE_BYTES, "bytes of pickle", self._path)
        limits.require_at_most(len(self._stack) + len(self._marks), limits.MAX_STACK, "values in a tuple", self._path)

    def _operands(self, op: pickletools.OpcodeInfo) -> list[Any]:
        cut = len(self._stack) - len(op.stack_before)
        if pickletools.markobject in op.stack_before:
            depth, self._opened_at = self._marks.pop()
            cut = depth - op.stack_before.index(pickletools.markobject)
        if cut < (self._marks[-1][0] if self._marks else 0):
            raise ValueError(f"{op.name} finds too few values")
        operands = self._stack[cut:]
        del self._stack[cut:]
        return operands

    def _kept(self, container: Any) -> Any:
        self._containers.append(container)
        return container

    def _result(self, op: str, argument: Any, operands: list[Any], position: int) -> Any:
        """What an opcode leaves on the stack, as far as the scan needs to know."""
        match op:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                self._closed_at = position
                return self._kept(tuple(operands))
            case "EMPTY_TUPLE":
                return ()
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST":
                return self._kept(operands)
            case "EMPTY_DICT" | "DICT":
                return self._set_items(self._kept({}), operands)
            case "SETITEM" | "SETITEMS":
                return self._set_items(operands[0], operands[1:])
            case "APPEND" | "APPENDS" | "ADDITEMS":
                return self._append(operands[0], operands[1:])
            case "BUILD":
                return _of_type(operands[0], (_Instance, _Global, dict))
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                return self._global(*(operands if op == "STACK_GLOBAL" else argument.split(" ", 1)))
            case "REDUCE" | "NEWOBJ":
                return self._call(*operands)
            case "BINPERSID":
                return self._persistent(operands[0], position)
            case "DUP":
                return operands[0]
            case "STOP":
                self._found.literal = operands[0]
            case "PROTO":
                if not 2 <= argument <= pickle.HIGHEST_PROTOCOL:
                    raise ValueError(f"there is no pickle protocol {argument}")
                self._found.protocol = argument
        return _Instance(op)

    def _global(self, module: Any, name: Any) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a class's name is no string")
        self._found.names.add(full_name := serialization.python3_name(module, name))
        return _Global(full_name)

    def _set_items(self, target: Any, items: list[Any]) -> Any:
        if isinstance(target, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                # Any other key may be too deep to hash, so it is kept as a value.
                target.update({key: value} if isinstance(key, _SCALARS) else {object(): (key, value)})
        else:
            self._found.dict_classes.add(_of_type(target, (_Instance, _Global)).name)
            self._kept(items)
        return target

    def _append(self, target: Any, items: list[Any]) -> Any:
        if isinstance(target, list):
            target += items
        else:
            self._found.list_classes.add(_of_type(target, (_Instance, _Global)).name)
            self._kept(items)
        return target

    def _call(self, function: Any, arguments: Any) -> Any:
        if not (isinstance(function, (_Global, _Instance)) and isinstance(arguments, (tuple, _Instance))):
            raise TypeError(f"it calls a {type(function).__name__} with a {type(arguments).__name__}")
        name = function.name if isinstance(function, _Global) else ""
        match name, arguments:
            case ("collections.OrderedDict", ()):
                return self._kept({})
            case "collections.OrderedDict" | "collections.Counter" | "builtins.set", (list() | dict() as items,):
                return self._kept({object(): items})
            case "builtins.getattr", (_Global(owner), str(attribute)):
                return self._global(owner, attribute)
            case "builtins.bytearray", (int(),):
                raise ValueError("it asks for a bytearray by its size")
            case serialization.REBUILD_SUBCLASS, (_Global() as rebuild, _Global(subclass), inner, _):
                self._found.tensor_classes.add(subclass)
                self._call(rebuild, inner)
            case _, (_, _, str(device), _) if name.startswith(serialization.REBUILD_ON_DEVICE):
                self._found.devices.add(device)
            case _, (Storage() as storage, int(offset), tuple(shape), tuple(strides), *_) if (
                name in serialization.REBUILD_VIEW
            ):
                _require_within(storage, offset, shape, strides)
        return _Instance(name)

    def _persistent(self, record: Any, position: int) -> Any:
        match record:
            case ("storage", _Global(kind), str(key), str(device), int(count), *view) if count >= 0:
                if not kind.startswith("torch."):
                    raise ValueError(f"{kind} is no type of storage")
                if view == [None]:
                    self._found.empty_view_fields.append(self._closed_at - 1)
                elif view:
                    self._found.has_storage_views = True
                self._found.devices.add(device)
                storage = Storage(count, serialization.storage_item_size(kind))
                if self._found.storages.setdefault(key, storage).nbytes != storage.nbytes:
                    raise ValueError(f"it gives the tensor data {key!r} two sizes")
                return storage
            case ("storage", *_):
                raise ValueError("a reference to tensor data is malformed")
            case ("module", *_):
                self._found.source_records.append((self._opened_at, position))
        return _Instance("")


def _of_type(target: Any, types: tuple[type, ...]) -> Any:
    if not isinstance(target, types):
        raise TypeError(f"it tries to change a {type(target).__name__} as if it were something else")
    return target


def _require_within(storage: Storage, offset: int, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> None:
    """Torch would grow the storage of a pre-zip file to fit, and leave the new part uninitialised."""
    if not all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is malformed")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= storage.count:
        raise ValueError(f"a tensor of shape {shape} reaches beyond its {storage.count:,} stored values")

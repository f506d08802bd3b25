"""Scan a checkpoint's pickle from its opcodes alone: nothing in it is imported, built or called."""

import pickletools
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import IO, Any

import torch

# Torch's safe loader renames Python 2 modules by these tables, and has no public list of what it accepts by default.
from torch._utils import IMPORT_MAPPING, NAME_MAPPING
from torch._weights_only_unpickler import _get_allowed_globals

from lightning_devguard.checkpoint.loading.formats import DamageError, Format
from lightning_devguard.findings import format_error

# What zipfile and pickletools raise on corrupt bytes.
PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError)
_PUTS = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"})
_GETS = frozenset({"GET", "BINGET", "LONG_BINGET"})


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(frozen=True)
class _Instance:
    name: str


@dataclass
class PickleScan:
    """What a pickle names and how it uses each name. `literal` is its dicts, strings and numbers."""

    literal: Any = None
    protocol: int = 0
    names: set[str] = field(default_factory=set)
    dict_classes: set[str] = field(default_factory=set)
    list_classes: set[str] = field(default_factory=set)
    tensor_classes: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    storage_bytes: dict[str, int] = field(default_factory=dict)
    # Where a pre-zip file wraps a module's class in its source code: the offsets of the MARK and the BINPERSID.
    source_records: list[tuple[int, int]] = field(default_factory=list)
    end: int = 0

    @property
    def refused(self) -> list[str]:
        """The names that `weights_only=True` refuses in a process that has allowed nothing extra."""
        return sorted(self.names - _get_allowed_globals().keys())


def has_checksums(archive: zipfile.ZipFile) -> bool:
    """Whether the archive has CRCs. After `torch.serialization.set_crc32_options(False)` they are all zero."""
    return any(record.CRC for record in archive.infolist())


def scan_pickle(stream: IO[bytes], format: Format, path: str) -> PickleScan:
    """Scan the main pickle of a file that `torch.save` wrote. A pickle that cannot be parsed is damaged."""
    stream.seek(0)
    try:
        if format is Format.PRE_ZIP:
            _magic, _version, _system, main, _storage_keys = (scan_opcodes(stream) for _ in range(5))
            main.end = stream.tell()
            return main
        with zipfile.ZipFile(stream) as archive:
            record = next(info for info in archive.infolist() if info.filename.partition("/")[2] == "data.pkl")
            if not has_checksums(archive):
                del record.CRC
            return scan_opcodes(archive.read(record))
    except PARSE_ERRORS as error:
        raise DamageError(path, f"is truncated or damaged: its pickle cannot be read ({format_error(error)})") from None


def scan_opcodes(source: IO[bytes] | bytes) -> PickleScan:
    """Scan one bare pickle."""
    found = PickleScan()
    stack: list[Any] = []
    marks: list[tuple[int, int]] = []
    memo: dict[Any, Any] = {}
    opened_at = 0
    for op, argument, position in pickletools.genops(source):
        if op.name in _PUTS:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif op.name in _GETS:
            stack.append(memo[argument])
        elif op.name == "MARK":
            marks.append((len(stack), position or 0))
        elif op.name == "PROTO":
            found.protocol = argument or 0
        else:
            cut = len(stack) - len(op.stack_before)
            if pickletools.markobject in op.stack_before:
                depth, opened_at = marks.pop()
                cut = depth - op.stack_before.index(pickletools.markobject)
            operands = stack[cut:]
            del stack[cut:]
            if op.name == "BINPERSID":
                _note_persistent(found, operands[0], (opened_at, position or 0))
            stack.extend([_result(found, op.name, argument, operands)] * len(op.stack_after))
    return found


def _result(found: PickleScan, op: str, argument: Any, operands: list[Any]) -> Any:
    """What an opcode leaves on the stack, as far as the scan needs to know."""
    if op in ("GLOBAL", "STACK_GLOBAL", "INST"):
        module, name = operands if op == "STACK_GLOBAL" else argument.split(" ", 1)
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        found.names.add(f"{module}.{name}")
        return _Global(f"{module}.{name}")
    if op in ("REDUCE", "NEWOBJ") and isinstance(operands[0], _Global):
        return _call(found, operands[0].name, operands[1])
    if op in ("SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD", "DUP"):
        target, *items = operands
        if isinstance(target, _Instance) and op.startswith(("SETITEM", "APPEND")):
            (found.dict_classes if op.startswith("SETITEM") else found.list_classes).add(target.name)
        elif isinstance(target, dict) and op.startswith("SETITEM"):
            target.update(pair for pair in zip(items[::2], items[1::2], strict=True) if isinstance(pair[0], str))
        return target
    if "TUPLE" in op:
        return tuple(operands)
    if op == "STOP":
        found.literal = operands[0]
    return {} if op == "EMPTY_DICT" else argument


def _call(found: PickleScan, name: str, arguments: Any) -> Any:
    match name, arguments:
        case "collections.OrderedDict", _:
            return {}
        case "builtins.getattr", (_Global(owner), str(attribute)):
            found.names.add(f"{owner}.{attribute}")
            return _Global(f"{owner}.{attribute}")
        case "torch._tensor._rebuild_from_type_v2", (function, _Global(subclass), inner, _):
            found.tensor_classes.add(subclass)
            _call(found, getattr(function, "name", ""), inner)
        case _, (_, _, str(device), _) if name.startswith("torch._utils._rebuild_device_tensor"):
            found.devices.add(device)
    return _Instance(name)


def _note_persistent(found: PickleScan, record: Any, span: tuple[int, int]) -> None:
    match record:
        case ("storage", _Global(kind), str(key), str(device), int(count), *_):
            found.devices.add(device)
            kind = kind.rpartition(".")[2]
            width = 1 if kind == "UntypedStorage" else torch.serialization.StorageType(kind).dtype.itemsize
            found.storage_bytes[key] = count * width
        case ("module", *_):
            found.source_records.append(span)

"""Read any checkpoint onto the CPU, running nothing from it unless told to."""

import contextlib
import pickle
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_devguard.compat.serialization import LOAD_SKIPS_DATA, REBUILD_FROM_VALUES
from lightning_devguard.files import hub, integrity, pre_zip, sharded
from lightning_devguard.files.filesystem import open_file, translate_io_errors
from lightning_devguard.files.formats import SHARD_INDEX, DamageError, Format, identify, identify_stream
from lightning_devguard.files.limits import LimitError, limited_recursion
from lightning_devguard.files.manifest import CheckpointError, Manifest
from lightning_devguard.files.pickle_scan import PickleScan, scan_pickle
from lightning_devguard.files.placeholders import PlaceholderFactory, contents
from lightning_devguard.files.safetensors_header import meta_tensors
from lightning_devguard.findings import format_error

_TRUST = "if you trust the file to run code, pass weights_only=False to load_model or --trust to convert."
# Torch keeps one list of allowed classes for the whole process.
_ALLOW_LIST = threading.Lock()
# The opcodes that picklers write in protocols 2 and 3, and that the safe loader does not know.
_WRITTEN_BUT_REFUSED = b"".join(
    [pickle.POP, pickle.POP_MARK, pickle.INT, pickle.LONG4, pickle.BINSTRING, pickle.BINBYTES, pickle.SHORT_BINBYTES]
)


class NeedsTrustError(CheckpointError):
    """The file is whole, but the safe loader cannot read it even with placeholders."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, _TRUST)


@dataclass(frozen=True)
class FileContents:
    """A file's content, with what its pickles say of devices and classes. A Hugging Face folder has a `layout`."""

    content: Any
    format: Format
    scans: list[PickleScan]
    layout: hub.Layout | None = None

    @property
    def devices(self) -> list[str]:
        return sorted({device for scan in self.scans for device in scan.devices})


def read(path: str, *, weights_only: bool = True) -> FileContents:
    """Check `path` for damage and load it. With `weights_only`, unknown objects come back as placeholders."""
    format = None
    try:
        format = identify(path)
        checked = integrity.check(path, format)
        return _read(path, format, checked, weights_only=weights_only, metadata_only=False)
    except LimitError:
        if weights_only or format in (Format.HUB, Format.SAFETENSORS):
            raise
    return _read_without_limits(path)


def read_metadata(path: str, format: Format, checked: integrity.Checked | None = None) -> FileContents:
    """Load all but the tensor data. The tensors have their shapes and dtypes; their values mean nothing."""
    return _read(path, format, checked or integrity.Checked(), weights_only=True, metadata_only=True)


def read_weights(path: str, checked: integrity.Checked) -> dict[str, torch.Tensor]:
    """The tensors in an intact Lightning checkpoint's `state_dict`. Empty if reading them would run its code."""
    try:
        content = contents(_read(path, Format.ZIP, checked, weights_only=True, metadata_only=False).content)
    except NeedsTrustError:
        return {}
    if not isinstance(state := contents(content.get("state_dict", {})), dict):
        raise DamageError(path, f"is damaged: its state_dict is a {type(state).__name__}")
    return {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def manifest_of(content: Any, path: str) -> Manifest | None:
    """`Manifest.of`, with the file's name in its error."""
    try:
        return Manifest.of(content)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error.cause}", error.fix) from None


def _read(
    path: str, format: Format, checked: integrity.Checked, *, weights_only: bool, metadata_only: bool
) -> FileContents:
    scans = []

    def load(name: str, stream: IO[bytes]) -> Any:
        inner = identify_stream(stream, name)
        scans.append(scan := checked.scans.get(name) or scan_pickle(stream, inner, name))
        manifest_of(scan.literal, path)
        stream.seek(0)
        if not weights_only:
            return _load_trusted(stream, name)
        if inner is Format.TORCHSCRIPT:
            raise NeedsTrustError(f"{name} is a TorchScript archive, which is code as well as weights.")
        # For a sharded folder's metadata only small non-tensor values are loaded, so their data is kept.
        return _load_safely(stream, scan, name, metadata_only=metadata_only and format is not Format.SHARDED)

    def load_file(name: str, inner: Format | None = None) -> Any:
        with open_file(name) as stream:
            if (inner or identify_stream(stream, name)) is Format.SAFETENSORS:
                return _load_safetensors(stream, name, metadata_only)
            return load(name, stream)

    with translate_io_errors(path):
        if format is Format.SHARDED:
            return FileContents(sharded.join(path.rstrip("/"), load, metadata_only=metadata_only), format, scans)
        if format is Format.HUB:
            layout = hub.find_layout(path)
            return FileContents(_joined(layout, load_file), format, scans, layout)
        return FileContents(load_file(path, format), format, scans)


def _joined(layout: hub.Layout, load_file: Callable[[str], Any]) -> Any:
    """The weights of all the shards. Where two hold one key, the index decides."""
    if len(layout.files) == 1:
        return load_file(layout.files[0])
    state: dict[str, Any] = {}
    for path in layout.files:
        if not isinstance(shard := contents(load_file(path)), dict):
            raise DamageError(path, "is not a shard: it holds no named weights")
        if not layout.promised and (repeated := state.keys() & shard.keys()):
            raise DamageError(layout.folder, f"has {repeated.pop()} in two shards, and no index to say which is right")
        state = shard | state | {key: shard[key] for key in layout.promised.get(path, ())}
    return state


def _read_without_limits(path: str) -> FileContents:
    """Leave a trusted file to torch. The check for damage needs the scan that the limits stopped."""
    fs, inner = fsspec.url_to_fs(path)
    with translate_io_errors(path):
        if fs.exists(f"{inner}/{SHARD_INDEX}"):
            content = sharded.join(path.rstrip("/"), lambda name, data: _load_trusted(data, name), trusted=True)
            return FileContents(content, Format.SHARDED, [])
        with open_file(path) as stream:
            return FileContents(_load_trusted(stream, path), Format.ZIP, [])


def _load_trusted(stream: IO[bytes], path: str) -> Any:
    try:
        return torch.load(stream, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"{path} needs code that is not here: {format_error(error)}.",
            "install or import it, or keep to the default safe loading, which reads the weights without it.",
        ) from error


def _load_safely(stream: IO[bytes], scan: PickleScan, path: str, *, metadata_only: bool) -> Any:
    if scan.protocol not in (2, 3):
        raise NeedsTrustError(f"{path} uses pickle protocol {scan.protocol}; torch's safe loader reads protocol 2.")
    metadata_only = metadata_only and LOAD_SKIPS_DATA and scan.names.isdisjoint(REBUILD_FROM_VALUES)
    if scan.storage_order is not None:
        stream = pre_zip.repacked(stream, scan, with_data=not metadata_only)
    with _ALLOW_LIST:
        factory = PlaceholderFactory(scan, sorted(set(scan.refused) - _allowed_by_user()))
        skipping = torch.serialization.skip_data() if metadata_only else contextlib.nullcontext()
        try:
            with torch.serialization.safe_globals([*factory.safe_globals(), pre_zip.class_in_record]), skipping:
                content = torch.load(stream, map_location="cpu", weights_only=True)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _why_not_loaded(error, scan, path) from None
    with limited_recursion(path):
        return factory.rebuild(content)


def _allowed_by_user() -> set[str]:
    """The classes in torch's list of allowed ones. They are built for real, and must stay allowed afterwards."""
    allowed = torch.serialization.get_safe_globals()
    return {item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}" for item in allowed}


def _why_not_loaded(error: Exception, scan: PickleScan, path: str) -> Exception:
    """Trust helps only with a class or an opcode that the safe loader refuses. Any other failure is the file's."""
    if "allocate memory" in str(error):
        return MemoryError()
    # Torch buries the reason in paragraphs of advice.
    reason = re.search(r"(Trying to|Can only|Only persistent|Unsupported) .*?(?=\.?$)", str(error), re.MULTILINE)
    cause = (reason[0] if reason else format_error(error))[:200]
    operand = re.fullmatch(r"Unsupported operand (\d+)", cause)
    if scan.refused or scan.has_storage_views or (operand and int(operand[1]) in _WRITTEN_BUT_REFUSED):
        return NeedsTrustError(f"{path} cannot be read without running code from it ({cause}).")
    return DamageError(path, f"is damaged: torch cannot load it ({cause})")


def _load_safetensors(stream: IO[bytes], path: str, metadata_only: bool) -> dict[str, torch.Tensor]:
    if metadata_only:
        return meta_tensors(stream, path)
    fs, inner = fsspec.url_to_fs(path)
    if isinstance(fs, LocalFileSystem):
        return safetensors.torch.load_file(inner)
    stream.seek(0)
    return safetensors.torch.load(stream.read())

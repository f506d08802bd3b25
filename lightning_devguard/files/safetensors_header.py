"""Read and check a safetensors header.

`safetensors.safe_open` reads only local files, and does not say which tensor is damaged or where its bytes lie.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import IO, Any

import torch

from lightning_devguard.files import limits
from lightning_devguard.files.formats import DamageError, require_length
from lightning_devguard.files.manifest import CheckpointError

_KINDS = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint", "C": "complex"}
_DTYPE = re.compile(r"BOOL|(?P<kind>BF|F|I|U|C)(?P<bits>\d{1,3})(?P<layout>_\w+)?")
_MAX_DIMENSIONS = 64


@dataclass(frozen=True)
class Entry:
    """One tensor. `start` and `end` count from the end of the header."""

    dtype: str
    shape: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    size: int
    tensors: dict[str, Entry]
    metadata: dict[str, str]


def parse_json(text: bytes, what: str, path: str) -> dict[str, Any]:
    """The object in `text`, which `what` names in an error."""
    limits.require_at_most(len(text), limits.MAX_INDEX_BYTES, f"bytes of {what}", path)
    limits.require_at_most(text.count(b","), limits.MAX_VALUES, f"values in its {what}", path)
    try:
        with limits.limited_recursion(path):
            content = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError):
        content = None
    if not isinstance(content, dict):
        raise DamageError(path, f"is damaged: its {what} is not a JSON object")
    return content


def read_header(stream: IO[bytes], path: str) -> Header:
    """The file's header. Raises unless the tensors' data fills the rest of the file exactly."""
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    size = 8 + length
    require_length(stream, size, path)
    content = parse_json(stream.read(min(length, limits.MAX_INDEX_BYTES + 1)), "safetensors header", path)
    metadata = content.pop("__metadata__", None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())):
        raise DamageError(path, "is damaged: the metadata in its header is not text")
    limits.require_at_most(len(content), limits.MAX_ENTRIES, "tensors", path)
    header = Header(size, {key: _entry(key, fields, path) for key, fields in content.items()}, metadata)
    _require_no_gaps(header, stream, path)
    return header


def _require_no_gaps(header: Header, stream: IO[bytes], path: str) -> None:
    position = 0
    for start, end, key in sorted((entry.start, entry.end, key) for key, entry in header.tensors.items()):
        if start != position:
            raise DamageError(path, f"is damaged: the data of {key} does not start where that before it ends")
        position = end
    expected = header.size + position
    if excess := require_length(stream, expected, path) - expected:
        raise DamageError(path, f"is damaged: it has {excess:,} bytes that belong to no tensor")


def _entry(key: str, fields: Any, path: str) -> Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if (
            (dtype := _DTYPE.fullmatch(code))
            and len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
        ):
            needed = math.prod(shape) * int(dtype["bits"] or 8) // 8
            if needed != end - start:
                raise DamageError(
                    path, f"is damaged: {key} needs {needed:,} bytes for its shape, and has {end - start:,}"
                )
            return Entry(code, shape, start, end)
    raise DamageError(path, f"is damaged: the entry for {key} in its header is malformed")


def meta_tensors(stream: IO[bytes], path: str) -> dict[str, torch.Tensor]:
    """The file's tensors, without their data."""
    return {
        key: torch.empty(entry.shape, dtype=_dtype(entry.dtype, path), device="meta")
        for key, entry in read_header(stream, path).tensors.items()
    }


def _dtype(code: str, path: str) -> torch.dtype:
    name = re.sub(r"^(BF|F|I|U|C)(?=\d)", lambda kind: _KINDS[kind[0]], code).lower()
    for suffix in ("", "fn", "fnu", "_e2m1fn_x2"):
        if isinstance(dtype := getattr(torch, name + suffix, None), torch.dtype):
            return dtype
    raise CheckpointError(f"{path} holds tensors of the type {code}, which torch {torch.__version__} does not have.")

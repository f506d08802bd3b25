"""Join the folder that FSDP and ModelParallelStrategy save into one checkpoint.

`torch.distributed.checkpoint.load` unpickles the index and every value that is no tensor without restriction, so only
its index classes are used here.
"""

import io
import math
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

import torch

from lightning_devguard.compat.lightning import SHARDED_REST
from lightning_devguard.files.filesystem import exists, open_file
from lightning_devguard.files.formats import SHARD_INDEX, DamageError, require_length
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.pickle_scan import as_damage, scan_opcodes
from lightning_devguard.findings import format_error

# Loads one `torch.save` stream, given the path of the file that holds it.
_Load = Callable[[str, IO[bytes]], Any]
_INDEX_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Tensor|Bytes|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch:Size|torch\.serialization:_get_layout"
)


class _IndexReader(pickle.Unpickler):
    """The index is in a pickle protocol that torch's safe loader does not read, and names a few known classes."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or _INDEX_CLASSES.fullmatch(f"{module}:{name}"):
            return super().find_class(module, name)
        raise CheckpointError(f"it names {module}.{name}, which no shard index needs; that was not run")


def _index(folder: str, *, trusted: bool = False) -> Any:
    path = f"{folder}/{SHARD_INDEX}"
    with open_file(path) as stream:
        with as_damage(path):
            scan_opcodes(stream, None if trusted else path)
        stream.seek(0)
        try:
            index = _IndexReader(stream).load()
            _require_inside(index)
            _require_complete(index)
        except Exception as error:
            raise DamageError(path, f"is damaged ({format_error(error)})") from None
    return index


def _require_inside(index: Any) -> None:
    for item, place in index.storage_data.items():
        if ".." in PurePath(place.relative_path).parts or min(place.offset, place.length) < 0:
            raise ValueError(f"it looks for {item.fqn} outside the folder's files")


def _require_complete(index: Any) -> None:
    """A part of a tensor that no piece covers would be left uninitialised."""
    covered: Counter[str] = Counter()
    sizes = {
        (key, tuple(chunk.offsets)): math.prod(chunk.sizes)
        for key, entry in index.state_dict_metadata.items()
        for chunk in getattr(entry, "chunks", ())
    }
    for item in index.storage_data:
        covered[item.fqn] += sizes.get((item.fqn, tuple(item.offset or ())), 1)
    for key, entry in index.state_dict_metadata.items():
        if covered[key] < math.prod(getattr(entry, "size", ())):
            raise ValueError(f"it has no place for a part of {key}")


def _piece(folder: str, place: Any) -> tuple[str, IO[bytes]]:
    path = f"{folder}/{place.relative_path}"
    if not exists(path):
        raise DamageError(folder, f"is incomplete: the shard {place.relative_path} is missing")
    with open_file(path) as stream:
        require_length(stream, place.offset + place.length, path)
        stream.seek(place.offset)
        return path, io.BytesIO(stream.read(place.length))


def pieces(folder: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Each `torch.save` stream in the folder, one at a time, with the file that holds it."""
    for place in _index(folder).storage_data.values():
        yield _piece(folder, place)
    if exists(path := f"{folder}/{SHARDED_REST}"):
        with open_file(path) as stream:
            yield path, stream


def join(folder: str, load: _Load, *, metadata_only: bool = False, trusted: bool = False) -> dict[str, Any]:
    """The checkpoint as one process would have saved it. With `metadata_only` the tensors have no data.

    The index of a `trusted` folder may be beyond the limits.
    """
    index = _index(folder, trusted=trusted)
    values = _empty_tensors(index, "meta" if metadata_only else "cpu")
    if not metadata_only:
        _fill_tensors(values, index, folder, load)
    for item, place in index.storage_data.items():
        if item.fqn not in values:
            values[item.fqn] = load(*_piece(folder, place))
    checkpoint = _nested(values, index)
    if exists(path := f"{folder}/{SHARDED_REST}"):
        with open_file(path) as stream:
            checkpoint.update(load(path, stream))
    return _for_trainer(checkpoint) if "pytorch-lightning_version" in checkpoint else checkpoint


def _empty_tensors(index: Any, device: str) -> dict[str, Any]:
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device=device)
        for key, entry in index.state_dict_metadata.items()
        if hasattr(entry, "size")
    }


def _fill_tensors(tensors: dict[str, torch.Tensor], index: Any, folder: str, load: _Load) -> None:
    filled: Counter[str] = Counter()
    for item, place in index.storage_data.items():
        if item.fqn in tensors:
            chunk = load(*_piece(folder, place)).detach()
            window = tuple(slice(start, start + size) for start, size in zip(item.offset, chunk.shape, strict=True))
            tensors[item.fqn][window] = chunk
            filled[item.fqn] += chunk.numel()
    for key, count in filled.items():
        if count < tensors[key].numel():
            raise DamageError(folder, f"is damaged: the pieces of {key} are smaller than its index says")


def _nested(values: dict[str, Any], index: Any) -> dict[str, Any]:
    """Put each value back at the path that the index records for its flat key."""
    nested: dict[Any, Any] = {}
    for key in index.state_dict_metadata:
        *parents, last = (index.planner_data or {}).get(key, (key,))
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = values[key]
    return _with_lists(nested)


def _with_lists(node: Any) -> Any:
    """The index spells dict keys as strings and list positions as integers."""
    if type(node) is not dict:
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}


def _for_trainer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "state_dict" not in checkpoint and "model" in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")
    optimizers: list[Any] = []
    while (key := f"optimizer_{len(optimizers)}") in checkpoint:
        optimizers.append(_numbered(checkpoint.pop(key)))
    return {**checkpoint, "optimizer_states": optimizers} if optimizers else checkpoint


def _numbered(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Sharded optimizer state is keyed by parameter name; a plain optimizer needs it keyed by position."""
    groups = optimizer["param_groups"]
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group["params"])}
    state = optimizer.get("state", {})
    return {
        "state": {number: state[str(name)] for name, number in numbers.items() if str(name) in state},
        "param_groups": [{**group, "params": [numbers[name] for name in group["params"]]} for group in groups],
    }

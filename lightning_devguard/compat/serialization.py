"""The private torch names behind a checkpoint file. `tests/test_compat_serialization.py` pins each one."""

import functools
import operator
from collections.abc import Set
from typing import IO, Any

import torch
from torch import Tensor

# Before torch 2.7, `skip_data` concerns saving only, and a load under it raises.
LOAD_SKIPS_DATA = torch.__version__ >= "2.7"
# The functions by which a pickle rebuilds a tensor: a view of a storage, a subclass, or one that has no storage.
REBUILD_VIEW = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
REBUILD_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
REBUILD_ON_DEVICE = "torch._utils._rebuild_device_tensor"
# These look at the values of what they rebuild, so they fail where the data was skipped.
REBUILD_FROM_VALUES = frozenset(
    f"torch._utils._rebuild_{kind}" for kind in ("sparse_tensor", "nested_tensor", "qtensor")
)
# The keys of spectral norm's two vectors under `torch.nn.utils.parametrize`.
SPECTRAL_VECTORS = ("0._u", "0._v")
# The class that the file format names for each dtype. A tensor whose dtype is not here is left to torch's own pickling.
STORAGE_CLASSES = {
    dtype: getattr(torch, name)
    for dtype, name in getattr(torch.storage, "_dtype_to_storage_type_map", dict)().items()
    if not name.startswith("Q")  # quantised tensors have more arguments
}
# Equal for two storages that are the same memory.
storage_identity = operator.attrgetter("_cdata")


def tensor_rebuilder() -> Any:
    """The function that the file format names for a dense tensor."""
    return torch._utils._rebuild_tensor_v2


def zip_writer(stream: IO[bytes]) -> Any:
    """The writer behind `torch.save`, which itself cannot take a finished pickle. It writes checksums."""
    return torch._C.PyTorchFileWriter(stream, True)


def allowed_by_default() -> Set[str]:
    """The classes and functions that `weights_only=True` accepts. Torch has no public list."""
    return torch._weights_only_unpickler._get_allowed_globals().keys()


def python3_name(module: str, name: str) -> str:
    """The full name by which the safe loader knows a global. Pickle protocol 2 spells names as Python 2 did."""
    tables = torch._utils
    return ".".join(tables.NAME_MAPPING.get((module, name), (tables.IMPORT_MAPPING.get(module, module), name)))


@functools.lru_cache(maxsize=64)
def storage_item_size(name: str) -> int:
    """The bytes per value of a storage class such as `torch.FloatStorage`. Making one to ask it raises a warning."""
    name = name.rpartition(".")[2]
    return 1 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype.itemsize


def open_with_torchs_zip_reader(stream: IO[bytes]) -> None:
    """Raise `RuntimeError` where `torch.load` would reject the archive's index, without loading anything."""
    stream.seek(0)
    torch._C.PyTorchFileReader(stream)


def layer_versions(state: Any) -> dict[str, Any] | None:
    """What a state dict records for each module's path, such as the version of the layer's format."""
    metadata = getattr(state, "_metadata", None)
    is_sound = isinstance(metadata, dict) and all(isinstance(entry, dict) for entry in metadata.values())
    return metadata if is_sound else None


def set_layer_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def weight_norm(magnitude: Tensor, direction: Tensor, dim: int) -> Tensor:
    """The fused kernel that both of torch's weight norms call. Public operators differ from it in the last bit."""
    return torch._weight_norm(direction, magnitude, dim)

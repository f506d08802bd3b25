"""Exact fingerprints of tensors, computed where the tensors are."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_COLUMNS = 509  # odd, so that flipping every sign bit of a row cannot cancel in a wrapping sum


@dataclass(frozen=True)
class TensorChecksum:
    """`rounded` is the checksum after a cast to float32, which is what a float64 tensor becomes on loading."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int
    norm: float
    rounded: int | None = None

    def same(self, other: "TensorChecksum") -> bool:
        return (self.shape, self.dtype, self.checksum) == (other.shape, other.dtype, other.checksum)

    def matches(self, tensor: Tensor) -> bool:
        """Whether `tensor` holds exactly these values, in this dtype or another one."""
        if tuple(tensor.shape) != self.shape:
            return False
        if tensor.dtype != self.dtype:
            cast = tensor.detach().to(self.dtype)
            if _checksum(cast.to(tensor.dtype)) != _checksum(tensor):
                return False
            tensor = cast
        return _checksum(tensor) == self.checksum

    def matches_when_rounded(self, tensor: Tensor) -> bool:
        return tensor.dtype == torch.float32 and tuple(tensor.shape) == self.shape and _checksum(tensor) == self.rounded


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()


def _folded(tensor: Tensor) -> Tensor:
    """Row and column sums of the bytes as wrapping integers: exact on any device, and only they leave it."""
    flat = _dense(tensor).contiguous().view(-1)
    if flat.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    if not (split := len(raw) - len(raw) % (8 * _COLUMNS)):
        return raw
    table = raw[:split].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), raw[split:]])


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_folded(tensor).cpu().numpy().data)


def _on_host(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flat tensors, fetched together. Each transfer waits for the device, and a model has hundreds of tensors."""
    groups = defaultdict(list)
    for key, part in parts.items():
        groups[part.device, part.dtype].append(key)
    fetched: dict[str, Tensor] = {}
    for keys in groups.values():
        joined = torch.cat([parts[key] for key in keys]).cpu()
        fetched.update(zip(keys, joined.split([len(parts[key]) for key in keys]), strict=True))
    return fetched


def _checksums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    folded = _on_host({key: _folded(tensor) for key, tensor in tensors})
    return {key: zlib.crc32(part.numpy().data) for key, part in folded.items()}


def _norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    floats = {key: _dense(t) for key, t in tensors.items() if t.is_floating_point() and t.element_size() > 1}
    parts = _on_host({key: torch.linalg.vector_norm(values).view(1) for key, values in floats.items()})
    norms = {key: float(part) for key, part in parts.items()}
    overflowed = [key for key, norm in norms.items() if norm == math.inf and bool(floats[key].isfinite().all())]
    return norms | {key: torch.finfo(floats[key].dtype).max for key in overflowed}


def digests(tensors: Mapping[str, Tensor]) -> dict[str, TensorChecksum]:
    real = {key: tensor for key, tensor in tensors.items() if not tensor.is_meta}
    checksums, norms = _checksums(real.items()), _norms(real)
    rounded = _checksums((key, t.detach().float()) for key, t in real.items() if t.dtype == torch.float64)
    return {
        key: TensorChecksum(tuple(tensor.shape), tensor.dtype, checksums[key], norms.get(key, 0.0), rounded.get(key))
        for key, tensor in real.items()
    }


def changed_keys(before: Mapping[str, TensorChecksum], after: Mapping[str, TensorChecksum]) -> list[str]:
    keys = {**before, **after}
    return [key for key in keys if key not in before or key not in after or not before[key].same(after[key])]


def swapped_keys(
    trained: Mapping[str, TensorChecksum], validated: Mapping[str, TensorChecksum], after: Mapping[str, TensorChecksum]
) -> list[str]:
    """The tensors that had other values for the length of a validation, and got their own back at its end."""

    def restored(key: str) -> bool:
        # Swapping by interpolation, as schedule-free optimizers do, restores a tensor only up to rounding.
        drift, swing = abs(after[key].norm - trained[key].norm), abs(validated[key].norm - trained[key].norm)
        return after[key].same(trained[key]) or (drift < 1e-6 * trained[key].norm and drift < 0.01 * swing)

    common = trained.keys() & validated.keys() & after.keys()
    return [key for key in changed_keys(validated, after) if key in common and restored(key)]

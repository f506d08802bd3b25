"""Exact fingerprints of tensors, computed where the tensors are."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_COLUMNS = 509  # odd, so that flipping every sign bit of a row cannot cancel in a wrapping sum


@dataclass(frozen=True)
class Digest:
    """`rounded` is the checksum after a cast to float32, which is what a float64 tensor becomes on loading."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int
    norm: float
    rounded: int | None = None

    def same(self, other: "Digest") -> bool:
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


def _checksum(tensor: Tensor) -> int:
    """Row and column sums of the bytes as wrapping integers: exact on any device, and only they leave it."""
    flat = _dense(tensor).contiguous().view(-1)
    if flat.numel() == 0:
        return 0
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    split = len(raw) - len(raw) % (8 * _COLUMNS)
    if split:
        table = raw[:split].view(torch.int64).view(-1, _COLUMNS)
        sums = torch.cat([table.sum(0), table.sum(1)])
        raw = torch.cat([sums.view(torch.uint8), raw[split:]])
    return zlib.crc32(raw.cpu().numpy().tobytes())


def digest(tensor: Tensor) -> Digest:
    values = _dense(tensor)
    norm = float(torch.linalg.vector_norm(values)) if values.is_floating_point() and values.element_size() > 1 else 0.0
    if norm == float("inf") and bool(values.isfinite().all()):
        norm = torch.finfo(values.dtype).max
    rounded = _checksum(tensor.detach().float()) if tensor.dtype == torch.float64 else None
    return Digest(tuple(tensor.shape), tensor.dtype, _checksum(tensor), norm, rounded)


def digests(tensors: Mapping[str, Tensor]) -> dict[str, Digest]:
    return {key: digest(tensor) for key, tensor in tensors.items() if not tensor.is_meta}


def changed_keys(before: Mapping[str, Digest], after: Mapping[str, Digest]) -> list[str]:
    keys = {**before, **after}
    return [key for key in keys if key not in before or key not in after or not before[key].same(after[key])]


def swapped_keys(
    trained: Mapping[str, Digest], validated: Mapping[str, Digest], after: Mapping[str, Digest]
) -> list[str]:
    """The tensors that had other values for the length of a validation, and got their own back at its end."""

    def restored(key: str) -> bool:
        # Swapping by interpolation, as schedule-free optimizers do, restores a tensor only up to rounding.
        drift, swing = abs(after[key].norm - trained[key].norm), abs(validated[key].norm - trained[key].norm)
        return after[key].same(trained[key]) or (drift < 1e-6 * trained[key].norm and drift < 0.01 * swing)

    common = trained.keys() & validated.keys() & after.keys()
    return [key for key in changed_keys(validated, after) if key in common and restored(key)]

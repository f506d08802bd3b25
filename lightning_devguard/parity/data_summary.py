"""Is this the data that a file was validated on? Told from a few numbers about each field of the first samples."""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_devguard.state import tree
from lightning_devguard.vector.numbers import LAYER_WIDTH, sketch

SAMPLES = 32
# With fewer samples than this, the numbers would say too much about them.
_LEAST_SAMPLES = 16
_MOST_FIELDS = 16
# A cast to half precision, or another device's resizing, moves a field by less than this.
_SAME_WITHIN = 0.02
# The least correlation of each kind of pattern. The means say less about the samples, so they must agree better.
_LEAST_CORRELATION = {"pattern": 0.95, "means": 0.99}


class Relation(enum.Enum):
    SAME = "the same samples, prepared in the same way"
    CHANGED = "the same samples, with other labels or another preprocessing"
    OTHER = "other samples"
    UNKNOWN = "one side has no summary, or they have no field in common"


@dataclass(frozen=True)
class DataComparison:
    """`changed` has the fields that differ, and `kept` those that show the samples to be the same."""

    relation: Relation
    changed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    is_same_length: bool = False
    is_same_batch_size: bool = False


def summarize(batches: Iterable[Any], length: float) -> dict[str, Any] | None:
    """Plain data about the first samples of a dataloader that has `length` batches. None if there are too few."""
    rows, batch_size = _first_rows(batches)
    fields = {path: _field(torch.stack(kept[:SAMPLES])) for path, kept in rows.items() if _can_stack(kept[:SAMPLES])}
    if not fields:
        return None
    return {"fields": fields, "batch_size": batch_size, "batches": int(length) if math.isfinite(length) else None}


def _first_rows(batches: Iterable[Any]) -> tuple[dict[str, list[Tensor]], int]:
    """The rows of each field in as many batches as it takes, and the size of the first batch."""
    rows: dict[str, list[Tensor]] = {}
    sizes: list[int] = []
    for batch in batches:
        tensors = [(path, one) for path, one in tree.tensors(batch, "batch") if _has_rows(one)][:_MOST_FIELDS]
        for path, tensor in tensors:
            rows.setdefault(path, []).extend(tensor[:SAMPLES])
        sizes.append(len(tensors[0][1]) if tensors else 0)
        if sum(sizes) >= SAMPLES:
            break
    return rows, sizes[0] if sizes else 0


def _has_rows(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
    return is_dense and tensor.dim() > 0 and tensor.numel() > 0


def _can_stack(rows: list[Tensor]) -> bool:
    return len(rows) >= _LEAST_SAMPLES and len({row.shape for row in rows}) == 1


def _field(samples: Tensor) -> dict[str, Any]:
    """Two patterns tell these samples from others, whatever their scale.

    `pattern` is how their values differ from each other. `means` is how each one's mean differs from the one before,
    which stays the same when channels or columns are reordered, and when an image is flipped or resized.
    """
    values = samples.float().nan_to_num(0.0, 0.0, 0.0)
    whole = sketch([values], LAYER_WIDTH)
    means = values.reshape(len(values), -1).mean(1)
    spread = whole.norm / math.sqrt(values[0].numel())
    return {
        "shape": list(samples.shape),
        "norm": _rounded(whole.norm),
        "sums": [_rounded(value) for value in whole.sums],
        "pattern": None if _is_regular(values) else _pattern(values - values.mean(0), whole.norm),
        "means": None if _is_regular(means) else _pattern(means.diff(), spread),
    }


def _pattern(differences: Tensor, scale: float) -> list[float] | None:
    """None if the differences are so small beside `scale` that they may be rounding."""
    pattern = sketch([differences], LAYER_WIDTH)
    return [_rounded(value / pattern.norm) for value in pattern.sums] if pattern.norm > 1e-3 * scale else None


def _is_regular(values: Tensor) -> bool:
    """Labels that are sorted or that cycle, and running numbers, are the same in many a dataset."""
    if values[0].numel() > 1:
        return False
    flat = values.flatten()
    is_sorted = bool((flat.diff() >= 0).all())
    return is_sorted or any(torch.equal(flat[period:], flat[:-period]) for period in range(1, len(flat) * 3 // 4))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}") if math.isfinite(value) else 0.0


def compare(recorded: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> DataComparison:
    if not recorded or not now:
        return DataComparison(Relation.UNKNOWN)
    pairs = _common_fields(recorded["fields"], now["fields"])
    changed = tuple(path for path, pair in pairs.items() if not _is_same(*pair))
    telling = [path for path, pair in pairs.items() if _has_same_pattern(*pair)]
    kept = tuple(path for path in telling if path not in changed)
    relation = _relation(differs=bool(changed), has_same_samples=bool(telling))
    is_same_batch_size = recorded["batch_size"] == now["batch_size"]
    return DataComparison(relation, changed, kept, _may_be_as_long(recorded, now), is_same_batch_size)


def _common_fields(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The fields of which both sides have summarized the same number of samples."""
    both = [path for path in recorded if path in now]
    return {path: (recorded[path], now[path]) for path in both if recorded[path]["shape"][0] == now[path]["shape"][0]}


def _relation(*, differs: bool, has_same_samples: bool) -> Relation:
    if has_same_samples:
        return Relation.CHANGED if differs else Relation.SAME
    return Relation.OTHER if differs else Relation.UNKNOWN


def _is_same(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    gap = float(np.linalg.norm(np.subtract(a["sums"], b["sums"])))
    return bool(a["shape"] == b["shape"] and gap <= _SAME_WITHIN * max(a["norm"], b["norm"]))


def _has_same_pattern(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return any(_correlation(a.get(key), b.get(key)) > least for key, least in _LEAST_CORRELATION.items())


def _correlation(a: list[float] | None, b: list[float] | None) -> float:
    return float(np.dot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b))) if a and b else 0.0


def _may_be_as_long(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether both may have the same number of samples, given that a last batch can be short."""
    if a["batches"] is None or b["batches"] is None:
        return a["batches"] is b["batches"]
    fewest = max((side["batches"] - 1) * side["batch_size"] for side in (a, b))
    most = min(side["batches"] * side["batch_size"] for side in (a, b))
    return bool(fewest <= most)

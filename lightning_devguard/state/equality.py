"""Whether two values from two processes are the same. In doubt they differ, and an experiment decides."""

import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_devguard.state import modules, tree

_MOST_VALUES = 200_000
# Every generative model of transformers keeps this `hash()` of its settings, which differs from process to process.
_PROCESS_HASH = "._original_object_hash"


def _same_tensors(a: Tensor, b: Tensor, tolerance: float | None) -> bool:
    if a.shape != b.shape or a.is_floating_point() != b.is_floating_point():
        return False
    a = a.detach().to_dense()
    b = b.detach().to_dense()
    if not a.is_floating_point():
        return torch.equal(a, b)
    if a.dtype == b.dtype and torch.equal(a, b):
        return True
    epsilon = 0.0 if tolerance is None else max(1e-5, tolerance, torch.finfo(a.dtype).eps, torch.finfo(b.dtype).eps)
    a = a.double()
    b = b.double()
    finite = a.isfinite()
    if not torch.equal(finite, b.isfinite()):
        return False
    return bool((a - b).where(finite, 0).norm() <= epsilon * a.where(finite, 0).norm())


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    plain = [cell for cell in cells if not isinstance(cell, types.FunctionType)]
    return code.co_code, code.co_names, code.co_consts, function.__defaults__, plain


def _is_empty(value: Any) -> bool:
    """Whether it is a plain object that has no attributes yet, such as a scaler before its `fit`."""
    cls: Any = type(value)
    return cls.__new__ is object.__new__ and not hasattr(cls, "__slots__") and getattr(value, "__dict__", None) == {}


def _as_tensor(array: Tensor | np.ndarray) -> Tensor:
    return torch.tensor(array.copy()) if isinstance(array, np.ndarray) else array


def _same_arrays(a: Tensor | np.ndarray, b: Tensor | np.ndarray, tolerance: float | None) -> bool:
    if isinstance(a, np.ndarray) and a.dtype.kind != "f":
        return np.array_equal(a, b)
    return _same_tensors(_as_tensor(a), _as_tensor(b), tolerance)


def _same_objects(a: Any, b: Any, tolerance: float | None) -> bool:
    """For two leaves of one class."""
    if isinstance(a, types.FunctionType):
        return same(_function_parts(a), _function_parts(b), tolerance)
    if isinstance(a, types.MethodType):
        return a.__name__ == b.__name__ and same(a.__self__, b.__self__, tolerance)
    are_nan = a != a and b != b
    return bool(a == b or are_nan or (_is_empty(a) and _is_empty(b)))


def _same_leaves(a: Any, b: Any, tolerance: float | None) -> bool:
    if a is b:
        return True
    if isinstance(a, (Tensor, np.ndarray)) and isinstance(b, (Tensor, np.ndarray)):
        return _same_arrays(a, b, tolerance)
    if isinstance(a, nn.Module) and isinstance(b, nn.Module):
        return repr(a) == repr(b) and same(modules.saved_tensors(a), modules.saved_tensors(b), tolerance)
    return type(a) is type(b) and _same_objects(a, b, tolerance)


def same(a: Any, b: Any, tolerance: float | None = None) -> bool:
    """Compare in order, exactly, or with tensors up to a relative `tolerance` and the rounding of their dtypes."""
    if type(a) is type(b) and type(a) in (int, str, bool):
        return bool(a == b)
    try:
        left = tree.walk(a, "", budget=_MOST_VALUES)
        right = tree.walk(b, "", budget=_MOST_VALUES)
        if left.skipped or right.skipped or [path for path, _ in left.leaves] != [path for path, _ in right.leaves]:
            return False
        pairs = zip(left.leaves, right.leaves, strict=True)
        return all(path.endswith(_PROCESS_HASH) or _same_leaves(x, y, tolerance) for (path, x), (_, y) in pairs)
    except Exception:
        return False

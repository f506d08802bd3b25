"""What torch's own calls ask of their arguments, and do to the device and dtype of their result."""

import ast
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_devguard.placement.explain.frames import UNKNOWN, Frame, may_be_tensor, operands

TensorProperty = Literal["device", "dtype"]
_CPU = torch.device("cpu")
CASTS = {
    **{"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16},
    **{"long": torch.int64, "int": torch.int32, "short": torch.int16, "byte": torch.uint8, "bool": torch.bool},
}
CONVERSIONS = {"to", "type", "type_as", "cpu", "cuda", *CASTS}
# These do not return a tensor.
METADATA = {"shape", "size", "dim", "ndim", "numel", "device", "dtype", "item", "tolist", "len", "range", "isinstance"}
# These keep the device or dtype of their argument if it is a tensor or an array.
WRAPPERS = {"tensor", "as_tensor", "asarray", "from_numpy"}
_FLOAT_FACTORIES = {"zeros", "ones", "empty", "full", "eye", "rand", "randn", "linspace", "logspace", "Tensor"}
_FLOAT_FACTORIES |= {"hann_window", "hamming_window", "FloatTensor", "generate_square_subsequent_mask"}
_INTEGER_FACTORIES = {"arange", "randint", "randperm", "tril_indices", "triu_indices", "LongTensor"}
FACTORIES = WRAPPERS | _FLOAT_FACTORIES | _INTEGER_FACTORIES | {"DoubleTensor", "BoolTensor"}
_INTEGER_RESULTS = {"argmax", "argmin", "argsort", "nonzero", "multinomial", "bucketize"}
# Arguments that must be integer indices, boolean masks or on the CPU, by their position in `torch.name(...)`.
INDICES = {"cross_entropy_loss": 1, "nll_loss_nd": 1, "multi_margin_loss": 1, "embedding": 1, "embedding_bag": 1}
INDICES |= {"one_hot": 0, "bincount": 0, "take_along_dim": 1, "gather": 2, "scatter": 2, "scatter_add": 2}
INDICES |= {"index_select": 2, "index_add": 2}
MASKS = {"masked_fill": 1, "masked_select": 1, "where": 0}
ON_CPU = {"_pack_padded_sequence": 1, "tensor_split": 1}


def name_of(call: ast.expr | None) -> str:
    """The last word of what `call` calls."""
    function = getattr(call, "func", None)
    return str(getattr(function, "attr", getattr(function, "id", "")))


def argument(frame: Frame, positions: dict[str, int], keywords: tuple[str, ...]) -> ast.expr | None:
    """The argument that has a fixed role in the running call, if it has one."""
    call = frame.operation
    name = name_of(call).rstrip("_")
    if not isinstance(call, ast.Call) or name not in positions:
        return None
    receiver = operands(call)[0]
    is_method = isinstance(call.func, ast.Attribute) and may_be_tensor(frame.value(receiver))
    position = positions[name] + (is_method and name == "where")
    by_name = [keyword.value for keyword in call.keywords if keyword.arg in keywords]
    return next(iter(by_name or ([receiver] * is_method + call.args)[position:]), None)


def requested(call: ast.Call, frame: Frame, prop: TensorProperty) -> Any:
    """The device or dtype that `call` asks for: None if it asks for none, UNKNOWN if that cannot be read."""
    name = name_of(call)
    is_method = isinstance(call.func, ast.Attribute)
    if is_method and prop == "device" and name in ("cpu", "cuda"):
        return _CPU if name == "cpu" else UNKNOWN
    if is_method and prop == "dtype" and name in CASTS:
        return CASTS[name]
    nodes = [keyword.value for keyword in call.keywords if keyword.arg == prop]
    if is_method and name in ("to", "type", "type_as"):
        nodes += call.args
    for value in map(frame.value, nodes):  # the first relevant argument decides
        if value is UNKNOWN:
            return UNKNOWN
        if isinstance(value, Tensor):
            return getattr(value, prop)
        if prop == "dtype" and isinstance(value, torch.dtype):
            return value
        if prop == "device" and isinstance(value, (torch.device, str)):
            device = torch.device(value)
            return device if device.index is not None or device.type in ("cpu", "meta") else UNKNOWN
    return None


def default_for(name: str, prop: TensorProperty) -> Any:
    """The device or dtype that the torch call `name` returns by default, or None if its arguments decide."""
    if prop == "device":
        return _CPU if name in FACTORIES else None
    if name in _INTEGER_FACTORIES or name in _INTEGER_RESULTS:
        return torch.int64
    if name in _FLOAT_FACTORIES:
        return torch.get_default_dtype()
    return {"DoubleTensor": torch.float64, "BoolTensor": torch.bool}.get(name)

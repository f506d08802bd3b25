"""What torch's own calls ask of their arguments, and do to the device and dtype of their result."""

import ast
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_devguard.placement.explain.frames import UNKNOWN, Frame, may_be_tensor
from lightning_devguard.placement.explain.source import operands

TensorProperty = Literal["device", "dtype"]
_CPU = torch.device("cpu")
CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "byte": torch.uint8,
    "bool": torch.bool,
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


def is_method(call: ast.Call, frame: Frame) -> bool:
    """Whether `call` may be a tensor's method, as in `x.sum()`, and not a module's function, as in `torch.sum(x)`."""
    return isinstance(call.func, ast.Attribute) and may_be_tensor(frame.value(call.func.value))


def gives_array(call: ast.Call, frame: Frame) -> bool:
    receiver = frame.value(operands(call)[0])
    return name_of(call) == "numpy" or (isinstance(receiver, ModuleType) and receiver.__name__.startswith("numpy"))


def takes_device(call: ast.expr) -> bool:
    """Whether the call takes `device=` and `dtype=`. `from_numpy` and classes such as `FloatTensor` do not."""
    name = name_of(call)
    return name in FACTORIES - {"from_numpy"} and name.islower()


def argument(frame: Frame, positions: dict[str, int], keywords: tuple[str, ...]) -> ast.expr | None:
    """The argument that has a fixed role in the running call, if it has one."""
    call = frame.operation
    name = name_of(call).rstrip("_")
    if not isinstance(call, ast.Call) or name not in positions:
        return None
    if by_name := [keyword.value for keyword in call.keywords if keyword.arg in keywords]:
        return by_name[0]
    # The receiver of a method is the function's first argument, but for `x.where(condition, y)`.
    receiver = operands(call)[:1] if is_method(call, frame) and name != "where" else []
    return next(iter([*receiver, *call.args][positions[name] :]), None)


def requested(call: ast.Call, frame: Frame, prop: TensorProperty) -> Any:
    """The device or dtype that `call` asks for: None if it asks for none, UNKNOWN if that cannot be read."""
    method = name_of(call) if isinstance(call.func, ast.Attribute) else ""
    by_method: dict[str, Any] = CASTS if prop == "dtype" else {"cpu": _CPU, "cuda": UNKNOWN}
    if method in by_method:
        return by_method[method]
    nodes = [keyword.value for keyword in call.keywords if keyword.arg == prop]
    if method in ("to", "type", "type_as"):
        nodes += call.args
    meanings = (_meaning(frame.value(node), prop) for node in nodes)
    return next((meaning for meaning in meanings if meaning is not None), None)


def _meaning(value: Any, prop: TensorProperty) -> Any:
    """The device or dtype that an argument of `.to(...)` stands for. None if it is about something else."""
    if value is UNKNOWN:
        return UNKNOWN
    if isinstance(value, Tensor):
        return getattr(value, prop)
    if prop == "dtype":
        return value if isinstance(value, torch.dtype) else None
    if not isinstance(value, (torch.device, str)):
        return None
    if str(value).startswith("torch."):  # a tensor type by its name
        return UNKNOWN
    device = torch.device(value)
    return device if device.index is not None or device.type in ("cpu", "meta") else UNKNOWN


def default_for(call: ast.Call, frame: Frame, prop: TensorProperty) -> Any:
    """The device or dtype that the torch call returns by default, or None if its arguments decide."""
    name = name_of(call)
    if name in FACTORIES and is_method(call, frame):
        return None
    if prop == "device":
        return _CPU if name in FACTORIES else None
    if name in _INTEGER_FACTORIES or name in _INTEGER_RESULTS:
        return torch.int64
    if name in _FLOAT_FACTORIES:
        return torch.get_default_dtype()
    return {"DoubleTensor": torch.float64, "BoolTensor": torch.bool}.get(name)

"""Run an epoch's end hook in a replay, if all that it can do is average what the steps have collected.

Any other end hook stays silent, since such hooks often write files or publish results.
"""

from torch import nn

from lightning_devguard.state.shared_variables import names_used

_AVERAGES = frozenset({"mean", "nanmean", "average", "sum"})
_HARMLESS = _AVERAGES | {
    *("torch", "np", "numpy", "stack", "cat", "tensor", "as_tensor", "array", "float", "item", "detach", "cpu"),
    *("len", "list", "zip", "keys", "items", "values", "clear", "print", "log", "log_dict", "current_epoch"),
}


def _names_in_hook(model: nn.Module, hook: str) -> set[str]:
    """None for a closure, such as a decorator's, since that can call anything."""
    code = getattr(getattr(type(model), hook), "__code__", None)
    return set() if code is None or code.co_freevars else set(names_used(code))


def only_averages(model: nn.Module, stage: str) -> bool:
    """Whether the end hook uses nothing but the model's lists, dicts and numbers, and functions that average them."""
    collected = {name for name, value in vars(model).items() if isinstance(value, (list, dict, int, float))}
    # The start hook may make the list. Whatever else it names is used in every replay anyway.
    collected |= {name for name in _names_in_hook(model, f"on_{stage}_epoch_start") if not hasattr(model, name)}
    names = _names_in_hook(model, f"on_{stage}_epoch_end")
    return bool(names & _AVERAGES) and names <= _HARMLESS | collected

"""Is dropout still on in a model that is in eval mode?"""

import inspect
import linecache
import os
import traceback
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_devguard.findings import Finding
from lightning_devguard.parity.replay.target import Scope, Target
from lightning_devguard.state import modules
from lightning_devguard.state.ownership import is_users_frame

_NAMES = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "feature_dropout")
_DROPOUTS = {getattr(home, name) for home in (torch, functional) for name in _NAMES if hasattr(home, name)}


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, *names: str) -> Any:
    return args[position] if position < len(args) else next((kwargs[n] for n in names if n in kwargs), None)


def _drops(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is functional.scaled_dot_product_attention:
        return bool(_argument(args, kwargs, 4, "dropout_p"))
    return func in _DROPOUTS and bool(
        _argument(args, kwargs, 1, "p") and _argument(args, kwargs, 2, "training", "train")
    )


class _DropoutCalls(TorchFunctionMode):
    """Collects a finding for each line that drops activations on behalf of a layer in eval mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.findings: dict[tuple[str, int], Finding] = {}
        self._paths = modules.module_paths(model)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _drops(func, args, kwargs or {}):
            self._note(func, [frame for frame, _ in traceback.walk_stack(inspect.currentframe())])
        return func(*args, **(kwargs or {}))

    def _note(self, func: Any, frames: list[FrameType]) -> None:
        callers = [one for one in (frame.f_locals.get("self") for frame in frames) if isinstance(one, nn.Module)]
        owner = next((one for one in callers if id(one) in self._paths), None)
        if owner is None or owner.training:
            return  # a layer that a hook keeps in train mode has a finding of its own
        frame = next(filter(is_users_frame, frames))
        stray = callers[0] if callers[0] is not owner and callers[0].training else None
        finding = _finding(func, stray, self._paths[id(owner)] or "forward", frame)
        self.findings.setdefault((frame.f_code.co_filename, frame.f_lineno), finding)


def _finding(func: Any, stray: nn.Module | None, path: str, frame: FrameType) -> Finding:
    """`stray` is the dropout layer that made the call, if that is not one of the model's."""
    what = f"{func.__name__} does not look at the layer's mode"
    fix = "pass it training=self.training."
    if func is functional.scaled_dot_product_attention:
        fix = "pass it dropout_p=p if self.training else 0.0."
    elif stray is not None:
        what = f"the {type(stray).__name__} layer there is outside the module tree, where eval() misses it"
        fix = "create that layer in __init__, as an attribute or in an nn.ModuleList."
    file = frame.f_code.co_filename
    message = (
        f"Dropout stays on in eval mode in {path} ({os.path.basename(file)}, line {frame.f_lineno}): {what}. "
        "So the model gives one input another answer each time."
    )
    if "training=True" in linecache.getline(file, frame.f_lineno).replace(" ", ""):
        message += " That is right for Monte Carlo dropout; otherwise pass training=self.training."
        return Finding("note", "dropout-in-eval", path, message)
    return Finding("warning", "dropout-in-eval", path, message, fix)


def check_dropout(target: Target, scope: Scope) -> list[Finding]:
    """Replay, and name each line where dropout is on."""
    with _DropoutCalls(target.module) as calls:
        target.run((), scope)
    return list(calls.findings.values())

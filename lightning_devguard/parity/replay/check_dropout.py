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
from lightning_devguard.parity.replay.target import Target
from lightning_devguard.state import modules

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


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("torch.", "lightning_devguard."))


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
        if (owner := next((one for one in callers if id(one) in self._paths), None)) is None or owner.training:
            return  # a layer that a hook keeps in train mode has a finding of its own
        frame = next(frame for frame in frames if not _is_torchs(frame))
        file, line, path = frame.f_code.co_filename, frame.f_lineno, self._paths[id(owner)] or "forward"
        what, fix = f"{func.__name__} does not look at the layer's mode", "pass it training=self.training."
        if func is functional.scaled_dot_product_attention:
            fix = "pass it dropout_p=p if self.training else 0.0."
        elif callers[0] is not owner and callers[0].training:
            what = f"the {type(callers[0]).__name__} layer there is outside the module tree, where eval() misses it"
            fix = "create that layer in __init__, as an attribute or in an nn.ModuleList."
        message = (
            f"Dropout stays on in eval mode in {path} ({os.path.basename(file)}, line {line}): {what}. "
            "So the model gives one input another answer each time."
        )
        if "training=True" in linecache.getline(file, line).replace(" ", ""):
            fix = "nothing, if that is Monte Carlo dropout; else pass training=self.training."
            self.findings.setdefault((file, line), Finding("note", "dropout-in-eval", path, message, fix))
        else:
            self.findings.setdefault((file, line), Finding("warning", "dropout-in-eval", path, message, fix))


def check_dropout(target: Target) -> list[Finding]:
    """Replay one batch of each dataloader, and name each line where dropout is on."""
    with _DropoutCalls(target.module) as calls:
        target.run()
    return list(calls.findings.values())

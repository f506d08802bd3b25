"""Checked batches, portable checkpoints and proof that they reload: `Trainer(callbacks=[DeviceGuard()])`."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_devguard.callback import DeviceGuard
    from lightning_devguard.checkpoint.loading.latest import latest_checkpoint
    from lightning_devguard.checkpoint.loading.load import load_model
    from lightning_devguard.parity.compare import compare
    from lightning_devguard.parity.inputs.check import check_inputs
    from lightning_devguard.placement.explain import explain
    from lightning_devguard.rehearsal import rehearsal

__all__ = ["DeviceGuard", "check_inputs", "compare", "explain", "latest_checkpoint", "load_model", "rehearsal"]

# Each name is imported on first use, so that the command starts without waiting for Lightning.
_HOMES = {
    "DeviceGuard": "callback",
    "check_inputs": "parity.inputs.check",
    "compare": "parity.compare",
    "explain": "placement.explain",
    "latest_checkpoint": "checkpoint.loading.latest",
    "load_model": "checkpoint.loading.load",
    "rehearsal": "rehearsal",
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the `rehearsal` subpackage would bind it here and hide the function of the same name.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package

"""Checked batches, portable checkpoints and proof that they reload: `Trainer(callbacks=[DeviceGuard()])`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_devguard.callback import DeviceGuard
    from lightning_devguard.files.latest import latest_checkpoint
    from lightning_devguard.placement.explain.explain import explain
    from lightning_devguard.simulation import rehearsal
    from lightning_devguard.tools.compare import compare
    from lightning_devguard.tools.inputs.check import check_inputs
    from lightning_devguard.tools.loading.load_model import load_model
    from lightning_devguard.tools.verify_model import verify

__all__ = [
    "DeviceGuard",
    "check_inputs",
    "compare",
    "explain",
    "latest_checkpoint",
    "load_model",
    "rehearsal",
    "verify",
]

# Each name is imported on first use, so that the command starts without waiting for Lightning.
_HOMES = {
    "DeviceGuard": "callback",
    "check_inputs": "tools.inputs.check",
    "compare": "tools.compare",
    "explain": "placement.explain.explain",
    "latest_checkpoint": "files.latest",
    "load_model": "tools.loading.load_model",
    "verify": "tools.verify_model",
    "rehearsal": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

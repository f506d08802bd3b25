"""The simulated device as a Lightning accelerator."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from lightning_devguard.compat.lightning import NAMESPACES
from lightning_devguard.compat.patching import patched
from lightning_devguard.simulation.backend import register
from lightning_devguard.simulation.storage import NAME


class SimulatedAccelerator(  # type: ignore[misc]  # each base annotates its methods with its own Trainer
    lightning.pytorch.accelerators.Accelerator, pytorch_lightning.accelerators.Accelerator
):
    """Not a CPUAccelerator, so that code which tests for the CPU takes its accelerator path."""

    def setup_device(self, device: torch.device) -> None:
        register()

    def teardown(self) -> None:
        """The device holds nothing to release."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [register()]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return NAME


class _StrategyName(str):
    """The strategy's registered name, with a Strategy's `root_device` for code that runs outside a Trainer."""

    @property
    def root_device(self) -> torch.device:
        return register()


def trainer_arguments() -> dict[str, Any]:
    """Register the accelerator and strategy and return their names. A Strategy object would suit only one Trainer."""
    device = register()
    for package in map(importlib.import_module, NAMESPACES):
        package.accelerators.AcceleratorRegistry.register(NAME, SimulatedAccelerator, override=True)
        strategies = package.strategies
        strategies.StrategyRegistry.register(NAME, strategies.SingleDeviceStrategy, override=True, device=device)
    return {"accelerator": NAME, "strategy": _StrategyName(NAME), "devices": 1}


@contextlib.contextmanager
def as_lightnings_cuda() -> Iterator[None]:
    """Let a Trainer or Fabric that chooses CUDA by itself take the simulated device, which it would refuse by type."""
    with contextlib.ExitStack() as stack:
        for package in (*NAMESPACES, "lightning.fabric"):
            accelerator = importlib.import_module(f"{package}.accelerators").CUDAAccelerator
            stack.enter_context(patched(accelerator, "setup_device", SimulatedAccelerator.setup_device))
            stack.enter_context(patched(accelerator, "teardown", SimulatedAccelerator.teardown))
        on_gpu = property(lambda model: model.device.type == NAME)
        for package in NAMESPACES:
            stack.enter_context(patched(importlib.import_module(package).LightningModule, "on_gpu", on_gpu))
        yield

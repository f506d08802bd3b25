"""A simulated accelerator: the placement errors of a GPU, on a machine without one."""

from typing import Any

import torch

from lightning_devguard.findings import echo


def rehearsal() -> dict[str, Any]:
    """Trainer arguments that train on a simulated device, which refuses CPU tensors as a GPU does.

    Use it as `Trainer(**rehearsal())`. Where CUDA is available the arguments choose the real GPU instead, because the
    simulation would displace it for the rest of the process.

    Raises:
        RuntimeError: If this version of torch cannot simulate a device.
    """
    if torch.cuda.is_available():
        echo(
            "rehearsal(): using this machine's real GPU. To simulate one instead, set CUDA_VISIBLE_DEVICES to nothing."
        )
        return {"accelerator": "cuda", "devices": 1}
    # Imported here because it loads both Lightning packages.
    from lightning_devguard.simulation.accelerator import trainer_arguments

    return trainer_arguments()

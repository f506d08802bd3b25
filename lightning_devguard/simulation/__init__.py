"""A simulated accelerator: the placement errors of a GPU, on a machine without one."""

from typing import Any

import torch

from lightning_devguard.findings import echo


def rehearsal(cuda: bool = False) -> dict[str, Any]:
    """Trainer arguments that train on a simulated device, which refuses CPU tensors as a GPU does.

    Use it as `Trainer(**rehearsal())`. Where CUDA is available the arguments choose the real GPU instead, because the
    simulation would displace it for the rest of the process.

    Args:
        cuda: Let the simulated device also answer to the name "cuda", for the rest of the process: `.cuda()`,
            `device="cuda"`, `is_cuda` and `torch.cuda.is_available()`. Call it before any code that uses them.

    Raises:
        RuntimeError: If this version of torch cannot simulate a device.
    """
    if not isinstance(cuda, bool):
        raise TypeError(f"rehearsal expected `cuda` to be True or False, but got {cuda!r}.")
    # Imported here because they load both Lightning packages.
    from lightning_devguard.simulation import accelerator, cuda_name

    if torch.cuda.is_available() and not cuda_name.is_answering():
        echo(
            "rehearsal(): using this machine's real GPU. To simulate one instead, set CUDA_VISIBLE_DEVICES to nothing."
        )
        return {"accelerator": "cuda", "devices": 1}
    arguments = accelerator.trainer_arguments()
    cuda_name.explain_missing_cuda()
    if cuda:
        cuda_name.answer_to_cuda()
    # With any other accelerator, Lightning would warn that there is a GPU which is not used.
    return arguments | {"accelerator": "cuda"} if cuda_name.is_answering() else arguments

"""The random state of cuDNN's RNN dropout, which torch can reseed but can neither read nor set."""

import torch
from torch import nn

from lightning_devguard.findings import Finding, format_names


def cudnn_dropout(model: nn.Module, device: torch.device) -> Finding | None:
    """A note if a resumed `model` will draw other dropout masks than the unbroken run."""
    if device.type != "cuda" or not torch.backends.cudnn.enabled:
        return None
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.RNNBase))
    if not (names := [name for name, layer in layers if layer.dropout and layer.num_layers > 1]):
        return None
    message = (
        f"cuDNN keeps the random state of the dropout in {format_names(names)} to itself, "
        "so this run draws other masks there than an unbroken one."
    )
    fix = "for an exact resume, put nn.Dropout between RNNs of one layer, or set torch.backends.cudnn.enabled = False."
    return Finding("note", "cudnn-dropout", names[0], message, fix)

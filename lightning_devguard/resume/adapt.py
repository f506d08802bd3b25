"""Change a loaded checkpoint where it would crash or lose precision on this model and this device."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_devguard.compat.lightning import TRAINED_WEIGHTS_KEY
from lightning_devguard.files.keys import match_keys, rename_state
from lightning_devguard.findings import Finding
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# These only select an implementation, but loading the optimizer's state would override the code's values.
_KERNEL_FLAGS = ("capturable", "fused", "foreach")
_CANNOT_CAPTURE = ("cpu", "mps")


def adapt_weights(trainer: "Trainer", checkpoint: dict[str, Any]) -> list[Finding]:
    """Rename the saved weights to the model's keys, and make a 64-true model float64 before they are loaded."""
    model = trainer.lightning_module
    if trainer.precision == "64-true":
        # Lightning converts the model only after it has loaded the weights, which rounds them to float32.
        trainer.precision_plugin.convert_module(model)
    mapping = match_keys(checkpoint["state_dict"], model.state_dict())
    renamed = [(old, new) for old, new in mapping.items() if old != new]
    if not renamed:
        return []
    # With WeightAveraging the weights that are being trained lie under a key of their own.
    for key in checkpoint.keys() & {"state_dict", TRAINED_WEIGHTS_KEY}:
        checkpoint[key] = rename_state(checkpoint[key], mapping)
    old, new = renamed[0]
    message = f"{len(renamed)} weight name(s) differed by torch.compile or DataParallel: {old} was loaded into {new}."
    return [Finding("note", "keys-renamed", new, message)]


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _adapt_group(saved: dict[str, Any], own: dict[str, Any], device: torch.device) -> dict[str, str]:
    """Edit one saved parameter group to suit the code's `own`, and describe each option that changed."""
    changes = {}
    for flag in _KERNEL_FLAGS:
        if flag in own:
            wanted = False if flag == "capturable" and device.type in _CANNOT_CAPTURE else own[flag]
            if bool(saved.get(flag)) != bool(wanted):
                reason = "as in your code" if wanted == own[flag] else f"since the {device.type} cannot capture graphs"
                changes[flag] = f"was saved with {flag}={saved.get(flag)} and runs with {flag}={wanted}, {reason}"
            saved[flag] = wanted
    if isinstance(saved.get("lr"), Tensor) and not isinstance(own.get("lr"), Tensor):
        saved.update(map_plain(_as_number, saved))
        changes["lr"] = "was saved with a tensor for lr and runs with a number, as in your code"
    elif isinstance(own.get("lr"), Tensor) and "lr" in saved:
        saved["lr"] = torch.as_tensor(saved["lr"], dtype=own["lr"].dtype).to(own["lr"].device)
    return changes


def adapt_optimizers(trainer: "Trainer", checkpoint: dict[str, Any]) -> list[Finding]:
    """Replace the saved options that depend on the device, such as `fused`, with those in the user's code."""
    findings = []
    states = checkpoint.get("optimizer_states", ())
    for index, (optimizer, state) in enumerate(zip(trainer.optimizers, states, strict=False)):
        changes: dict[str, str] = {}
        for number, saved in enumerate(state.get("param_groups", ())):
            # Fine-tuning adds groups as it goes, so the file can have more than the new optimizer.
            own = optimizer.param_groups[number] if number < len(optimizer.param_groups) else optimizer.defaults
            changes |= _adapt_group(saved, own, trainer.strategy.root_device)
        if "lr" in changes:
            for config, saved in zip(trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", ()), strict=False):
                if config.scheduler.optimizer is optimizer:
                    saved.update(map_plain(_as_number, saved))
        findings += [
            Finding("note", "optimizer-adapted", f"optimizers[{index}].{name}", f"{type(optimizer).__name__} {change}.")
            for name, change in changes.items()
        ]
    return findings

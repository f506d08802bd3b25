"""Which parts of the model training has frozen or unfrozen. No `state_dict` holds that."""

from collections.abc import Mapping

from torch import nn

from lightning_devguard.files.keys import match_keys

# The switches of a module that freezing sets. A parameter has `requires_grad`.
_MODULE_FLAGS = ("training", "track_running_stats")


class FreezeFlags:
    """Remembers the model's flags as training starts. Each goes by its path, such as `head.weight.requires_grad`."""

    def __init__(self, model: nn.Module) -> None:
        owners: list[tuple[str, object, str]] = [(name, p, "requires_grad") for name, p in model.named_parameters()]
        for name, module in model.named_modules():
            owners += [(name, module, flag) for flag in _MODULE_FLAGS if isinstance(vars(module).get(flag), bool)]
        self._flags = [(name, owner, flag, getattr(owner, flag)) for name, owner, flag in owners]

    def changed(self, modes: Mapping[str, bool] | None = None) -> dict[str, bool]:
        """The flags that differ from the start. `modes` stands in for the modules' `training` during a validation."""
        found = {}
        for name, owner, flag, before in self._flags:
            now = modes.get(name, before) if modes is not None and flag == "training" else getattr(owner, flag)
            if now != before:
                found[f"{name}.{flag}"] = bool(now)
        return found

    def apply(self, changed: Mapping[str, bool]) -> None:
        """Repeat the changes of a saved run, whose model may have been wrapped in another way."""
        owners = {f"{name}.{flag}": (owner, flag) for name, owner, flag, _ in self._flags}
        paths = match_keys(changed, owners) | {path: path for path in changed if path in owners}
        for saved, own in paths.items():
            setattr(*owners[own], changed[saved])

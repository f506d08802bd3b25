"""Resume without the objects that `weights_only=True` refuses, or say which one the Trainer cannot do without."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_devguard.checkpoint.loading.placeholders import first_placeholder
from lightning_devguard.checkpoint.loading.read import NeedsTrustError, read
from lightning_devguard.checkpoint.manifest import CheckpointError
from lightning_devguard.compat.lightning import (
    AVERAGING_KEY,
    HYPERPARAMETER_KEYS,
    HYPERPARAMETER_TYPE_KEYS,
    NAMESPACES,
    TRAINED_WEIGHTS_KEY,
)
from lightning_devguard.findings import Finding
from lightning_devguard.state.tree import children

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_HYPERPARAMETERS = (*HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS)
_WEIGHTS = ("state_dict", TRAINED_WEIGHTS_KEY, AVERAGING_KEY, "callbacks", "loops")
_TRAINING = ("optimizer_states", "lr_schedulers")
_TRUST = "if you trust the file to run code, pass weights_only=False beside ckpt_path"


@dataclass(frozen=True)
class DroppedEntry:
    """A value that only code from the file could have built."""

    key: Any
    path: str
    class_name: str

    def finding(self) -> Finding:
        message = (
            f"{self.path} was left out: weights_only=True refuses {self.class_name}, and Lightning does not need it."
        )
        return Finding("note", "object-left-out", self.path, message)

    def error(self, file: object) -> CheckpointError:
        return CheckpointError(
            f"{file} cannot be restored without {self.path}, and weights_only=True refuses {self.class_name}.\n"
            f"  Fix: {_TRUST}, or allow the class with torch.serialization.add_safe_globals."
        )


def read_with_placeholders(path: str) -> dict[str, Any]:
    try:
        content = read(path).content
    except NeedsTrustError as error:
        raise CheckpointError(f"{error.args[0]}\n  Fix: {_TRUST}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a Lightning checkpoint.\n  Fix: load its weights with load_model.")
    return content


def _has_own_load_hook(trainer: "Trainer") -> bool:
    """Whether code other than Lightning's and the guard's gets to read the checkpoint."""
    owners = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
    modules = (owner.on_load_checkpoint.__module__ for owner in owners)
    return any(
        not module.startswith(tuple(f"{name}." for name in (*NAMESPACES, "lightning_devguard"))) for module in modules
    )


def _refused_entries(mapping: dict[Any, Any], name: str) -> Iterator[DroppedEntry]:
    for key, (suffix, value) in zip(list(mapping), list(children(mapping) or ()), strict=True):
        if found := first_placeholder(value, name + suffix) or first_placeholder(key, name):
            yield DroppedEntry(key, found[0], found[1].name)


def drop_placeholders(trainer: "Trainer", checkpoint: dict[str, Any], file: str) -> Iterator[DroppedEntry]:
    """Remove every placeholder from `checkpoint`, or raise if the Trainer would miss one."""
    needed = {*_WEIGHTS, type(trainer.precision_plugin).__qualname__}
    needed |= {type(getattr(trainer, "datamodule", None)).__qualname__, *(_TRAINING if trainer.training else ())}
    present = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
    for section in (*_HYPERPARAMETERS, "callbacks"):
        if isinstance(checkpoint.get(section), dict):
            for entry in _refused_entries(checkpoint[section], f'checkpoint["{section}"]'):
                if section == "callbacks" and entry.key in present:
                    raise entry.error(file)
                del checkpoint[section][entry.key]
                yield entry
    for entry in _refused_entries(checkpoint, "checkpoint"):
        if entry.key in needed or (entry.key not in (*_HYPERPARAMETERS, *_TRAINING) and _has_own_load_hook(trainer)):
            raise entry.error(file)
        del checkpoint[entry.key]
        yield entry


@contextlib.contextmanager
def explain_dropped_entries(trainer: "Trainer", dropped: list[DroppedEntry]) -> Iterator[None]:
    """Say what to do when the user's `on_load_checkpoint` asks for a value that was left out."""
    try:
        yield
    except KeyError as error:
        for entry in dropped:
            if error.args == (entry.key,):
                raise entry.error(trainer.ckpt_path) from error
        raise

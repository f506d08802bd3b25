"""Undo, in a checkpoint, the end hooks that Lightning calls when `max_steps` or `should_stop` cuts an epoch short."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_devguard.compat.lightning import is_sharded
from lightning_devguard.resume.owners import named_callbacks
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.modules import stored_tensors
from lightning_devguard.state.ownership import is_users
from lightning_devguard.state.tree import map_plain

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _copied(state: Any) -> Any:
    """Its containers and tensors only: a scheduler's state may name other live objects."""
    return map_plain(lambda value: value.detach().clone() if isinstance(value, Tensor) else value, state)


def _options(optimizer: Any) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


class BeforeEndHooks:
    """Copies what an epoch's end hooks may change."""

    def __init__(self, trainer: "Trainer") -> None:
        self._model = trainer.lightning_module
        with_hook = [one for one in named_callbacks(trainer).values() if is_users(one.on_train_epoch_end)]
        may_change_weights = (with_hook or is_users(self._model.on_train_epoch_end)) and not is_sharded(trainer)
        self._weights = WeightSnapshot(stored_tensors(self._model)) if may_change_weights else None
        self._schedulers = [_copied(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
        self._options = _copied([_options(optimizer) for optimizer in trainer.optimizers])
        # A checkpoint callback's state names its files, so it has to follow what the hook does to them.
        callbacks = [one for one in with_hook if one not in trainer.checkpoint_callbacks]
        states = {one.state_key: one.state_dict() for one in (*callbacks, *trainer.early_stopping_callbacks)}
        self._callbacks = _copied({key: state for key, state in states.items() if state})

    def changed_weights(self) -> list[str]:
        """No copy of them is kept, so a change can only be named."""
        if self._weights is None:
            return []
        return list(WeightSnapshot(stored_tensors(self._model)).changed_keys(self._weights))

    def undo_hooks_in(self, checkpoint: dict[str, Any]) -> None:
        if len(self._schedulers) == len(checkpoint.get("lr_schedulers", ())):
            checkpoint["lr_schedulers"] = self._schedulers
        for state, groups in zip(checkpoint.get("optimizer_states", ()), self._options, strict=False):
            for group, options in zip(state.get("param_groups", ()), groups, strict=False):
                group.update({name: value for name, value in options.items() if name in group})
        checkpoint.get("callbacks", {}).update(self._callbacks)

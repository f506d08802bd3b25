"""Keep a run stopped that had stopped early. Lightning saves why it stopped, and then trains on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.findings import Finding

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _fired(trainer: "Trainer", checkpoint: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]] | None:
    """An EarlyStopping of this Trainer that had asked the saved run to stop, and its saved state."""
    for callback in trainer.early_stopping_callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        # The reason is recorded only on the ranks whose own metric met the condition.
        if state.get("stopping_reason") or state.get("stopped_epoch"):
            return callback, state
    return None


def restore_stop(trainer: "Trainer", checkpoint: Mapping[str, Any], should_stop: bool | None) -> Finding | None:
    """Stop again if EarlyStopping had stopped the saved run. `should_stop` is its flag, which a stock file lacks.

    Any other request to stop, such as a time limit, usually means "for now", so that run goes on.
    """
    step = checkpoint.get("global_step")
    fired = _fired(trainer, checkpoint)
    if fired is not None:
        callback, state = fired
        cause = f"{type(callback).__name__} on {callback.monitor} had stopped this run early"
        if should_stop:
            trainer.should_stop = True
            unless = ", once min_epochs and min_steps are met" if trainer.min_epochs or trainer.min_steps else ""
            message = f"{cause}, at step {step}. It stays stopped{unless}."
            return Finding("note", "stopped-early", "ckpt_path", message, "to train on, resume without that callback.")
        if should_stop is None and state.get("stopped_epoch") == checkpoint.get("epoch"):
            message = f"{cause}, at step {step}. Lightning trains on from its own checkpoint."
            return Finding("warning", "stopped-early", "ckpt_path", message, "resume from the portable checkpoint.")
    timer = lightning_package(trainer).callbacks.Timer
    if should_stop and not any(isinstance(callback, timer) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        message = f"The saved run had been stopped early with trainer.should_stop, at step {step}. This one trains on."
        return Finding("note", "stopped-early", "ckpt_path", message)
    return None

"""Get the checkpoint that Lightning would save, without letting it write."""

from typing import TYPE_CHECKING, Any

from lightning_devguard.checkpoint.saving import messages
from lightning_devguard.compat.lightning import consolidated_checkpoints, lightning_package
from lightning_devguard.compat.patching import patched
from lightning_devguard.findings import Finding
from lightning_devguard.state.rng import fork_rng

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def capture(trainer: "Trainer") -> dict[str, Any] | None:
    """What Lightning would save now, in one piece and still made of the live tensors. None on all ranks but the first.

    Call it on every rank.
    """
    taken = []
    with (
        fork_rng(trainer.strategy.root_device),  # the user's save hooks may draw numbers
        consolidated_checkpoints(trainer),
        patched(trainer.strategy, "save_checkpoint", lambda checkpoint, *args, **kwargs: taken.append(checkpoint)),
    ):
        trainer.save_checkpoint("never-written.ckpt", weights_only=False)
    return taken[0] if trainer.is_global_zero else None


def unsupported_strategy(trainer: "Trainer") -> Finding | None:
    """Why no portable checkpoint can be taken under this Trainer's strategy, if that is so."""
    strategies, name = lightning_package(trainer).strategies, type(trainer.strategy).__name__
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        return messages.unsupported_deepspeed(name)
    if isinstance(trainer.strategy, (strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)):
        return messages.unsupported_xla(name)
    return None

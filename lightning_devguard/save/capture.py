"""Get the checkpoint that Lightning would save, without letting it write."""

from typing import TYPE_CHECKING, Any

from lightning_devguard.compat.events import checkpoint_format
from lightning_devguard.compat.lightning import dump_checkpoint, lightning_package
from lightning_devguard.findings import Finding
from lightning_devguard.state.rng import fork_rng

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def capture(trainer: "Trainer", *, in_shards: bool = False) -> dict[str, Any] | None:
    """What Lightning would save now, in one piece and still made of the live tensors. None on all ranks but the first.

    Call it on every rank. With `in_shards` a sharding strategy gathers nothing, and each rank gets its own part.
    """
    # The user's save hooks may draw numbers.
    with fork_rng(trainer.strategy.root_device), checkpoint_format(trainer, in_shards=in_shards):
        checkpoint = dump_checkpoint(trainer)
    return checkpoint if trainer.is_global_zero or in_shards else None


def unsupported_strategy(trainer: "Trainer") -> Finding | None:
    """Why no portable checkpoint can be taken under this Trainer's strategy, if that is so."""
    strategies = lightning_package(trainer).strategies
    name = type(trainer.strategy).__name__
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        reason = "keeps the optimizer and sharded weights in its own engine"
        fix = "join its checkpoints with Lightning's convert_zero_checkpoint_to_fp32_state_dict, or train with FSDP."
    elif isinstance(trainer.strategy, (strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)):
        reason = "has tensors whose memory cannot be read directly"
        fix = "rely on ModelCheckpoint."
    else:
        return None
    message = f"{name} {reason}, so this run gets no portable checkpoints and no reload check. Batches are checked."
    fix += " DeviceGuard(every_n_epochs=0) turns this message off."
    return Finding("warning", "unsupported-strategy", "trainer.strategy", message, fix)

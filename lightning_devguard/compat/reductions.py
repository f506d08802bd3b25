"""How Lightning reduces what an evaluation logs. It has no public record of the arguments of `self.log`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lightning_devguard.compat.lightning import evaluation_loop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Reduction = Literal["mean", "sum", "extreme", "torchmetric"]


@dataclass(frozen=True)
class LogCall:
    """One name that an evaluation logs for the whole epoch."""

    reduction: Reduction
    sync_dist: bool
    rank_zero_only: bool


def log_calls(trainer: "Trainer") -> dict[str, LogCall]:
    """By the name in `callback_metrics`. This computes and syncs nothing, and works after the evaluation too."""
    calls = {}
    for result in evaluation_loop(trainer)._results.values():
        meta = result.meta
        if not meta.on_epoch:
            continue
        reduction: Reduction = "extreme"
        if not result.is_tensor:
            reduction = "torchmetric"
        elif meta.is_mean_reduction:
            reduction = "mean"
        elif meta.is_sum_reduction:
            reduction = "sum"
        has_index = meta.add_dataloader_idx and meta.dataloader_idx is not None
        name = f"{meta.name}/dataloader_idx_{meta.dataloader_idx}" if has_index else meta.name
        calls[name] = LogCall(reduction, bool(meta.sync.should), meta.sync.rank_zero_only)
    return calls

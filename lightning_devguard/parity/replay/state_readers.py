"""Lost state that changes no replay, but that other code of the model reads."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Sequence

import numpy as np
from torch import Tensor, nn

from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.replay.causes import explain_loss
from lightning_devguard.parity.replay.target import Override, Target
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import tree
from lightning_devguard.state.attribute_usage import attribute_uses, own_methods
from lightning_devguard.state.unsaved import StateKey, unsaved_state

_SERVING = ("forward", "predict_step", "test_step")
_SERVING_PREFIXES = ("predict", "infer", "generate")
_START_HOOKS = [f"on_{step}_{hook}" for step in ("test", "predict") for hook in ("start", "epoch_start", "batch_start")]
_PLAIN_DATA = (Tensor, np.ndarray, np.generic, nn.Module, numbers.Number, str, bytes, type(None))
# A resumed run calls the script's own constructor, so only these causes keep it from being exact.
_LOST_ON_RESUME = ("changed-by-training", "random-state", "non-persistent-buffer", "set-order", "unregistered-layer")


def _reads_in_any_mode(model: nn.Module, step: str) -> set[tuple[str, str]]:
    uses = attribute_uses(model, [step, "forward"])
    return uses.reads | uses.reads_by_mode


class Readers:
    """Which of a model's methods read a value.

    Args:
        model: The reloaded model.
        is_working: Tells whether validation itself sets a value.
        bookkeeping: The keys that enter only the validation step's own accounting, as they will a test step's.
    """

    def __init__(
        self, model: nn.Module, is_working: Callable[[StateKey], bool], bookkeeping: Collection[StateKey]
    ) -> None:
        names = (function.__name__ for function in own_methods(type(model), dir(type(model))))
        serving = [*_SERVING, *(name for name in names if name.startswith(_SERVING_PREFIXES))]
        self._serving = {name: attribute_uses(model, [name, "forward"]).reads for name in serving}
        self._set_for_serving = attribute_uses(model, [*serving, *_START_HOOKS, "train", "eval"]).writes
        self._validation = _reads_in_any_mode(model, "validation_step")
        self._training = _reads_in_any_mode(model, "training_step")
        self._is_working = is_working
        self._bookkeeping = bookkeeping

    def serving_method(self, key: StateKey) -> str | None:
        """The method that will be called on the loaded model, and that needs the value as it finds it."""
        attribute = key.owner, key.name
        if attribute in self._set_for_serving or (attribute in self._validation and self._is_working(key)):
            return None
        for name, reads in self._serving.items():
            if attribute in reads and not (name == "test_step" and key in self._bookkeeping):
                return name
        return None

    def is_read_by_training(self, key: StateKey) -> bool:
        return (key.owner, key.name) in self._training and not self._is_working(key)


def _is_plain_data(override: Override) -> bool:
    if not override.exact:
        return True
    return all(isinstance(leaf, _PLAIN_DATA) for _, leaf in tree.walk(override.value(), "").leaves)


def certainly_lost(lost: Sequence[Override], model: nn.Module) -> list[Override]:
    """The attributes and buffers among `lost` that surely differ. A tokenizer or a handle never equals its own copy."""
    own = unsaved_state(model)
    values = [one for one in lost if one.key.place in ("attribute", "buffer")]
    return [one for one in values if own.get(one.key) is None or _is_plain_data(one)]


def _finding(lost: Override, target: Target, readers: Readers, why_unseen: str) -> Finding | None:
    if method := readers.serving_method(lost.key):
        finding = explain_loss(lost, target, f"{method} reads it, {why_unseen}.")
        return dataclasses.replace(finding, severity="warning")
    if readers.is_read_by_training(lost.key):
        finding = explain_loss(lost, target, "training_step reads it, so a resume is not exact.")
        if finding.kind in _LOST_ON_RESUME:
            return dataclasses.replace(finding, severity="note", kind="unsaved-training-state")
    return None


def read_elsewhere(
    lost: Sequence[Override], unknown: Sequence[StateKey], target: Target, readers: Readers, why_unseen: str
) -> list[Finding]:
    """Warn of `lost` values that serving reads, and note those that only training reads.

    The `unknown` values were too large to compare. `why_unseen` is a clause on why no replay has shown the loss.
    """
    findings = [finding for one in lost if (finding := _finding(one, target, readers, why_unseen))]
    if needed := [key.path for key in unknown if readers.serving_method(key)]:
        reason = f"{format_names(needed)} is not saved, and is too large to be compared with its reloaded value"
        fix = (
            "unless the constructor always rebuilds it, save it through get_extra_state and set_extra_state. "
            f'Then pass DeviceGuard(ignore=["{needed[0]}"]).'
        )
        findings.append(unverified(needed[0], reason, fix, expected=True))
    return findings

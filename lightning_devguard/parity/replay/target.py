"""A target is what gets loaded and held against a reference: a checkpoint, or a plain module."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_devguard.parity.checks.gaps import Gap, Place, gaps
from lightning_devguard.parity.checks.limits import UNCHANGED
from lightning_devguard.parity.record.clone import restore_module_on_exit
from lightning_devguard.parity.record.constructor import Constructor
from lightning_devguard.parity.record.eval_record import EvalRecord
from lightning_devguard.parity.record.intercept import OutputHook
from lightning_devguard.parity.replay.cost import Cost
from lightning_devguard.state import modules
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.unsaved import StateKey, set_unsaved

# Each replay holds a copy of the unsaved state, so only the latest are kept.
_REMEMBERED_REPLAYS = 4

# Makes a new copy of the batch for a step, from the index of its dataloader and its own.
ReadBatch = Callable[[int, int], Any]


@dataclass(frozen=True)
class Scope:
    """What a run replays: the leading `batches` of each dataloader, or the leading `rows` of each one's first batch.

    With `first_tokens`, long sequences are cut short. Such a run cannot be compared with the live steps.
    """

    batches: int = 1
    rows: int | None = None
    first_tokens: bool = False

    def at_most(self, batches: int) -> "Scope":
        return dataclasses.replace(self, batches=min(self.batches, batches))


FIRST_BATCH = Scope()
START_HOOKS_ONLY = Scope(batches=0)


@dataclass(frozen=True, eq=False)
class Override:
    """A value to put into the reloaded model for one run.

    Attributes:
        key: A place of unsaved state, a layer's "mode", or a "weight" with its whole key as the name.
        value: Makes a new copy each time.
        after_hooks: Whether it is set again once the start hooks have run. Modes and weights are set only then.
        exact: False for a scrambled value in place of a live one that was too large to copy.
    """

    key: StateKey
    value: Callable[[], Any]
    after_hooks: bool = False
    exact: bool = True


def weight_override(key: str, tensor: Tensor) -> Override:
    return Override(StateKey("weight", "", key), tensor.clone)


@dataclass(frozen=True)
class Replay:
    """One run of a target.

    Attributes:
        state: The unsaved state that the run left.
        weights: For a run of the start hooks alone, the weights that they left.
        asks_for_eps: The rounding error of the coarsest autocast region that the code asked for.
        error_in_layer: Whether the error came from the model's own call, and not from the rest of the step.
        logged_at_end: The Trainer's `callback_metrics`, if the epoch's end hook ran.
    """

    record: EvalRecord = field(default_factory=EvalRecord)
    state: dict[StateKey, Any] = field(default_factory=dict)
    weights: WeightSnapshot | None = None
    asks_for_eps: float = 0.0
    cost: Cost = field(default_factory=Cost)
    error: Exception | None = None
    error_in_layer: bool = False
    logged_at_end: Mapping[str, Tensor] = field(default_factory=dict)


class Target(abc.ABC):
    """A loaded model, and ways to run it that leave it as it was.

    Attributes:
        saved: The tensors in the file.
        scrambled: The tensors that were made up, if the model is a copy and was not built by its constructor.
        definitions: The classes and functions that the reference's pickles refer to.
        reloaded_again: Gives a second load, made under another seed.
        untrained: Gives the model as it was before training, without its saved tensors.
    """

    module: nn.Module
    saved: dict[str, Tensor]
    scrambled: list[Tensor]
    constructor: Constructor
    definitions: Sequence[Any]
    reloaded_again: Callable[[], nn.Module | None]
    untrained: Callable[[], nn.Module | None]

    def __init__(self) -> None:
        self._remembered = functools.lru_cache(_REMEMBERED_REPLAYS)(self.run)

    @abc.abstractmethod
    def run(
        self,
        overrides: Sequence[Override] = (),
        scope: Scope = FIRST_BATCH,
        *,
        seed: int = 1,
        resample: bool = False,
        hook: OutputHook | None = None,
        read: ReadBatch | None = None,
    ) -> Replay:
        """Replay the steps in `scope`. What they raise is returned as the replay's `error`.

        Each step gets the global RNG state that the live one had, unless `resample` is set. All other random numbers
        come from `seed`. `hook` sees every module's output. `read` gives other batches than the recorded ones.
        """

    def plain(self, overrides: Sequence[Override], scope: Scope) -> Replay:
        """A run with no disturbance. One that was made lately is not made again."""
        return self._remembered(tuple(overrides), scope)

    @abc.abstractmethod
    def batch(self, dataloader_idx: int, index: int, rows: int | None = None) -> Any:
        """A new copy of a recorded batch, or of its leading `rows`."""

    def asked_of_the_run(self, overrides: Sequence[Override], scope: Scope) -> list[str]:
        """What the steps read from the Trainer that has another value in a replay than it had in the live run."""
        return []


def _set_after_hooks(model: nn.Module, overrides: Sequence[Override]) -> None:
    weights = {}
    modes = {}
    for override in overrides:
        if override.key.place == "weight":
            weights[override.key.name] = override
        elif override.key.place == "mode":
            modes[override.key.owner] = override.value()
        elif override.after_hooks:
            set_unsaved(model, override.key, override.value())
    modules.set_modes(model, modes)
    for key, tensor in modules.stored_tensors(model).items():
        if key in weights:
            tensor.data = weights[key].value().to(tensor.dtype, copy=True)


@contextlib.contextmanager
def overridden(model: nn.Module, overrides: Sequence[Override], seed: int = 1) -> Iterator[Callable[[], None]]:
    """Let `model` run with these values, then restore it. Yields the function to call once the start hooks have run."""
    with restore_module_on_exit(model, seed):
        for override in overrides:
            if override.key.place not in ("mode", "weight"):
                set_unsaved(model, override.key, override.value())
        yield functools.partial(_set_after_hooks, model, overrides)


def changes(a: Replay, b: Replay, tolerance: float = UNCHANGED) -> dict[Place, Gap]:
    """The results of `a` that have other values in `b`."""
    return {place: gap for place, gap in gaps(a.record, b.record).items() if gap.relative > tolerance}

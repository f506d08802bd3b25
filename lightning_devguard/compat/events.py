"""The only module that patches a Trainer. It turns the methods that no callback hook reaches into named events.

A method is patched once, while its event has subscribers, and every argument is passed through. A fault in a subscriber
becomes a warning, and the method is then called exactly once, as it would have been without the guard.
"""

import contextlib
import enum
import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_devguard.compat.patching import ContextFactory, WrappedMethod, patched, wrap_method
from lightning_devguard.findings import FindingError, FindingLog

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Called as `wrapper(method, *args, **kwargs)`.
Wrapper = Callable[..., Any]
Subscription = contextlib.ExitStack


class Event(enum.Enum):
    """Each value is the path from the Trainer to a method. `docs/architecture.md` gives the reason for each."""

    # Every call
    TEARDOWN = "_teardown"
    # A fit that saves or resumes
    TRAIN_LOADERS_SETUP = "fit_loop.setup_data"
    TRAIN_LOADERS_READY = "fit_loop._load_combined_loader_states"
    VALIDATION_LOADERS_SETUP = "fit_loop.epoch_loop.val_loop.setup_data"
    EPOCH_START = "fit_loop.on_advance_start"
    BATCHES_START = "fit_loop.epoch_loop.on_run_start"
    BATCH_END = "fit_loop.epoch_loop.on_advance_end"
    BATCHES = "fit_loop.advance"
    EPOCH_COUNT = "fit_loop.epoch_progress.increment_completed"
    TRAINING_END = "fit_loop.on_run_end"
    VALIDATION = "fit_loop.epoch_loop.val_loop.run"
    VALIDATION_BATCH = "fit_loop.epoch_loop.val_loop._evaluation_step"
    # Several processes
    SIGTERM_NOTIFIER = "_signal_connector._sigterm_notifier_fn"
    SIGTERM_BROADCAST = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
    VALIDATION_LOADER_END = "fit_loop.epoch_loop.val_loop._store_dataloader_outputs"
    RESULTS_RETURN = "strategy.launcher.get_extra_results"
    # A requeue by SLURM
    CHECKPOINT_DUMP = "_checkpoint_connector.dump_checkpoint"
    # The reload check
    EVALUATION = "_evaluation_loop.run"
    VALIDATION_STEP = "strategy.validation_step"
    TEST_STEP = "strategy.test_step"
    CHECKPOINT_WRITE = "strategy.save_checkpoint"
    # Loading `ckpt_path`
    MODEL_RESTORE = "_checkpoint_connector._restore_modules_and_callbacks"
    CHECKPOINT_READ = "strategy.load_checkpoint"
    FILE_READ = "strategy.checkpoint_io.load_checkpoint"
    WEIGHTS_LOAD = "strategy.load_model_state_dict"
    TRAINING_STATE_RESTORE = "_checkpoint_connector.restore_training_state"
    SANITY_CHECK = "_run_sanity_check"
    # A resume inside an epoch
    BATCHES_RESET = "fit_loop.epoch_loop.reset"
    VALIDATION_DUE = "fit_loop.epoch_loop._should_check_val_fx"
    METRIC_LOG = "fit_loop.epoch_loop._results.log"
    METRIC_UPDATE = "fit_loop.epoch_loop._results.update_metrics"
    # Placement, under a "-true" precision or with on_mismatch="repair"
    MODULE_CAST = "precision_plugin.convert_module"
    BATCH_CAST = "precision_plugin.convert_input"
    BATCH_TRANSFER = "strategy.batch_to_device"


class _Call:
    """One call of a method by a wrapper. It remembers the outcome, in case the wrapper then fails."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self.returned = False
        self.result: Any = None
        self.raised = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self._method(*args, **kwargs)
        except BaseException:
            self.raised = True
            raise
        self.returned = True
        return self.result


class _Patch(NamedTuple):
    method: WrappedMethod
    undo: contextlib.ExitStack


class Events:
    """The subscriptions of one Trainer call. Each ends when its result is closed, or with `close`.

    A later subscriber surrounds the earlier ones. `activity` names the subscriber's work in a warning about its fault.
    """

    def __init__(self, trainer: "Trainer", log: FindingLog) -> None:
        self._trainer = trainer
        self._log = log
        self._wrappers: dict[Event, list[Wrapper]] = {}
        self._patches: dict[Event, _Patch] = {}

    def before(self, event: Event, action: Callable[[], object], activity: str) -> Subscription:
        def act_first(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._log.warn_on_error(activity):
                action()
            return method(*args, **kwargs)

        return self._subscribe(event, act_first)

    def after(self, event: Event, action: Callable[[], object], activity: str) -> Subscription:
        """`action` does not run if the method raises."""
        return self.after_catching(event, (), lambda _: action(), activity)

    def after_catching(
        self,
        event: Event,
        caught: tuple[type[BaseException], ...],
        action: Callable[[BaseException | None], object],
        activity: str,
    ) -> Subscription:
        """`action` gets the exception if the method raises one of the `caught` types, and None if it returns."""

        def act_last(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = None
            raised = None
            try:
                result = method(*args, **kwargs)
            except caught as exception:
                raised = exception
            try:  # This runs in every training step, where a `with` block would cost more than most actions.
                action(raised)
            except Exception as error:
                self._log.add_fault(activity, error)
            return result

        return self._subscribe(event, act_last)

    def around(self, event: Event, context: ContextFactory, activity: str) -> Subscription:
        def surround(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with context():
                return method(*args, **kwargs)

        return self.through(event, surround, activity)

    def through(
        self, event: Event, wrapper: Wrapper, activity: str, *, may_raise: tuple[type[Exception], ...] = ()
    ) -> Subscription:
        """Send each call to `wrapper(method, *args, **kwargs)`. It raises the errors in `may_raise` on purpose."""
        on_purpose: tuple[type[Exception], ...] = (FindingError, *may_raise)

        def guarded(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            call = _Call(method)
            try:
                return wrapper(call, *args, **kwargs)
            except on_purpose:
                raise
            except Exception as error:
                if call.raised:
                    raise
                self._log.add_fault(activity, error)
            return call.result if call.returned else method(*args, **kwargs)

        return self._subscribe(event, guarded)

    def around_next(self, event: Event, context: ContextFactory, activity: str) -> Subscription:
        """Surround only the next call. The patch is gone by the time that call runs."""

        def surround(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            subscription.close()
            with context():
                return method(*args, **kwargs)

        subscription = self.through(event, surround, activity)
        return subscription

    def close(self) -> None:
        self._wrappers.clear()
        while self._patches:
            _, patch = self._patches.popitem()
            patch.undo.close()

    def _subscribe(self, event: Event, wrapper: Wrapper) -> Subscription:
        if event not in self._patches:
            path, _, name = event.value.rpartition(".")
            owner = operator.attrgetter(path)(self._trainer) if path else self._trainer
            undo = contextlib.ExitStack()
            self._patches[event] = _Patch(undo.enter_context(wrap_method(owner, name, wrapper)), undo)
        self._set_wrappers(event, [*self._wrappers.get(event, ()), wrapper])
        subscription = contextlib.ExitStack()
        subscription.callback(self._unsubscribe, event, wrapper)
        return subscription

    def _unsubscribe(self, event: Event, wrapper: Wrapper) -> None:
        if event in self._patches:
            self._set_wrappers(event, [one for one in self._wrappers[event] if one is not wrapper])

    def _set_wrappers(self, event: Event, wrappers: list[Wrapper]) -> None:
        self._wrappers[event] = wrappers
        if wrappers:
            self._patches[event].method.through = functools.reduce(_nested, wrappers)
        else:
            self._patches.pop(event).undo.close()


def _nested(inner: Wrapper, outer: Wrapper) -> Wrapper:
    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.partial(inner, method), *args, **kwargs)

    return both


@contextlib.contextmanager
def checkpoint_format(trainer: "Trainer", *, in_shards: bool) -> Iterator[None]:
    """Choose whether a sharding strategy gathers one checkpoint on rank 0. It offers that only in its constructor."""
    choices = {"_save_distributed_checkpoint": in_shards, "_state_dict_type": "sharded" if in_shards else "full"}
    with contextlib.ExitStack() as stack:
        for name, value in choices.items():
            if hasattr(trainer.strategy, name):
                stack.enter_context(patched(trainer.strategy, name, value))
        yield

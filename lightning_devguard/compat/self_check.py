"""Which private names each feature needs, so that a name that has moved turns off that feature and nothing else."""

import enum
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devguard.compat.lightning import lightning_package
from lightning_devguard.findings import Finding, format_names

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Feature(enum.Enum):
    ALL = "every check and save"
    SAVING = "saving portable checkpoints"
    RELOAD = "the reload check"
    RESUME = "the exact resume"
    PREEMPTION = "saving inside an epoch and on a signal"


# A name is a path of attributes from one of the objects in `roots`. The table has those that older releases have too.
_FIT, _EPOCH, _VAL = "trainer.fit_loop", "trainer.fit_loop.epoch_loop", "trainer.fit_loop.epoch_loop.val_loop"
_READING = {
    "torch._C": "PyTorchFileReader",
    "torch._utils": "IMPORT_MAPPING NAME_MAPPING",
    "torch._weights_only_unpickler": "_get_allowed_globals",
}
_RESULTS = {
    "trainer._logger_connector": "_callback_metrics",
    _EPOCH: "_results",
    _VAL: "run",
    "result": "cumulated_batch_size has_reset is_tensor value",
    "result.meta": "fx name on_epoch",
}
_NEEDS: dict[Feature, list[dict[str, str]]] = {
    Feature.ALL: [{"module": "_buffers _modules _non_persistent_buffers_set _parameters", "trainer": "_teardown"}],
    Feature.SAVING: [
        _RESULTS,
        {
            "trainer._checkpoint_connector": "dump_checkpoint",
            _FIT: "_can_stop_early _combined_loader epoch_progress.increment_completed",
            _VAL: "_combined_loader",
            "torch._C": "PyTorchFileWriter",
            "torch._utils": "_rebuild_tensor_v2",
            "storage": "_cdata",
        },
    ],
    Feature.RELOAD: [
        _READING,
        _RESULTS,
        {
            _EPOCH: "_batches_that_stepped automatic_optimization.optim_progress "
            "manual_optimization.optim_step_progress",
            _VAL: "_results batch_progress.is_last_batch",
            "trainer_class": "_evaluation_loop _results",
            "results": "dataloader_idx",
            "result.meta": "add_dataloader_idx dataloader_idx forked_name is_mean_reduction",
            "module": "_call_impl _forward_hooks _forward_pre_hooks",
            "torch._C": "_are_functorch_transforms_active",
            "torch._utils": "_flatten_dense_tensors",
            "torch.jit": "ScriptModule is_tracing",
            "torch.nn.modules.module": "_global_forward_hooks_with_kwargs",
            "torch.nn.utils.parametrize": "_inject_new_class _inject_property",
            "torch.ops.aten.add.Tensor": "_schema",
            "torch.utils": "_python_dispatch.TorchDispatchMode",
        },
    ],
    Feature.RESUME: [
        _READING,
        _RESULTS,
        {
            "trainer": "_run_sanity_check _logger_connector._first_loop_iter strategy._lightning_optimizers",
            "trainer._checkpoint_connector": "_restore_modules_and_callbacks restore_training_state",
            _FIT: "_combined_loader _data_fetcher _last_train_dl_reload_epoch _load_combined_loader_states _restarting "
            "_should_reload_train_dl advance on_advance_start setup_data",
            _EPOCH: "_num_ready_batches_reached _should_accumulate _should_check_val_fx batch_progress on_advance_end "
            "on_run_start reset",
            _VAL: "_combined_loader _last_val_dl_reload_epoch _should_reload_val_dl setup_data",
            f"{_FIT}._data_source": "instance",
            f"{_VAL}._data_source": "instance",
            "result_module": "_Metadata _ResultMetric _Sync",
            "results": "update_metrics",
            "combined_loader": "_flattened _iterator._idx _iterator.iterators _mode _spec.flatten_up_to",
            "loader": "_iterator",
            "loader_iterator": "_index_sampler _num_yielded _sampler_iter",
        },
    ],
    Feature.PREEMPTION: [
        {
            "trainer": "_accelerator_connector.cluster_environment",
            "trainer._signal_connector": "_sigterm_notifier_fn received_sigterm",
            _FIT: "advance on_run_end",
            _EPOCH: "_is_training_done _should_accumulate on_advance_end on_run_start",
            _VAL: "_combined_loader _evaluation_step _store_dataloader_outputs run",
            "torch.utils.data._utils": "signal_handling._set_worker_signal_handlers worker._worker_loop",
        }
    ],
}
NAMES = {
    feature: [f"{owner}.{name}" for table in tables for owner, names in table.items() for name in names.split()]
    for feature, tables in _NEEDS.items()
}


def roots(trainer: "Trainer") -> dict[str, Callable[[], Any]]:
    """Makers of the objects that hold the names. Those that a fit only makes later are stood in for by new ones."""
    package = lightning_package(trainer).__name__

    def result_module() -> Any:
        return importlib.import_module(f"{package}.trainer.connectors.logger_connector.result")

    def results() -> Any:
        (collection := type(trainer.validate_loop._results)(training=False)).log(
            "validation_step", "value", torch.zeros((), device="cpu"), batch_size=1
        )
        return collection

    def combined_loader() -> Any:
        return iter(importlib.import_module(f"{package}.utilities").CombinedLoader([[0]]))

    def loader() -> Any:
        return DataLoader([0], generator=torch.Generator())  # type: ignore[arg-type]  # so that it draws no global seed

    makers: dict[str, Callable[[], Any]] = {
        "trainer": lambda: trainer,
        "trainer_class": lambda: type(trainer),
        "torch": lambda: torch,
        "module": nn.Module,
        "storage": lambda: torch.UntypedStorage(0, device="cpu"),
        "result_module": result_module,
        "results": results,
        "result": lambda: next(iter(results().values())),
        "combined_loader": combined_loader,
        "loader": loader,
        "loader_iterator": lambda: iter(loader()),
    }
    return {name: functools.cache(make) for name, make in makers.items()}


def _exists(makers: dict[str, Callable[[], Any]], name: str) -> bool:
    root, *path = name.split(".")
    try:
        functools.reduce(getattr, path, makers[root]())
    except Exception:
        return False
    return True


def turned_off(trainer: "Trainer") -> tuple[set[Feature], Finding | None]:
    """The features that cannot work with the installed Lightning and torch, and the one warning that says so."""
    makers = roots(trainer)
    missing = {feature: [name for name in names if not _exists(makers, name)] for feature, names in NAMES.items()}
    if not (moved := list(dict.fromkeys(name for names in missing.values() for name in names))):
        return set(), None
    features = [feature for feature in Feature if missing[feature]]
    message = (
        f"Lightning {lightning_package(trainer).__version__} with torch {torch.__version__} has no "
        f"{format_names(moved)}, so this is turned off: {'; '.join(feature.value for feature in features)}. "
        "Training is not affected."
    )
    fix = "upgrade lightning-devguard, or go back to the Lightning and torch that you had."
    return set(features), Finding("warning", "feature-off", moved[0], message, fix)

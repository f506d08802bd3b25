"""What the guard assumes of Lightning's private names, checked against both of its packages."""

import contextlib
import copy
import dataclasses
import importlib
import sys
import traceback
import types

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Event, checkpoint_format
from tests.test_patching import events_of, marking
from tests.toys import loader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(params=internals.NAMESPACES)
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture
def model(pl):
    class Model(pl.LightningModule):
        def __init__(self, lr=0.1):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.head, self.mean, self.events = nn.Linear(16, 8), torchmetrics.MeanMetric(), []

        def train_dataloader(self):
            self.events.append("train_dataloader")
            return {"only": loader()}

        def val_dataloader(self):
            return [loader(batch_size=96), loader(batch_size=96)]

        def on_train_start(self):
            self.events.append("train_start")

        def on_train_epoch_start(self):
            self.events.append(f"start {self.current_epoch}")

        def training_step(self, batch, batch_idx):
            self.events.append(batch_idx)
            self.log("loss", 1.0)
            return nn.functional.cross_entropy(self.head(batch["only"][0]), batch["only"][1])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.mean.update(2.0)
            self.log("index", float(batch_idx))
            self.log("mean", self.mean)

        def on_train_epoch_end(self):
            self.events.append(f"end {self.current_epoch}")

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}

    return Model()


def make_trainer(pl, hooks=(), **options):
    """A Trainer with a callback whose `hooks` each take the trainer alone."""
    methods = {name: lambda _, trainer, *args, call=call, **kwargs: call(trainer) for name, call in dict(hooks).items()}
    callbacks = [type("Hooks", (pl.Callback,), methods)()]
    return pl.Trainer(**({"accelerator": "cpu", "max_epochs": 1, "callbacks": callbacks} | QUIET | options))


def plateau_steps(trainer):
    return trainer.lr_scheduler_configs[0].scheduler.last_epoch


def last_checkpoint(pl, model, edit=lambda checkpoint: None, **options):
    """The checkpoint as `after_each_epoch` last saw it, in memory and as a file."""
    trainer = make_trainer(pl, **options)
    with events_of(trainer).before(
        Event.EPOCH_COUNT, lambda: trainer.save_checkpoint("last.ckpt", weights_only=False), ""
    ):
        trainer.fit(model)
    edit(checkpoint := torch.load("last.ckpt"))
    torch.save(checkpoint, "last.ckpt")
    model.events.clear()
    return checkpoint


def test_namespace_of(pl, model):
    assert internals.lightning_package(model) is internals.lightning_package(make_trainer(pl)) is pl
    assert internals.lightning_package(pl.LightningDataModule()) is pl


def test_lightning_home_and_overrides(pl, model):
    assert internals.lightning_home(type(model)) == pl.__name__
    assert internals.lightning_home(nn.Linear) is internals.lightning_home(lambda: model) is None
    assert not internals.overrides(type(model), "load_from_checkpoint")
    assert not internals.overrides(type(model), "on_load_checkpoint")
    assert internals.overrides(type(model), "on_train_start")


def test_hyperparameter_keys(pl):
    for keys, name in (
        (internals.HYPERPARAMETER_KEYS, "CHECKPOINT_HYPER_PARAMS_KEY"),
        (internals.HYPERPARAMETER_TYPE_KEYS, "CHECKPOINT_HYPER_PARAMS_TYPE"),
    ):
        assert keys == (getattr(pl.LightningModule, name), getattr(pl.LightningDataModule, name))


def test_what_the_cli_adds_to_hyperparameters(pl, model, monkeypatch):
    cls = type(model)
    cls.__qualname__ = "Model"  # the CLI imports the class by its name
    monkeypatch.setattr(sys.modules[__name__], "Model", cls, raising=False)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI(
        args=[f"--model={__name__}.Model"],
        trainer_defaults=QUIET | {"accelerator": "cpu"},
        seed_everything_default=False,
        run=False,
    )
    assert cli.model.hparams.keys() - {"lr"} == {internals.CLI_INSTANTIATOR, internals.CLI_CLASS_PATH}
    assert cli.model.hparams[internals.CLI_CLASS_PATH] == f"{__name__}.Model"


@pytest.mark.needs("lightning", "2.6")
def test_what_weight_averaging_adds_to_a_checkpoint(pl, model):
    stock = last_checkpoint(pl, copy.deepcopy(model))
    averaged = last_checkpoint(pl, model, callbacks=[pl.callbacks.WeightAveraging()])
    assert averaged.keys() - stock.keys() == {internals.TRAINED_WEIGHTS_KEY, internals.AVERAGING_KEY}
    assert averaged[internals.TRAINED_WEIGHTS_KEY].keys() == stock["state_dict"].keys()


def test_the_rest_of_a_sharded_checkpoint(pl):
    for strategy in (pl.strategies.fsdp, pl.strategies.model_parallel):
        assert strategy._METADATA_FILENAME == internals.SHARDED_REST


def frames_of(error):
    return [(frame.f_globals["__name__"], frame.f_locals) for frame, _ in traceback.walk_tb(error.__traceback__)]


@pytest.mark.parametrize(
    ("call", "step"),
    [("fit", "training_step"), ("validate", "validation_step"), ("test", "test_step"), ("predict", "predict_step")],
)
def test_batch_in_frames_is_the_one_that_the_step_got(pl, model, call, step):
    def failing(batch, batch_idx, dataloader_idx=0):
        if batch_idx == 1 and (call == "fit" or dataloader_idx == 1):
            raise ZeroDivisionError(batch, dataloader_idx)

    setattr(model, step, failing)
    loaders = loader() if call == "fit" else [loader(), loader()]
    with pytest.raises(ZeroDivisionError) as caught:
        getattr(make_trainer(pl, num_sanity_val_steps=0), call)(model, loaders)
    batch, index = internals.batch_in_frames(frames_of(caught.value))
    assert batch is caught.value.args[0]
    assert index == caught.value.args[1]
    assert internals.batch_in_frames([(__name__, {"batch": batch})]) == (None, 0)


def test_is_batch_transfer_finds_the_frame_with_a_frozen_batch(pl):
    batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)(torch.ones(1))
    with pytest.raises(ValueError, match="frozen") as caught:
        pl.utilities.move_data_to_device(batch, torch.device("cpu"))
    frames = [variables for module, variables in frames_of(caught.value) if internals.is_batch_transfer(module)]
    assert any(value is batch for variables in frames for value in variables.values())
    assert not internals.is_batch_transfer(__name__)


@pytest.mark.parametrize("sized", [True, False])
def test_is_last_evaluation_batch_only_at_the_end_of_the_last_loader(pl, model, sized):
    class Unsized:
        def __iter__(self):
            return iter(loader(batch_size=96))

    if not sized:
        model.val_dataloader = lambda: [Unsized(), Unsized()]
    seen = []
    hooks = {"on_validation_batch_end": lambda trainer: seen.append(internals.is_last_evaluation_batch(trainer))}
    make_trainer(pl, hooks, max_epochs=2, num_sanity_val_steps=0).fit(model)
    assert seen == [False, False, False, True] * 2


def test_after_each_epoch_follows_hooks_and_plateau_schedulers(pl, model):
    trainer, seen = make_trainer(pl, max_epochs=3, max_steps=6), []

    def record():
        seen.append((trainer.current_epoch, model.events[-1], plateau_steps(trainer)))

    with events_of(trainer).before(Event.EPOCH_COUNT, record, ""):
        trainer.fit(model)
    assert seen == [(0, "end 0", 1), (1, "end 1", 1)]


def test_around_evaluation_surrounds_the_first_and_last_hooks(pl, model):
    events = []
    hooks = {
        name: lambda trainer, name=name: events.append(name) for name in ("on_validation_start", "on_validation_end")
    }
    trainer = make_trainer(pl, hooks, max_epochs=1, num_sanity_val_steps=1)
    with events_of(trainer).around(Event.VALIDATION, marking(events, "val"), ""):
        trainer.fit(model)
    assert events == ["<val", "on_validation_start", "on_validation_end", "val>"] * 2


@pytest.mark.parametrize(("call", "stage"), [("validate", "validation"), ("test", "test")])
def test_an_evaluation_outside_a_fit_is_surrounded_and_its_logged_values_are_known(pl, model, call, stage):
    events, patches = [], contextlib.ExitStack()
    setattr(model, f"{stage}_step", lambda batch, batch_idx: model.log("by_step", 2.0))
    setattr(model, f"on_{stage}_epoch_end", lambda: model.log("by_hook", 3.0))

    def setup(trainer):
        patches.enter_context(events_of(trainer).around(Event.EVALUATION, marking(events, "loop"), ""))
        step_event = Event[f"{stage.upper()}_STEP"]
        patches.enter_context(
            events_of(trainer).through(step_event, lambda step, *args: events.append(step(*args)), "")
        )

    trainer = make_trainer(pl, {"setup": setup})
    with patches:
        getattr(trainer, call)(model, loader(batch_size=64), verbose=False)
    assert events == ["<loop", None, None, "loop>"]
    assert internals.logged_by_evaluation(trainer) == {
        "by_step": (f"{stage}_step", 2),
        "by_hook": (f"on_{stage}_epoch_end", 3),
    }


def test_which_hooks_may_change_the_model(pl, model):
    def answers(hooks):
        (trainer := make_trainer(pl, hooks, enable_progress_bar=True)).strategy.connect(model)
        return internals.may_change_model(trainer, "validation", [nn.Linear]), internals.callbacks_run_between_steps(
            trainer
        )

    assert answers({}) == (False, False)
    assert answers({"on_validation_start": print}) == (True, False)
    assert answers({"on_validation_batch_end": print}) == (False, True)


def test_logger_step_is_the_step_that_loggers_get(pl, model):
    class Steps(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            logged.extend([step] if "index/dataloader_idx_0" in metrics else [])

    logged, expected = [], []
    hooks = {"on_validation_start": lambda trainer: expected.append(internals.logger_step(trainer))}
    make_trainer(pl, hooks, logger=Steps(), max_epochs=2, num_sanity_val_steps=0, accumulate_grad_batches=2).fit(model)
    assert logged == expected == [1, 3]


@pytest.mark.parametrize(
    ("strategy", "option", "sharded", "whole"),
    [
        ("ModelParallelStrategy", "save_distributed_checkpoint", True, False),
        ("FSDPStrategy", "state_dict_type", "sharded", "full"),
    ],
)
def test_checkpoint_format_equals_the_constructors_choice(pl, strategy, option, sharded, whole):
    def settings(instance):
        return {name: value for name, value in vars(instance).items() if isinstance(value, (bool, str))}

    def build(value):
        return getattr(pl.strategies, strategy)(**{option: value})

    trainer = types.SimpleNamespace(strategy=build(sharded))
    assert internals.saves_shards(trainer)
    with checkpoint_format(trainer, in_shards=False):
        assert not internals.saves_shards(trainer)
        assert settings(trainer.strategy) == settings(build(whole))
    assert settings(trainer.strategy) == settings(build(sharded)) != settings(build(whole))
    trainer.strategy = build(whole)
    with checkpoint_format(trainer, in_shards=True):
        assert settings(trainer.strategy) == settings(build(sharded))


def test_logged_by_steps_gives_running_values(pl, model):
    seen = []
    hooks = {"on_validation_batch_end": lambda trainer: seen.append(internals.logged_by_steps(trainer))}
    make_trainer(pl, hooks, num_sanity_val_steps=0).fit(model)
    first, second = ({entry.name: entry for entry in seen[batch]} for batch in (0, 1))
    assert set(second) == {"index/dataloader_idx_0", "mean/dataloader_idx_0"}
    assert (first["index/dataloader_idx_0"].value, first["index/dataloader_idx_0"].count) == (0, 96)
    assert (second["index/dataloader_idx_0"].value, second["index/dataloader_idx_0"].count) == (0.25, 128)
    assert second["mean/dataloader_idx_0"].value is model.mean


@pytest.mark.parametrize("automatic", [True, False])
def test_set_progress(pl, model, automatic):
    trainer = make_trainer(pl)
    model.automatic_optimization = automatic
    trainer.strategy.connect(model)
    internals.set_progress(trainer, 3, 17)
    assert (trainer.current_epoch, trainer.global_step) == (3, 17)


def test_run_attributes_cover_what_lightning_keeps_on_a_module(pl, model):
    make_trainer(pl).fit(model)
    private = {name for name in vars(model).keys() - vars(nn.Module()).keys() if name.startswith("_")}
    assert private <= {*internals.RUN_ATTRIBUTES, internals.HPARAMS_ATTRIBUTE}
    assert vars(model)[internals.HPARAMS_ATTRIBUTE] is model.hparams


def test_has_compiled_steps(pl, model):
    assert not internals.has_compiled_steps(vars(model))
    importlib.import_module(f"{pl.__name__}.utilities.compile").from_compiled(torch.compile(model, backend="eager"))
    assert internals.has_compiled_steps(vars(model))


def test_forget_run_lets_a_copy_log_its_own_metric(pl, model):
    copies = []
    make_trainer(pl, {"on_train_end": lambda _: copies.extend(map(copy.deepcopy, [model, model]))}).fit(model)
    with pytest.raises(Exception, match="Could not find the `LightningModule` attribute"):
        make_trainer(pl).validate(copies[0], verbose=False)
    internals.forget_run(copies[1])
    assert make_trainer(pl).validate(copies[1], verbose=False)[0]["mean/dataloader_idx_0"] == 2

"""What a resume assumes of the private names of Lightning's loops and torch's DataLoader."""

import pytest
import torch

from lightning_devguard.compat import fetching, loops, results
from lightning_devguard.compat import lightning as internals
from lightning_devguard.compat.events import Event
from tests import test_compat
from tests.test_compat import last_checkpoint, make_trainer, plateau_steps
from tests.test_patching import events_of, marking
from tests.toys import loader

pl, model = test_compat.pl, test_compat.model  # fixtures


@pytest.mark.parametrize(("hook", "expected"), [("on_train_batch_end", True), ("on_validation_end", False)])
def test_epoch_was_cut_short_by_should_stop(pl, model, hook, expected):
    hooks = {hook: lambda trainer: setattr(trainer, "should_stop", True)}
    trainer, seen = make_trainer(pl, hooks, max_epochs=2, num_sanity_val_steps=0), []
    with events_of(trainer).before(Event.EPOCH_COUNT, lambda: seen.append(loops.epoch_was_cut_short(trainer)), ""):
        trainer.fit(model)
    assert seen == [expected]


def test_the_surrounded_stretches_of_a_resume(pl, model):
    last_checkpoint(pl, model)
    events = model.events
    names = ("on_load_checkpoint", "on_sanity_check_start", "on_sanity_check_end")
    trainer = make_trainer(pl, {name: lambda _, name=name: events.append(name) for name in names}, max_epochs=2)
    with (
        events_of(trainer).around_next(Event.MODEL_RESTORE, marking(events, "restore"), ""),
        events_of(trainer).around_next(Event.SANITY_CHECK, marking(events, "sanity"), ""),
        events_of(trainer).around_next(Event.EPOCH_START, marking(events, "epoch"), ""),
    ):
        trainer.fit(model, ckpt_path="last.ckpt")
    assert events[:13] == [
        *("<restore", "on_load_checkpoint", "restore>"),
        *("<sanity", "on_sanity_check_start", "on_sanity_check_end", "sanity>"),
        *("train_dataloader", "train_start", "<epoch", "start 1", "epoch>", 0),
    ]


def test_the_tuner_restores_its_file_outside_around_restore(pl, model):
    events = []
    trainer = make_trainer(pl, {"on_load_checkpoint": lambda _: events.append("load")})
    with events_of(trainer).around_next(Event.MODEL_RESTORE, marking(events, "restore"), ""):
        pl.tuner.Tuner(trainer).lr_find(model, num_training=2, update_attr=False)
    assert events == ["<restore", "restore>", "load"]


def test_saved_position(pl, model):
    checkpoint = last_checkpoint(pl, model, max_epochs=2, accumulate_grad_batches=2)
    assert loops.saved_position(checkpoint) == loops.Position(1, 4, 2, 4, 2, True, True, False, [])
    loops.mark_epoch_finished(checkpoint)
    assert loops.saved_position(checkpoint) == loops.Position(1, 0, 0, 8, 4, False, True, True, [])
    assert loops.saved_position({"state_dict": {}}) is None


def test_saved_position_holds_the_state_of_loaders(pl, model):
    stateful = loader()
    stateful.state_dict, stateful.load_state_dict = lambda: {"index": 7}, print
    model.train_dataloader = lambda: {"only": stateful}
    position = loops.saved_position(last_checkpoint(pl, model, max_steps=3))
    assert (position.loader_states, position.between_epochs) == ([{"index": 7}], False)


def test_mark_epoch_finished_resumes_with_the_next_epoch_under_max_steps(pl, model):
    last_checkpoint(pl, model, loops.mark_epoch_finished)
    make_trainer(pl, max_epochs=None, max_steps=8).fit(model, ckpt_path="last.ckpt")
    assert model.events[2:] == ["start 1", 0, 1, 2, 3, "end 1"]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.needs("lightning", "2.5")
def test_mark_epoch_unfinished_resumes_with_the_rest_of_the_epoch(pl, model):
    last_checkpoint(pl, model, loops.mark_epoch_unfinished, max_steps=2)
    make_trainer(pl, max_epochs=2).fit(model, ckpt_path="last.ckpt")
    assert model.events[2:7] == [2, 3, "end 0", "start 1", 0]


@pytest.mark.parametrize("new_iterator", [True, pytest.param(False, marks=pytest.mark.needs("lightning", "2.5.3"))])
def test_forget_restart(pl, model, new_iterator):
    class Counting(list):
        def __iter__(self):
            model.events.append("iter")
            return super().__iter__()

    last_checkpoint(pl, model, loops.mark_epoch_finished)
    model.train_dataloader = lambda: {"only": Counting(loader())}
    hooks = {"on_train_start": lambda trainer: loops.forget_restart(trainer, new_iterator=new_iterator)}
    trainer = make_trainer(pl, hooks, max_epochs=None, max_steps=8)
    trainer.fit(model, ckpt_path="last.ckpt")
    assert model.events[model.events.index("start 1") + 1] == ("iter" if new_iterator else 0)
    assert (plateau_steps(trainer), internals.logger_step(trainer)) == (2, 8)


def test_fit_loaders_are_flat_and_are_asked_for_once(pl, model):
    def note(trainer):
        sizes = {hook: list(map(len, found)) for hook, found in loops.fit_loaders(trainer).items()}
        seen.append((sizes, loops.will_request_loaders(trainer, loops.VAL)))

    seen = []
    hooks = {"on_train_start": note, "on_train_end": note}
    trainer = make_trainer(pl, hooks, num_sanity_val_steps=0, check_val_every_n_epoch=2, max_epochs=2)
    trainer.fit(model)
    assert seen == [({"train_dataloader": [4]}, True), ({"train_dataloader": [4], "val_dataloader": [2, 2]}, False)]
    assert loops.loader_source(trainer, loops.TRAIN) is model


def test_reload_epochs_decide_the_next_reload(pl, model):
    def set_back(trainer):
        loops.set_reload_epoch(trainer, loops.TRAIN, -2)
        loops.set_reload_epoch(trainer, loops.VAL, -1)

    trainer = make_trainer(pl, {"on_train_start": set_back}, max_epochs=3, reload_dataloaders_every_n_epochs=3)
    trainer.fit(model)
    assert [loops.reload_epoch(trainer, hook) for hook in (loops.TRAIN, loops.VAL)] == [1, 2]
    assert model.events[model.events.index("start 1") - 1] == "train_dataloader"


def test_a_restored_metric_shows_in_callback_metrics(pl):
    trainer = make_trainer(pl)
    results.set_default_metric(trainer, "loss", torch.tensor(3.0))
    results.set_default_metric(trainer, "loss", torch.tensor(4.0))
    assert trainer.callback_metrics == {"loss": 3}


def test_what_is_known_after_each_batch(pl, model):
    trainer, seen = make_trainer(pl, accumulate_grad_batches=3), []

    def note():
        seen.append((loops.gradients_pending(trainer), loops.epoch_is_ending(trainer), fetching.fetch_count(trainer)))

    with events_of(trainer).after(Event.BATCH_END, note, ""):
        trainer.fit(model)
    assert seen == [(True, False, 1), (True, False, 2), (False, False, 3), (False, True, 4)]
    assert loops.optimizer_wrappers(trainer)[0].optimizer is trainer.optimizers[0]

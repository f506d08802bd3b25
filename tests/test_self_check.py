"""A private name that has moved turns off the features that need it, with one warning, and the fit goes on."""

import ast
import functools
import sys
import types

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.compat import self_check
from lightning_devguard.compat.self_check import NAMES, Feature
from tests.end_to_end.processes import ROOT
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

PATCHERS = ("wrap_method", "patched", "around_next_call", "_after")
EVERY_NAME = sorted({name for names in NAMES.values() for name in names})
# These are on a class, which cannot hide them from the guard alone.
ON_A_CLASS = [name for name in EVERY_NAME if name.startswith("trainer_class.")]


def hide(monkeypatch, trainer, name):
    """Rename it, as far as the guard can tell: only Lightning and torch themselves still find it."""
    root, *path, attribute = name.split(".")
    if name in ON_A_CLASS:
        exists = self_check._exists
        monkeypatch.setattr(self_check, "_exists", lambda makers, one: one != name and exists(makers, one))
        owner = trainer
    else:
        owner = functools.reduce(getattr, path, self_check.roots(trainer)[root]())
    cls = type(owner)
    find = cls.__getattribute__

    def hiding(self, wanted):
        if wanted == attribute and sys._getframe(1).f_globals.get("__name__", "").startswith("lightning_devguard."):
            raise AttributeError(wanted)
        return find(self, wanted)

    if isinstance(owner, types.ModuleType):
        monkeypatch.setattr(owner, "__class__", type("Hiding", (cls,), {"__getattribute__": hiding}))
    else:
        monkeypatch.setattr(cls, "__getattribute__", hiding, raising=False)


def fit(guard, prepare=lambda trainer: None, **options):
    torch.manual_seed(0)
    prepare(trainer := make_trainer(*[guard] * bool(guard), max_epochs=2))
    trainer.fit(model := Classifier(), loader(X[:64], Y[:64]), loader(X[:4], Y[:4]), **options)
    return model.head.weight.detach()


@functools.cache
def unguarded():
    return fit(None)


def test_nothing_is_off_with_the_installed_versions_and_the_check_draws_no_numbers():
    trainer, before = make_trainer(LambdaCallback()), torch.get_rng_state()
    assert self_check.turned_off(trainer) == (set(), None)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.usefixtures("_one_worker")
@pytest.mark.parametrize("name", EVERY_NAME)
def test_each_name_in_turn(name, monkeypatch, capsys):
    plain, guard = unguarded(), DeviceGuard("guard", every_n_epochs=0, every_n_train_steps=3)
    with monkeypatch.context() as patch:
        weights = fit(guard, lambda trainer: hide(patch, trainer, name))
    (warning,) = problems(guard.findings)
    off = {feature for feature in Feature if feature.value in warning.message}
    assert (warning.kind, capsys.readouterr().err.count("DeviceGuard warning")) == ("feature-off", 1)
    assert off >= {feature for feature in Feature if name in NAMES[feature]}
    assert torch.equal(weights, plain)
    steps = [] if off & {Feature.ALL, Feature.SAVING} else [4] if Feature.PREEMPTION in off else [3, 4]
    assert [(report.step, report.verdict) for report in guard.reports] == [
        (step, "pass") for step in steps if Feature.RELOAD not in off
    ]
    assert (latest_checkpoint("guard") or "").endswith("step=4.ckpt") == bool(steps)


def test_a_file_still_resumes_without_the_exact_resume(monkeypatch):
    fit(DeviceGuard("guard", parity_batches=0))
    hide(monkeypatch, make_trainer(), "trainer._run_sanity_check")
    weights = fit(guard := DeviceGuard(parity_batches=0), ckpt_path="guard/epoch=0-step=2.ckpt")
    assert torch.equal(weights, unguarded())
    assert [finding.kind for finding in guard.findings] == ["feature-off"]


def test_ci_does_not_pass_without_the_check(monkeypatch):
    hide(monkeypatch, make_trainer(), "torch._utils._flatten_dense_tensors")
    with pytest.raises(RuntimeError, match="turned off: the reload check"):
        fit(DeviceGuard(on_unverified="raise"))


def test_the_table_has_every_private_name_that_is_used():
    # The guard's own; those that it asks for first; and those of `load_model`, which is no part of a fit.
    exempt = {"_action", "_loop", "_change", "_broadcast_sigterm_tensor", "_consumed", "_sampler_iter_yielded"}
    exempt |= {"_call_callback_hooks", "_call_lightning_module_hook"}  # only under Lightning 2.4, which cannot change
    exempt |= {"_metadata", "_weight_norm", "should_stop"}
    used = set()
    for path in (ROOT / "lightning_devguard" / "compat").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in PATCHERS:
                used |= {name.value for name in node.args[1:2] if isinstance(name, ast.Constant)}
    assert len(used) > 60
    assert used - exempt - {part for name in EVERY_NAME for part in name.split(".")} == set()

"""A private name that has moved turns off the features that need it, with one warning, and the fit goes on."""

import ast
import collections
import functools
import sys
import types

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.compat import self_check
from lightning_devguard.compat.events import Event
from lightning_devguard.compat.self_check import NAMES, Feature
from tests.end_to_end.processes import ROOT
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

NOT_IN_THE_TABLE = {
    # The guard asks whether these exist.
    *("_broadcast_sigterm_tensor", "_consumed", "_sampler_iter_yielded"),
    # These are documented parts of Python.
    *("_exit", "_fields", "_getframe", "_current_frames", "_replace", "_make", "_asdict"),
    *("_normal_accessor",),  # of Python 3.10's pathlib
    # These belong to `load_model`.
    *("_metadata", "_weight_norm"),
    # These are read only from a TypedStorage in a checkpoint. If they moved, that save would fail with a warning.
    *("_untyped_storage", "_pickle_storage_type"),
    # These are used only under Lightning 2.4, which cannot change, and on FSDP's flat parameters.
    *("_set_sampler_epoch", "_param_infos", "_shared_param_infos"),
}
EVERY_NAME = sorted({name for names in NAMES.values() for name in names})
# These are on a class, which cannot hide them from the guard alone.
ON_A_CLASS = [name for name in EVERY_NAME if name.startswith("trainer_class.")]


def hide(monkeypatch, trainer, *names):
    """Rename them, as far as the guard can tell: only Lightning and torch themselves still find them."""
    makers = self_check.roots(trainer)
    owners = {root: make() for root, make in makers.items()}
    for name in names:
        hide_one(monkeypatch, owners, name)


def hide_one(monkeypatch, owners, name):
    root, *path, attribute = name.split(".")
    if name in ON_A_CLASS:
        exists = self_check._exists
        monkeypatch.setattr(self_check, "_exists", lambda makers, one: one != name and exists(makers, one))
        owner = owners["trainer"]
    else:
        owner = functools.reduce(getattr, path, owners[root])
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


def test_each_name_turns_off_its_features(monkeypatch):
    trainer, exists = make_trainer(), self_check._exists
    for name in EVERY_NAME:
        monkeypatch.setattr(self_check, "_exists", lambda makers, one, name=name: one != name)
        off, warning = self_check.turned_off(trainer)
        assert (off, warning.path) == ({feature for feature in Feature if name in NAMES[feature]}, name)
    assert not exists(self_check.roots(trainer), "trainer.fit_loop._moved")


def names_by_features():
    """All names that turn off the same features are hidden in one fit."""
    groups = collections.defaultdict(list)
    for name in EVERY_NAME:
        groups["+".join(feature.name for feature in Feature if name in NAMES[feature])].append(name)
    return groups


@pytest.mark.parametrize("features", names_by_features())
def test_the_fit_goes_on_without_the_names_of_some_features(features, monkeypatch, capsys):
    plain, guard = unguarded(), DeviceGuard("guard", every_n_epochs=0, every_n_train_steps=3)
    with monkeypatch.context() as patch:
        weights = fit(guard, lambda trainer: hide(patch, trainer, *names_by_features()[features]))
    (warning,) = problems(guard.findings)
    off = {feature for feature in Feature if feature.value in warning.message}
    assert (warning.kind, capsys.readouterr().err.count("DeviceGuard warning")) == ("feature-off", 1)
    assert off >= {Feature[name] for name in features.split("+")}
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


def private_names_used(path):
    """Attributes with a private name, but for those that the package itself defines or assigns on `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            yield node.attr, isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def test_the_table_has_every_private_name_that_a_fit_uses():
    package = ROOT / "lightning_devguard"
    # The simulated device and the tools are no part of an ordinary fit, and the worker is another process.
    others = ("simulation", "tools", "replay", "cuda_alias.py", "fabric.py")
    paths = [path for path in package.rglob("*.py") if not set(others) & set(path.relative_to(package).parts)]
    uses = [use for path in paths for use in private_names_used(path)]
    used = {name for name, _ in uses} - {name for name, is_own in uses if is_own}
    used |= {part for event in Event for part in event.value.split(".") if part.startswith("_")}
    assert len(used) > 60
    assert used - NOT_IN_THE_TABLE - {part for name in EVERY_NAME for part in name.split(".")} == set()

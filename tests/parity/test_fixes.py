"""Every fix that the reload check prints works: the fault is run, its fix is applied, and the check passes.

A fix that is code is executed as it was printed. One that is words stands here beside the code that follows them.
"""

import dataclasses
import re
import types

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.parity import faults
from benchmarks.parity.faults import FAULTS, NAMES
from benchmarks.parity.models import WIDTH, Base, Case, Scale, X, buffered
from benchmarks.parity.runner import is_named, run_case
from tests.toys import problems


def changed(case, **changes):
    return dataclasses.replace(case, **changes)


def overriding(case, **members):
    return changed(case, model=type(case.model.__name__, (case.model,), members))


def after_init(case, edit):
    """The case with `edit(model)` as the last line of its model's constructor."""

    class Edited(case.model):
        def __init__(self, arch="mlp"):
            super().__init__(arch)
            edit(self)

    return changed(case, model=Edited)


def instances(model, class_name):
    found = [layer for layer in model.modules() if class_name in (base.__name__ for base in type(layer).__mro__)]
    assert found, f"the fix names {class_name}, which is no part of the model"
    return found


def printed_methods(case, fix):
    class_name, *sources = re.search(r"give (?:a subclass of )?(\w+) the methods `(.*?)` and `(.*?)`", fix).groups()
    methods = {}
    exec("\n".join(sources), {"torch": torch, "np": np}, methods)

    def edit(model):
        for layer in instances(model, class_name):
            assert not type(layer).__module__.startswith("torch."), "the user cannot edit torch"
            layer.__class__ = type(class_name, (type(layer),), methods)

    return after_init(case, edit)


def printed_line(case, fix):
    """Run the line in the constructor that the fix names. Its `...` stands for the value that was assigned."""
    class_name = next(filter(None, re.search(r"in (\w+)\.__init__|__init__ of (\w+)", fix).groups()))
    (line,) = re.findall(r"`(.*?)`", fix)
    replaced = re.findall(r"replace the assignment to self\.(\w+)", fix)

    def edit(model):
        for layer in instances(model, class_name):
            values = [vars(layer).pop(name) for name in replaced]
            exec(line.replace("...", "values[0]"), {"self": layer, "torch": torch, "values": values})

    return after_init(case, edit)


def persistent(case, fix):
    return overriding(case, make_neck=lambda self: buffered(case.model.make_neck(self).factor, persistent=True))


def without(*methods):
    """Delete the model's own versions of these methods."""
    return lambda case, fix: overriding(case, **{name: getattr(Base, name) for name in methods})


def strict_and_without(method):
    return lambda case, fix: after_init(
        without(method)(case, fix), lambda model: setattr(model, "strict_loading", True)
    )


def using(model_class, **changes):
    return lambda case, fix: changed(case, model=model_class, **changes)


class BuiltInInit(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.neck.append(nn.Linear(WIDTH, WIDTH))


class SavedNumber(faults.UnsavedNumber):
    def __init__(self, arch="mlp", gain=1.0):
        super().__init__(arch, gain)
        self.save_hyperparameters()


class SavedChoice(faults.UnsavedChoice):
    def __init__(self, arch="mlp", smooth=False):
        super().__init__(arch, smooth)
        self.save_hyperparameters()


class SavedShape(faults.UnsavedShape):
    def __init__(self, arch="mlp", classes=10):
        super().__init__(arch, classes)
        self.save_hyperparameters()


class OwnSettings(Base):
    """`MutatedGlobal` with an attribute in place of the global."""

    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.settings = {"temperature": 1.0}

    def on_train_start(self):
        self.settings["temperature"] = 2.0

    def forward(self, x):
        return super().forward(x) / self.settings["temperature"]


class SavesTheAverage(faults.SwappedAverage):
    def on_save_checkpoint(self, trainer, model, checkpoint):
        checkpoint["state_dict"].update(zip(dict(model.named_parameters()), self.average, strict=True))


class SafeRoot(nn.Module):
    def forward(self, x):
        return x if self.training else (x - 100).abs().sqrt()


def module_list(case, fix):
    return after_init(case, lambda model: setattr(model, "extra", nn.ModuleList(model.extra)))


def sorted_ids(case, fix):
    return after_init(case, lambda model: setattr(model, "ids", {n: i for i, n in enumerate(sorted(set(NAMES)))}))


def hook_in_init(case, fix):
    return changed(after_init(case, lambda model: faults.Clamps().on_fit_start(None, model)), callbacks=list)


def with_neck(layer_class):
    return lambda case, fix: overriding(case, make_neck=lambda self: layer_class())


STOP_REMOVING = "stop removing or renaming it in state_dict or on_save_checkpoint, and load with strict=True"
SAVE_ARGUMENTS = "call self.save_hyperparameters() in __init__"
# For each planted fault: words of its printed fix, and a function of the case and that fix which follows them.
FIXES = {
    "key dropped on save": (STOP_REMOVING, strict_and_without("on_save_checkpoint")),
    "key filtered from state_dict": (STOP_REMOVING, strict_and_without("state_dict")),
    "key changed on save": ("stop changing or casting it in on_save_checkpoint", without("on_save_checkpoint")),
    "key reset on load": ("re-initialising it in on_load_checkpoint, load_state_dict", without("load_state_dict")),
    "layer built in setup": ("build every layer in __init__", using(BuiltInInit)),
    "layers in a list": ("make it an nn.ModuleList", module_list),
    "random tensor": ("in Scale.__init__, replace the assignment", printed_line),
    "random array": ("give Scale the methods", printed_methods),
    "random number": ("give Scale the methods", printed_methods),
    "random non-persistent buffer": ('drop persistent=False from register_buffer("factor"', persistent),
    "fitted non-persistent buffer": ('drop persistent=False from register_buffer("factor"', persistent),
    "annealed number": ("give Scale the methods", printed_methods),
    "fitted dict": ("give FittedDict the methods", printed_methods),
    "attribute made in a hook": ("in LateAttribute.__init__, add", printed_line),
    "tuned threshold": ("give TunedThreshold the methods", printed_methods),
    "unsaved number": (SAVE_ARGUMENTS, using(SavedNumber)),
    "unsaved choice of layer": (SAVE_ARGUMENTS, using(SavedChoice)),
    "unsaved shape": (SAVE_ARGUMENTS, using(SavedShape)),
    "ids in set order": ("iterate over sorted(...) instead of the set", sorted_ids),
    "global changed by training": (
        "use an attribute self.settings in place of the global variable",
        lambda case, fix: printed_methods(
            changed(case, model=OwnSettings), fix.replace("MutatedGlobal", "OwnSettings")
        ),
    ),
    "hook added by a callback": ("register the hook in the model's __init__, and nowhere else", hook_in_init),
    "average swapped in to validate": (
        "put them into checkpoint['state_dict'] in on_save_checkpoint",
        using(Base, callbacks=lambda: [SavesTheAverage()]),
    ),
    "train mode set by a callback": ("remove the call of .train()", using(faults.Normalised, callbacks=list)),
    "never put in eval mode": ("leave it in eval mode during validation", without("on_validation_model_eval")),
    "NaN weight": ("if your own code puts NaN or infinity there, correct that", without("on_train_batch_end")),
    "NaN in eval mode": ("look for a division by zero, a log or a root there", with_neck(SafeRoot)),
    "branch on the device": ("look in that layer for a branch on the device", with_neck(nn.GELU)),
}


def printed_fix(case, folder, **options):
    guard = run_case(case, "mlp", folder / "faulty", **options)
    (report,) = guard.reports
    assert report.verdict == "fail", report
    assert is_named(case, report), report.findings
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert error in guard.findings
    return error.fix


def assert_passes(case, folder, **options):
    guard = run_case(case, "mlp", folder / "fixed", **options)
    assert ([report.verdict for report in guard.reports], problems(guard.findings)) == (["pass"], []), guard.reports[0]
    torch.load(guard.reports[0].checkpoint, weights_only=True)  # a fix must not cost the user their plain load


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_and_its_fix_works(name, tmp_path, accelerator, capsys):
    case, (words, apply) = FAULTS[name], FIXES[name]
    fix = printed_fix(case, tmp_path, **accelerator)
    assert words in fix
    assert f"Fix: {fix}" in capsys.readouterr().err
    assert_passes(apply(case, fix), tmp_path, **accelerator)


class AnnealsTorchsLayer(Base):
    def make_neck(self):
        return nn.Softplus()

    def on_train_epoch_start(self):
        self.neck[0].beta += 0.5


class FitsABufferOfTorchsLayer(Base):
    def make_neck(self):
        layer = nn.Identity()
        layer.register_buffer("shift", torch.zeros(WIDTH), persistent=False)
        return layer

    def on_fit_start(self):
        self.neck[0].shift += 1

    def forward(self, x):
        return self.head(self.body(x) + self.neck[0].shift)


class Scaler:
    mean = 0.0

    def fit(self, x):
        self.mean = x.mean(0) + 1


class FitsAPlainObject(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.scaler = Scaler()

    def on_fit_start(self):
        self.scaler.fit(X)

    def forward(self, x):
        return super().forward(x - self.scaler.mean)


class FillsAClassAttribute(Base):
    mean = None

    def on_fit_start(self):
        self.mean = X.mean(0) + 1

    def forward(self, x):
        return super().forward(x if self.mean is None else x - self.mean)


class GrowsABuffer(Base):
    def make_neck(self):
        return buffered(torch.ones(1), persistent=False)

    def on_fit_start(self):
        self.neck[0].factor = torch.linspace(1, 2, WIDTH)


class FitsANumpyScalar(Base):
    def make_neck(self):
        return Scale()

    def on_fit_start(self):
        self.neck[0].factor = X.numpy().std()


class LateIndices(Base):
    def on_fit_start(self):
        self.order = torch.randperm(8)

    def forward(self, x):
        return super().forward(x[:, self.order])


class HidesALayer(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.parts = types.SimpleNamespace(layer=nn.Linear(WIDTH, WIDTH), activation=torch.tanh)

    def forward(self, x):
        return self.head(self.parts.activation(self.parts.layer(self.body(x))))


class DropsOut(pl.Callback):
    def on_validation_start(self, trainer, model):
        model.body[3].train()


def dropout_in_the_hook(case, fix):
    def on_validation_model_eval(self):
        self.eval()
        self.body[3].train()

    return changed(overriding(case, on_validation_model_eval=on_validation_model_eval), callbacks=list)


def assigned_too(case, fix):
    return after_init(case, lambda model: setattr(model, "layer", model.parts.layer))


CHANGED, BUFFER = "changed-by-training", "non-persistent-buffer"
# Owners and values for which `self.register_buffer` or an nn.ModuleList would not do.
AWKWARD = {
    "a number in torch's layer": (Case(AnnealsTorchsLayer, CHANGED), "self.neck[0].beta", printed_methods),
    "a buffer in torch's layer": (Case(FitsABufferOfTorchsLayer, BUFFER), "self.neck[0].register_buffer", printed_line),
    "an owner that is no module": (Case(FitsAPlainObject, CHANGED), "vars(self.scaler)", printed_methods),
    "a name that the class has": (Case(FillsAClassAttribute, CHANGED), "self.mean = state", printed_methods),
    "a buffer that changes shape": (Case(GrowsABuffer, BUFFER), "self.factor = state", printed_methods),
    "a NumPy scalar": (Case(FitsANumpyScalar, CHANGED), ".tolist()", printed_methods),
    "integers made in a hook": (Case(LateIndices, CHANGED), "dtype=torch.int64", printed_line),
    "a layer in a plain object": (Case(HidesALayer, "unregistered-layer"), "also assign each of those", assigned_too),
    "a mode that is meant": (
        Case(Base, "mode-differs", callbacks=lambda: [DropsOut()]),
        "set it in the model's on_validation_model_eval",
        dropout_in_the_hook,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_the_fix_suits_the_owner_and_the_value(name, tmp_path):
    case, words, apply = AWKWARD[name]
    fix = printed_fix(case, tmp_path)
    assert words in fix
    assert_passes(apply(case, fix), tmp_path)


def test_the_fix_for_a_run_that_really_diverged(tmp_path):
    def with_rate(rate):
        case = Case(Base, "non-finite")
        return overriding(case, configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), rate))

    assert "train with a lower learning rate" in printed_fix(with_rate(1e30), tmp_path)
    assert_passes(with_rate(0.01), tmp_path)

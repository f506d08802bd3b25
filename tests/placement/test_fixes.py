"""Each printed fix is typed in as printed, and the run then passes."""

import dataclasses
import importlib.util
import inspect
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.placement import faults
from benchmarks.placement.faults import FAULTS
from benchmarks.placement.harness import Case, Sample, X, Y, classify, fields, run
from lightning_devguard import DeviceGuard, explain
from lightning_devguard.simulation import kernels
from tests.toys import problems

REPAIR = 'DeviceGuard(on_mismatch="repair")'


def error_of(case, accelerator, *callbacks, **options):
    guard = DeviceGuard(every_n_epochs=0, **options)
    assert run(case, accelerator, guard, *callbacks)[1] is not None
    (finding,) = [finding for finding in guard.findings if finding.severity == "error"]
    return finding


def assert_passes(case, accelerator, *callbacks):
    guard = DeviceGuard(every_n_epochs=0)
    assert run(case, accelerator, guard, *callbacks)[1] is None
    assert [finding for finding in problems(guard.findings) if finding.kind != "batch-device"] == []


def assert_an_offered_repair_works(finding, case, accelerator, *callbacks):
    if REPAIR in finding.fix:
        assert run(case, accelerator, DeviceGuard(every_n_epochs=0, on_mismatch="repair"), *callbacks)[1] is None


def quoted(pattern, finding):
    found = re.search(pattern, str(finding))
    assert found, str(finding)
    return found[1]


def edited(code, old, new):
    """The function or class `code`, compiled again with `new` in place of `old`."""
    source, namespace = textwrap.dedent(inspect.getsource(code)), dict(vars(inspect.getmodule(code)))
    assert source.count(old) == 1
    exec(source.replace(old, new), namespace)
    return namespace[code.__name__]


def with_statement(code, finding):
    """`code` with the statement that the fix ends in, put before the line that failed."""
    line, statement = quoted(r"\n  at \S+   (.*)", finding), quoted(r"Fix: .*?: (.* = .*)\.$", finding)
    indent = re.search(rf"( *){re.escape(line)}", textwrap.dedent(inspect.getsource(code)))[1]
    return edited(code, line, f"{statement}\n{indent}{line}")


# The planted faults


def in_step(old, new, pattern):
    return lambda case, finding: replace(case, step=edited(case.step, old, new.format(quoted(pattern, finding))))


def in_first_layer(layer, old, new, pattern):
    def mend(case, finding):
        return replace(case, state=faults.sequence(edited(layer, old, new.format(quoted(pattern, finding)))()))

    return mend


def by_statement(case, finding):
    return replace(case, step=with_statement(case.step, finding))


def in_dataset(case, finding):
    key = eval(finding.path.removeprefix("batch"))[0]
    batch = dict(case.batch) if isinstance(case.batch, dict) else list(case.batch)
    batch[key] = eval(f"value{quoted(r'call (.[a-z]+..) on it', finding)}", {"value": batch[key]})
    return replace(case, batch=batch)


def as_dataclass(case, finding):
    quoted("(make the batch a dict, a tuple or a dataclass|remove frozen=True)", finding)

    def plain(batch):
        return batch if isinstance(batch, dict) else dataclasses.make_dataclass("Plain", vars(batch))(**vars(batch))

    return replace(case, batch=plain(case.batch), validation=tuple(map(plain, case.validation)))


def advised(words, **changes):
    return lambda case, finding: quoted(f"({re.escape(words)})", finding) and replace(case, **changes)


def buffers(**tensors):
    def register(self, stage):
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    return {"state": dict, "hooks": {"setup": register}}


def table_as_buffer(case, finding):
    call = quoted(r'in Positions, keep it with (self.register_buffer\("table", )', finding)
    layer = edited(faults.Positions, "self.table = torch.randn(16, 4)", f"{call}torch.randn(16, 4))")
    return replace(case, state=lambda: {"positions": layer()})


def prior_from_buffers(self, batch):
    return torch.distributions.Normal(self.loc, self.scale).log_prob(self.head(batch["image"])).sum()


def with_registered_layer(self, batch):
    return self.squash(self.head(batch["image"])).sum()


def cast_layers(case, finding):
    call = quoted(r"or call (\S+) on it", finding)
    return replace(case, state=lambda: {name: eval(f"it{call}", {"it": it}) for name, it in case.state().items()})


DEVICE, ARGUMENT = r"with (device=\S+)\.$", r"Fix: (?:use|pass) (\S+)"
MENDS = {
    "custom batch object": as_dataclass,
    "custom batch in one loader": as_dataclass,
    "batch field through locals": as_dataclass,
    "frozen dataclass": as_dataclass,
    "NumPy array in the batch": advised("torch.as_tensor(...)", batch=fields(image=torch.as_tensor(X.numpy()))),
    "tensor made in the step": in_step("(hidden.shape)", "(hidden.shape, {})", DEVICE),
    "tensor made inline, over several lines": in_step("(8, 1)", "(8, 1, {})", DEVICE),
    "mask made in a nested module": in_first_layer(faults.Masked, "len(x), 4", "len(x), 4, {}", DEVICE),
    "initial LSTM state": in_step("(1, 4)", "(1, 4, {})", DEVICE),
    ".to(device) thrown away": by_statement,
    ".to(device) of a field thrown away": by_statement,
    "lengths counted on the device": in_step(", counts,", ", {},", ARGUMENT),
    "output moved to the CPU": in_step(".cpu()", ".cpu(){}", r"back with (\S+)\.$"),
    "plain tensor attribute": advised('self.register_buffer("mix"', **buffers(mix=torch.eye(4))),
    "attribute returned by a submodule": table_as_buffer,
    "distribution attribute": advised(
        "self.register_buffer, and build the Normal from them where it is used",
        step=prior_from_buffers,
        **buffers(loc=torch.zeros(4), scale=torch.ones(4)),
    ),
    "layers in a list": advised("nn.ModuleList", state=lambda: {"branches": nn.ModuleList([nn.Linear(4, 4)])}),
    "layer made in the step": advised(
        "__init__", step=with_registered_layer, state=lambda: {"squash": nn.Linear(4, 1)}
    ),
    "layer left on the CPU": advised("remove any .cpu()", hooks={}),
    "metric in a dict": advised(
        "nn.ModuleDict", state=lambda: {"metrics": nn.ModuleDict(faults.accuracy()["metrics"])}
    ),
    ".numpy() on the device": in_step("predictions.detach()", "{}", ARGUMENT),
    "NumPy function on the device": in_step("(confidence,", "({},", ARGUMENT),
    "lengths on the device": in_step('batch["lengths"]', "{}", ARGUMENT),
    "float64 from NumPy in the step": in_step("(4))", "(4)){}", r"call (\S+) on it"),
    "float64 from an earlier layer": in_first_layer(faults.ToDouble, ".double()", "{}", r"with (\S+) instead"),
    "model turned to double": cast_layers,
    "one layer turned to double": cast_layers,
}


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_the_fix_of_a_planted_fault_works(case, accelerator):
    finding = error_of(case, accelerator)
    assert_passes(MENDS.get(case.name, in_dataset)(case, finding), accelerator)
    assert_an_offered_repair_works(finding, case, accelerator)


# Code that is no LightningModule


class KeepsBest(pl.Callback):
    def __init__(self):
        self.best = torch.full((1,), torch.inf)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.best = torch.minimum(self.best, outputs["loss"][None])


class KeepsSums(pl.Callback):
    def __init__(self):
        self.sums = {"weight": torch.zeros(4, 4)}

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.sums["weight"] += pl_module.head.weight.detach()


class Probes(pl.Callback):
    def __init__(self):
        self.probe = nn.Linear(4, 1)

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.probe(pl_module.head.weight)


class Samples(pl.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        noise = torch.randn(2, 4)
        pl_module.head(noise)


class UsesGlobal(pl.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.head(X)


CALLBACKS = {
    KeepsBest: with_statement,
    KeepsSums: with_statement,
    Probes: lambda cls, finding: edited(cls, "self.probe(", f"self.probe{quoted(r'call (.to.*) on it', finding)}("),
    Samples: lambda cls, finding: edited(cls, "(2, 4)", f"(2, 4, {quoted(DEVICE, finding)})"),
    UsesGlobal: lambda cls, finding: edited(cls, "(X)", f"({quoted(ARGUMENT, finding)})"),
}


@pytest.mark.parametrize("callback", CALLBACKS, ids=lambda callback: callback.__name__)
def test_a_fix_in_a_callback(callback, accelerator):
    finding = error_of(Case(""), accelerator, callback())
    assert not re.search("register_buffer|self.device|repair", finding.fix)
    assert_passes(Case(""), accelerator, CALLBACKS[callback](callback, finding)())


class Averages(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        self.averages = [torch.zeros_like(parameter) for parameter in pl_module.parameters()]

    def on_train_batch_end(self, trainer, pl_module, *_):
        for average, parameter in zip(self.averages, pl_module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)


def test_a_fix_keeps_an_update_in_place(accelerator):
    statement = quoted(r"before it is read: (.*)\.$", error_of(Case(""), accelerator, Averages()))
    callback = edited(Averages, "for average,", f"{statement}\n        for average,")()
    assert_passes(Case(""), accelerator, callback)
    assert all(average.any() for average in callback.averages)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("average", torch.zeros(p.shape))
            self.state[p]["average"].add_(p.grad)


def test_a_fix_in_an_optimizer(accelerator):
    def using(optimizer):
        return Case("", hooks={"configure_optimizers": lambda self: optimizer(self.parameters())})

    finding = error_of(using(Momentum), accelerator)
    assert finding.fix == 'move it first: self.state[p]["average"] = self.state[p]["average"].to(p.device).'
    assert_passes(using(with_statement(Momentum, finding)), accelerator)


def test_a_fix_for_the_state_of_torchs_own_optimizer(device):
    model = nn.Linear(4, 4)
    adagrad = torch.optim.Adagrad(model.parameters())
    model.to(device)(X.to(device)).sum().backward()
    with pytest.raises(RuntimeError), explain(model) as findings:
        adagrad.step()
    assert findings[0].path == 'adagrad.state[weight]["sum"]'
    exec(quoted(r"call (.*)\.$", findings[0]))
    adagrad.step()


def assigned_in_the_step(self, batch):
    self.offset = torch.ones(4)
    return self.head(batch["image"] + self.offset).sum()


def array_in_the_step(self, batch):
    centre = np.ones(4)
    return self.head(batch["image"] - centre).sum()


def list_into_numpy(self, batch):
    losses = [classify(self, batch).detach()]
    np.mean(losses)


@pytest.mark.parametrize(
    ("step", "mend"),
    [
        (assigned_in_the_step, by_statement),
        (array_in_the_step, in_step("- centre", "- {}", r"Fix: use (.*) here")),
        (list_into_numpy, in_step("(losses)", "({})", r"Fix: use (.*) here")),
    ],
)
def test_a_fix_in_a_step(step, mend, accelerator):
    finding = error_of(case := Case("", step), accelerator)
    assert REPAIR not in finding.fix
    assert_passes(mend(case, finding), accelerator)


def test_the_fix_for_a_batch_names_what_keeps_it_back(accelerator):
    nested = Case("", lambda self, batch: self.head(batch["extra"].image).sum(), {"extra": Sample(image=X)})
    assert error_of(nested, accelerator).fix.startswith('make batch["extra"] a dict')
    assert REPAIR not in error_of(nested, accelerator, ignore=['batch["extra"]']).fix
    hooked = Case("", hooks={"transfer_batch_to_device": lambda self, batch, *_: batch})
    assert error_of(hooked, accelerator).fix == "move it in your transfer_batch_to_device."


# Code that the user cannot edit

LIBRARY = """
import torch

class Whiten(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.eye(4)

    def forward(self, x):
        if x.device != self.matrix.device:
            raise ValueError("The input should be on the same device as the matrix")
        return x @ self.matrix

def jitter(x):
    noise = torch.rand(x.shape)
    return x + noise

def shifted(x):
    return x + torch.from_numpy(torch.ones(4).numpy())
"""


@pytest.fixture
def library(monkeypatch):
    (path := Path("site-packages/vision.py").absolute()).parent.mkdir()
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("vision", path)
    monkeypatch.setitem(sys.modules, "vision", module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(globals(), "vision", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(("holder", "path"), [(nn.ModuleList, "net.0.matrix"), (list, "net[0].matrix")])
def test_a_fix_for_a_tensor_that_a_librarys_layer_holds(holder, path, library, accelerator):
    def step(self, batch):
        return self.head(self.net[0](batch["image"])).sum()

    case = Case("", step, state=lambda: {"net": holder([library.Whiten()])})
    finding = error_of(case, accelerator)
    assert finding.path == path
    statement = quoted(r"in your LightningModule's setup: (.*?root_device.)", finding)
    assert_passes(replace(case, hooks={"setup": lambda self, stage: exec(statement)}), accelerator)
    assert_an_offered_repair_works(finding, case, accelerator)


def jittered(self, batch):
    return self.head(vision.jitter(batch["image"])).sum()  # noqa: F821


def shifted(self, batch):
    return self.head(vision.shifted(batch["image"])).sum()  # noqa: F821


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    ("step", "mend"),
    [
        (jittered, in_step("return", "{} return", "run that line under `(.*)`")),
        (shifted, in_step('"])', '"].cpu()){}', r"CPU tensors, and move its result with (\S+)\.$")),
    ],
)
def test_a_fix_for_a_tensor_that_a_library_makes(step, mend, accelerator):
    case = Case("", step)
    assert_passes(mend(case, error_of(case, accelerator)), accelerator)


# MPS


@pytest.fixture
def mps(simulated, monkeypatch):
    """The simulated device, refusing float64 with the error that MPS raises."""
    to_host = kernels._Kernel.to_host

    def refusing(kernel, value, *others):
        if getattr(value, "dtype", value) is torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                "Please use float32 instead."
            )
        return to_host(kernel, value, *others)

    monkeypatch.setattr(kernels._Kernel, "to_host", refusing)
    return simulated


def widened(self, batch):
    total = classify(self, batch).double()
    return total * 2


def weights_from_numpy(self, batch):
    weights = torch.from_numpy(np.ones(4))
    return self.head(batch["image"] * weights.to(self.device)).sum()


ON_MPS = [
    (Case("", batch=fields(weight=Y.double()), path='batch["weight"]'), in_dataset),
    (Case("", widened, path="classify(self, batch).double()"), in_step(".double()", "{}", r"with (\S+) instead")),
    (Case("", weights_from_numpy, path="weights"), in_step("(4))", "(4)){}", r"call (\S+) on it")),
    (Case("", state=lambda: {"head": nn.Linear(4, 4).double()}, path="head.weight"), cast_layers),
]


@pytest.mark.parametrize(("case", "mend"), ON_MPS, ids=[case.path for case, _ in ON_MPS])
def test_float64_on_mps_is_explained(case, mend, mps):
    finding = error_of(case, mps)
    assert (finding.kind, finding.path) == ("wrong-dtype", case.path)
    assert "is float64, but MPS has no float64" in finding.message
    assert "64-true" not in finding.fix
    assert (REPAIR in finding.fix) == (mend is in_dataset)
    assert_passes(mend(case, finding), mps)
    assert_an_offered_repair_works(finding, case, mps)

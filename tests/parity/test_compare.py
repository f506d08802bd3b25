import copy

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.testing import assert_close

from benchmarks.parity import controls, faults
from benchmarks.parity.models import BODIES, Scale, X
from lightning_devguard import DeviceGuard, compare
from lightning_devguard.parity.record.precision import strict_precision
from tests.toys import Classifier, loader, make_trainer, problems


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("arch", BODIES)
def test_a_healthy_model_passes_and_is_left_as_it_was(arch, dtype, device):
    model, x = nn.Sequential(BODIES[arch](), controls.Observer()).to(device, dtype), X[:8].to(device, dtype)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = compare(model, x)
    assert (report.verdict, problems(report.findings)) == ("pass", []), report
    assert report.metrics["parity/output_error"] < 0.05
    assert all(layer.training for layer in model.modules())
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out = torch.randn(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.out(x @ self.mix.to(x))


class Listed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.rest = nn.Linear(8, width), [nn.Linear(width, 2)]

    def forward(self, x):
        return self.rest[0].to(x)(self.first(x))


class Forgets(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = self.weight.detach()


def with_train_mode_norm():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    model[1].train()
    return model


@pytest.mark.parametrize(
    ("build", "verdict", "kind", "path"),
    [
        (Projects, "fail", "random-state", "mix"),
        (lambda: nn.Sequential(nn.Linear(8, 8), Projects()), "fail", "random-state", "1.mix"),
        (lambda: Listed(4), "fail", "unregistered-layer", "rest"),
        (lambda: nn.Sequential(Forgets(8, 2)), "fail", "key-missing", "0.bias"),
        (lambda: nn.Sequential(nn.Linear(8, 8), faults.Branch()), "fail", "device-divergence", "1"),
        (lambda: nn.Sequential(nn.Linear(8, 8), faults.Root()), "fail", "non-finite", "1"),
        (with_train_mode_norm, "fail", "mode-differs", "1"),
        (lambda: nn.Sequential(nn.Linear(8, 8), Scale(torch.randn(8))), "unverified", "unverified", "1.factor"),
    ],
)
def test_a_fault_is_named(build, verdict, kind, path, device):
    report = compare(build().to(device), X[0].to(device))
    assert (report.verdict, [(f.kind, f.path) for f in problems(report.findings)]) == (verdict, [(kind, path)]), report


def test_a_chaotic_network_is_held_to_the_cpus_own_rounding(device):
    class Chaos(nn.Module):
        def forward(self, x):
            return torch.sin(3 * x) if x.is_cpu else 3 * x.sin() - 4 * x.sin() ** 3

    model = nn.Sequential(nn.Linear(8, 8), *(Chaos() for _ in range(20))).to(device).eval()
    report = compare(model, X[0].to(device))
    assert report.metrics["parity/output_error"] > 1e-4
    assert report.verdict == "pass", report


def test_a_users_hook_is_not_run_again():
    model, calls = nn.Linear(8, 2), []
    model.register_forward_hook(lambda *args: calls.append(1))
    assert compare(model, X[0]).verdict == "pass"
    assert calls == []


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected an nn\.Module as `model`, but got dict"):
        compare({}, X)
    with pytest.raises(TypeError, match="inputs after the model"):
        compare(nn.Linear(8, 2))


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs the per-operator switches")
@pytest.mark.parametrize("setter", ["none", "old", "new"])
def test_strict_precision_turns_every_switch_off_and_back(setter):
    backends = torch.backends
    owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]

    def switches():
        return [owner.fp32_precision for owner in owners], backends.mha.get_fastpath_enabled()

    if setter == "old":
        torch.set_float32_matmul_precision("high")
    if setter == "new":
        backends.cuda.matmul.fp32_precision = "tf32"
    try:
        before = switches()
        with strict_precision(torch.device("cpu"), torch.float32):
            precisions, fast_path = switches()
            assert set(precisions) <= {"ieee", "none"}
            assert not fast_path
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert backends.cudnn.allow_tf32


def test_a_lightning_module_after_a_fit():
    model = Classifier()
    make_trainer(DeviceGuard()).fit(model, loader(), loader())
    assert compare(model.eval(), torch.randn(4, 16)).verdict == "pass"
    assert model.trainer.global_step == 4


NEEDS_TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: nn.Sequential(model, nn.Tanh())], ids=["whole", "part"]
)
@pytest.mark.parametrize(
    "convert",
    [lambda model: torch.jit.trace(model, X[0]), lambda model: torch.jit.script(model)],
    ids=["trace", "script"],
)
def test_a_torchscript_module(convert, wrap):
    model = wrap(convert(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval())).eval()
    state = copy.deepcopy(model.state_dict())
    report = compare(model, X[0])
    assert (report.verdict, report.findings, report.metrics["parity/output_error"]) == ("pass", [], 0)
    assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_a_model_that_samples_passes_and_uses_up_no_random_numbers(device):
    model, x = nn.Sequential(nn.Linear(8, 8), controls.Noise()).to(device).eval(), X[0].to(device)
    torch.manual_seed(0)
    report, after = compare(model, x), torch.rand(2, device=device).cpu()
    torch.manual_seed(0)
    assert (report.verdict, problems(report.findings)) == ("pass", []), report
    assert torch.equal(after, torch.rand(2, device=device).cpu())


@NEEDS_TORCHSCRIPT
def test_a_model_that_cannot_be_copied_is_unverified():
    x, plain = torch.randn(4, 8), nn.Sequential(nn.Linear(8, 2)).eval()
    for model in (torch.jit.freeze(torch.jit.script(plain)), torch.export.export(plain, (x,)).module()):
        assert compare(model, x).verdict == "unverified"


class Masked(nn.Linear):
    def forward(self, x, *, model=None, mask=None):
        return super().forward(x) * mask


def test_keyword_inputs():
    model = Masked(8, 2).eval()
    assert compare(model, x=X[0], mask=torch.ones(2), model="a name").verdict == "pass"
    assert compare(nn.Sequential(Projects()).eval(), input=X[0]).verdict == "fail"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_model_that_fabric_has_wrapped(precision):
    fabric = Fabric(accelerator="cpu", precision=precision)
    report = compare(fabric.setup(nn.Sequential(nn.Linear(8, 8), nn.ReLU())).eval(), X[0])
    assert (report.verdict, problems(report.findings)) == ("pass", []), report
    assert (report.metrics["parity/output_error"] > 1e-4) == (precision != "32-true")
    assert [finding.path for finding in problems(compare(fabric.setup(Projects()).eval(), X[0]).findings)] == ["mix"]


class Tempered(nn.Linear):
    def __init__(self, inputs, outputs, gain=1.0):
        super().__init__(inputs, outputs)
        self.temperature = 1.0
        self.gain = gain
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.gain * super().forward(x) / self.temperature


def test_numbers_that_a_copy_has_inherited_are_named():
    model = Tempered(8, 2).eval()
    model(X[0])
    report = compare(model, X[0])
    assert (report.verdict, [(f.kind, f.path) for f in report.findings]) == ("pass", [("not-checked", "gain")])
    model.temperature = 0.2
    report = compare(model, X[0])
    assert (report.verdict, [finding.path for finding in problems(report.findings)]) == ("unverified", ["temperature"])
    assert "0.2 now, but the constructor of Tempered sets it to 1" in str(report)

"""Models that compute another function on CUDA, or under its autocast, than after a reload on the CPU."""

import pytest
import torch
from torch import nn

from benchmarks.parity.models import WIDTH, Base, Case
from benchmarks.parity.runner import run_case
from tests.cuda.idioms import PaddedEncoder, padding_of
from tests.toys import problems


class MeanOverPadding(PaddedEncoder):
    def forward(self, x):
        return self.encoder(self.embed(x), src_key_padding_mask=padding_of(x)).mean(1)


class Padded(Base):
    def __init__(self, arch):
        super().__init__(arch)
        self.body = MeanOverPadding()


class OtherKernel(nn.Module):
    def forward(self, x):
        return x.sigmoid() if x.is_cuda else x.tanh()


class BranchOnCuda(Base):
    def make_neck(self):
        return OtherKernel()


class BranchOnAutocast(Base):
    def forward(self, x):
        features = self.body(x)
        return self.head(features.clamp(max=0.5) if torch.is_autocast_enabled("cuda") else features)


class EpsilonOfTheDtype(Base):
    def forward(self, x):
        features = self.body(x)
        return self.head(features / (features.abs().mean() + 1e3 * torch.finfo(features.dtype).eps))


class Underflows(Base):
    """The small values become zero in float16, so training never sees the features that they carry."""

    def make_neck(self):
        layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        layer.weight.copy_(1e-9 * torch.eye(WIDTH))
        return layer

    def forward(self, x):
        features = self.body(x)
        return self.head(features - 2e9 * self.neck(features).float())


def report_of(model, precision, folder):
    guard = run_case(Case(model), "mlp", folder, accelerator="cuda", precision=precision)
    return guard.reports[-1], "\n".join(map(str, problems(guard.findings)))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_padding_that_only_the_cpus_fast_path_clears_is_named(precision, tmp_path):
    report, said = report_of(Padded, precision, tmp_path)
    assert report.verdict == "fail"
    assert "enable_nested_tensor=False" in said


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (BranchOnCuda, "16-mixed"),
        (BranchOnCuda, "bf16-mixed"),
        (BranchOnAutocast, "16-mixed"),
        (BranchOnAutocast, "bf16-mixed"),
        (EpsilonOfTheDtype, "16-mixed"),
        (EpsilonOfTheDtype, "bf16-mixed"),
        (Underflows, "16-mixed"),
    ],
)
def test_another_function_is_not_taken_for_rounding(model, precision, tmp_path):
    report, said = report_of(model, precision, tmp_path)
    assert report.verdict == "fail", said


class NeedsAutocast(Base):
    def __init__(self, arch):
        super().__init__(arch)
        self.body.requires_grad_(False).bfloat16()


def test_dtypes_that_only_autocast_reconciles_are_not_blamed_on_a_device(tmp_path):
    report, said = report_of(NeedsAutocast, "bf16-mixed", tmp_path)
    assert report.verdict == "unverified"
    assert "Cast the input of the half-precision part" in said

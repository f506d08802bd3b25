"""What rounding and random numbers may excuse, and what they may not."""

import os

import pytest
import torch
from torch import nn

from lightning_devguard import DeviceGuard, compare
from lightning_devguard.parity.record.noise import OtherDraws
from lightning_devguard.parity.record.precision import strict_precision
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def in_worker():
    return "LIGHTNING_DEVGUARD_REPLAY" in os.environ


def check(model, data=None, **options):
    make_trainer(guard := DeviceGuard(), **options).fit(model, data or loader(), data or loader())
    return guard.reports[-1]


TOKENS = torch.where(torch.arange(12) < 2 + torch.arange(128)[:, None] % 5, 1 + Y[:, None], 0)


class Padded(Classifier):
    """Live, its encoder keeps the padding, as CUDA's autocast makes it do."""

    nested = True

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=self.nested)

    def encode(self, x):
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(before and in_worker())
        try:
            return self.encoder(self.embed(x), src_key_padding_mask=x == 0)
        finally:
            torch.backends.mha.set_fastpath_enabled(before)

    def forward(self, x):
        return self.head(self.encode(x).mean(1))


class WithTheFix(Padded):
    nested = False


class MasksItsPadding(Padded):
    def forward(self, x):
        return self.head((self.encode(x) * (x != 0)[..., None]).sum(1))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.forward(batch[0]), batch[1]))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_encoder_whose_padded_positions_are_pooled_fails_with_a_fix_that_works(precision):
    (error,) = problems(check(Padded(), loader(TOKENS, Y), precision=precision).findings)
    assert (error.severity, error.path) == ("error", "encoder")
    assert "enable_nested_tensor=False" in error.fix
    assert check(WithTheFix(), loader(TOKENS, Y), precision=precision).verdict == "pass"


def test_an_encoder_whose_padded_positions_are_masked_passes():
    report = check(MasksItsPadding(), loader(TOKENS, Y))
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("pass", ["padded-positions"]), report


class Sensitive(Classifier):
    """Rounding scrambles its features, so that the reloaded model's cosine is no further off than a sine would be."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        wave = torch.cos if in_worker() else torch.sin
        return self.head(wave(300 * self.project(x).float()))


def test_a_limit_that_would_excuse_another_function_earns_no_pass():
    report = check(Sensitive(), precision="bf16-mixed")
    assert (report.verdict, problems(report.findings)) == ("unverified", [])
    assert "cannot tell whether there is a fault" in str(report)


def test_a_loss_that_half_precision_rounds_away_is_no_fault():
    class Confident(Classifier):
        def validation_step(self, batch, batch_idx):
            scores = self(batch[0])
            margins = 8 * nn.functional.one_hot(batch[1], 8) + scores / 100
            self.log("val_loss", margins.softmax(1).max(1).values.add(1).div(2).log().neg().mean())

    report = check(Confident(), precision="bf16-true")
    assert (report.verdict, problems(report.findings)) == ("pass", []), report
    assert abs(report.metrics["parity/val_loss/gap"]) > 3e-4


class Detects(Classifier):
    """Two boxes have almost one score, so that rounding decides their order."""

    def __init__(self):
        super().__init__()
        self.tie = nn.Identity()

    def validation_step(self, batch, batch_idx):
        self(batch[0], as_records=True)

    def forward(self, x, as_records=False):
        logits = self.head(x)
        if not as_records:
            return logits
        twins = self.tie(logits[:, :1].abs().expand(-1, 2) + 1).float()
        scores, labels = (twins + torch.tensor([0, 1e-3 if in_worker() else -1e-3])).sort()
        return [{"scores": a, "labels": b, "boxes": torch.eye(2)[b]} for a, b in zip(scores, labels, strict=True)]


def test_detections_that_rounding_reorders_pass_and_the_note_has_the_curves_figure():
    report = check(Detects(), loader(batch_size=4), precision="bf16-mixed", limit_val_batches=8)
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("pass", ["precision"]), report
    assert f"up to {report.metrics['parity/output_error']:.1g} (relative)" in report.findings[0].message
    assert "the order of two boxes" in report.findings[0].message


class Chaos(nn.Module):
    def forward(self, x):
        return torch.sin(9 * x) if x.is_cpu else torch.cos(9 * x - torch.pi / 2)


def test_nor_does_such_a_limit_between_layers(device):
    model = nn.Sequential(nn.Linear(16, 16), *(Chaos() for _ in range(20))).to(device).eval()
    report = compare(model, X.to(device))
    assert (report.verdict, problems(report.findings)) == ("unverified", []), report


class SeededInTheStep(Classifier):
    def validation_step(self, batch, batch_idx):
        x = batch[0]
        torch.manual_seed(batch_idx)
        super().validation_step([x + torch.randn(16, len(x), device=x.device).T, batch[1]], batch_idx)


class SeededInForward(Classifier):
    """One seed gives other numbers on another device."""

    def forward(self, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(3 if x.is_cpu else 4))
        return self.head(x + noise.to(x.device))


class SeededOnTheHost(Classifier):
    def forward(self, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(3))
        return self.head(x + noise.to(x.device))


@pytest.mark.parametrize("model_class", [SeededInTheStep, SeededInForward, SeededOnTheHost])
def test_seeded_noise_raises_no_alarm(model_class, accelerator):
    report = check(model_class(), **accelerator)
    assert (report.verdict != "fail", problems(report.findings)) == (True, []), report
    if model_class is SeededOnTheHost:
        assert (report.verdict, report.metrics["parity/output_error"] < 1e-3) == ("pass", True)


def test_other_draws_differ_although_the_code_sets_a_seed_and_nothing_else_changes():
    def draw():
        return torch.rand(4, generator=torch.Generator().manual_seed(0))

    plain, state = draw(), torch.get_rng_state()
    with OtherDraws(seed=1):
        assert not torch.equal(draw(), plain)
        nn.functional.scaled_dot_product_attention(*[X.view(1, 8, 16, 16)] * 3)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_may_set_cudnns_flags_in_plain_float32():
    cudnn = torch.backends.cudnn
    with strict_precision(torch.device("cpu"), torch.float32):
        with cudnn.flags(enabled=False):
            assert not cudnn.enabled
            assert cudnn.conv.fp32_precision != "tf32" if hasattr(cudnn, "conv") else not cudnn.allow_tf32
        assert cudnn.enabled
    assert cudnn.allow_tf32


def test_the_layers_of_such_a_model_are_compared(device):
    class WithoutCudnn(nn.Linear):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x) * (1 if x.is_cpu else 1.0005)

    report = compare(WithoutCudnn(16, 4).to(device).eval(), X.to(device))
    assert [finding.kind for finding in problems(report.findings)] == ["device-divergence"]

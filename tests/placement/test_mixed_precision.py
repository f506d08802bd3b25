"""The errors that only mixed precision has. The CPU's autocast and gradient scaler raise them as CUDA's do."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_devguard import DeviceGuard, explain
from tests.toys import Classifier, X, loader, make_trainer, problems


@pytest.fixture(params=["cpu", "cuda"])
def accelerator(request):
    if request.param == "cpu":
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}


class PartlyFrozen(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 8))


def fit(model, accelerator):
    guard = DeviceGuard(every_n_epochs=0)
    make_trainer(guard, **accelerator).fit(model, loader(), loader())
    return problems(guard.findings)


def test_half_weights_under_a_scaler_are_named(accelerator):
    guard = DeviceGuard(every_n_epochs=0)
    with pytest.raises(ValueError, match="unscale FP16"):
        make_trainer(guard, **accelerator).fit(PartlyFrozen().half(), loader(), loader())
    (finding,) = problems(guard.findings)
    assert finding.message == (
        "head.1.weight is float16, but the gradient scaler needs every trainable parameter to be float32."
    )
    assert finding.fix.startswith("remove the .half()")


def test_the_fix_for_half_weights_works_as_printed(accelerator):
    model = PartlyFrozen().half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(X.half()).float().mean()).backward()
    with pytest.raises(ValueError, match="unscale FP16"), explain(model) as findings:
        scaler.step(optimizer)
    model = PartlyFrozen().half()
    exec(findings[0].fix.rpartition("is built: ")[2], {"model": model})
    assert fit(model, accelerator) == []
    assert (model.head[0].weight.dtype, model.head[1].weight.dtype) == (torch.float16, torch.float32)


class Masked(Classifier):
    lowest = -1e9

    def forward(self, x):
        scores = self.head(x)
        return scores.masked_fill(torch.arange(8, device=x.device) > 8, self.lowest)


def test_a_mask_value_beyond_float16_is_named_with_a_fix_that_works(accelerator):
    with pytest.raises(RuntimeError, match="scores is float16, but this line writes a number into it") as caught:
        fit(Masked(), accelerator)
    caught.match(r"Fix: use torch.finfo\(torch.float16\).min")
    mended = Masked()
    mended.lowest = torch.finfo(torch.float16).min
    assert fit(mended, accelerator) == []

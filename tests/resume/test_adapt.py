from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from lightning_devguard import DeviceGuard
from tests.data.gpu import digits_model
from tests.resume.runs import Noisy, batches, fit, found, portable, same_weights, seed, stock
from tests.toys import make_trainer, problems

GPU_FILES = Path(digits_model.__file__).parent


class Parallel(nn.Module):
    """Names its weights as DataParallel does, which would move them to a GPU."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


WRAPPERS = {"plain": lambda layer: layer, "compiled": lambda layer: torch.compile(layer, backend="eager")}
WRAPPERS["parallel"] = Parallel


def wrapped(kind):
    model = Noisy()
    model.head = WRAPPERS[kind](model.head)
    return model


@pytest.mark.parametrize(("then", "now"), [("compiled", "plain"), ("plain", "compiled"), ("parallel", "compiled")])
def test_compiled_and_plain_resume_each_other_exactly(then, now):
    fit(whole := wrapped(then), max_epochs=2)
    guard = fit(resumed := wrapped(now), "again", portable(0), max_epochs=2)
    assert same_weights(whole, resumed)
    assert [finding.path for finding in guard.findings] == [next(iter(resumed.state_dict()))]


def test_weight_averaging_gets_both_sets_of_weights_renamed():
    fit(whole := wrapped("parallel"), callbacks=[pl.callbacks.EMAWeightAveraging(decay=0.5)], max_epochs=2)
    fit(resumed := Noisy(), "again", portable(0), [pl.callbacks.EMAWeightAveraging(decay=0.5)], max_epochs=2)
    assert same_weights(whole, resumed)


@pytest.mark.parametrize("strict", [True, False])
def test_validation_from_a_stock_file_gets_its_keys_adapted(strict, capsys):
    path = stock(trained := wrapped("compiled"))
    model = Noisy()
    model.strict_loading = strict
    make_trainer(DeviceGuard()).validate(model, batches(), ckpt_path=path, verbose=False)
    assert same_weights(trained, model)
    assert "head._orig_mod.weight was loaded into head.weight" in capsys.readouterr().err


def test_a_hook_that_renames_keys_itself_still_works():
    class Renames(Noisy):
        def on_load_checkpoint(self, checkpoint):
            saved = checkpoint["state_dict"]
            checkpoint["state_dict"] = {f"head.{name}": saved[f"head.module.{name}"] for name in ("weight", "bias")}

    fit(whole := wrapped("parallel"), max_epochs=2)
    assert fit(resumed := Renames(), "again", portable(0), max_epochs=2).findings == []
    assert same_weights(whole, resumed)


def test_a_key_that_has_no_match_is_still_an_error():
    fit(Noisy())
    model = Noisy()
    model.extra = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        fit(model, "again", portable(0), max_epochs=2)


def edited(path, **options):
    checkpoint = torch.load(path)
    checkpoint["optimizer_states"][0]["param_groups"][0].update(options)
    torch.save(checkpoint, "edited.ckpt")
    return "edited.ckpt"


@pytest.mark.parametrize(
    ("saved", "code"),
    [
        ({"capturable": True}, {}),
        ({"capturable": True}, {"capturable": True}),
        ({"fused": True}, {}),
        ({"fused": False}, {"fused": True}),
    ],
)
def test_optimizer_flags_follow_the_code_and_the_device(saved, code):
    path = stock(Noisy())
    seed(1)
    fit(expected := Noisy(), "expected", path, max_epochs=2)
    seed(1)
    guard = fit(model := Noisy(**code), "again", edited(path, **saved), max_epochs=2)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert [f.path for f in found(guard, "optimizer-adapted")] == [f"optimizers[0].{flag}" for flag in saved]
    assert problems(guard.findings) == []


@pytest.mark.parametrize("to_tensor", [True, False])
def test_the_learning_rate_is_a_tensor_only_where_the_code_makes_it_one(to_tensor):
    def build(tensor):
        options = {"lr": torch.tensor(0.02)} if tensor else {"foreach": True}
        return Noisy(schedule=lambda optimizer, _: CosineAnnealingLR(optimizer, 4), **options)

    guard = fit(model := build(to_tensor), ckpt_path=stock(build(not to_tensor)), max_epochs=3)
    rate = model.trainer.optimizers[0].param_groups[0]["lr"]
    assert isinstance(rate, torch.Tensor) == to_tensor
    assert float(rate) == pytest.approx(0.01 * (1 - 0.5**0.5), rel=1e-5)
    assert problems(guard.findings) == []


@pytest.mark.parametrize("to_cpu", [True, False])
def test_from_the_device_to_the_cpu_and_back(accelerator, device, to_cpu):
    fit(Noisy(), **(accelerator if to_cpu else {}))
    guard = fit(model := Noisy(), "again", portable(0), max_epochs=2, **({} if to_cpu else accelerator))
    then, now = (device.type, "cpu") if to_cpu else ("cpu", device.type)
    assert f"The device was {then} and is now {now}" in found(guard, "device-changed")[0].message
    assert model.ended == [1]
    assert problems(guard.findings) == []


def resume_digits(name, model, **options):
    guard = DeviceGuard(every_n_epochs=0)
    trainer = make_trainer(guard, max_epochs=4, **options)
    trainer.fit(model, *digits_model.make_loaders(), ckpt_path=GPU_FILES / name)
    return trainer, guard


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("name", sorted(path.name for path in GPU_FILES.glob("*.ckpt")))
def test_every_file_from_a_real_gpu_resumes_on_the_cpu(name):
    trainer, guard = resume_digits(name, digits_model.DigitsModel())
    assert trainer.global_step == 120
    assert trainer.callback_metrics["val_acc"] > 0.8
    assert "was cuda and is now cpu" in found(guard, "device-changed")[0].message
    expected = ["precision-changed"] if name in ("amp16.ckpt", "bf16_true.ckpt", "fp64.ckpt") else []
    assert [finding.kind for finding in problems(guard.findings)] == expected


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_float64_weights_from_a_stock_file_are_not_rounded():
    class Keeps(digits_model.DigitsModel):
        def on_train_start(self):
            self.loaded = {key: value.clone() for key, value in self.state_dict().items()}

    resume_digits("fp64.ckpt", model := Keeps(), precision="64-true", max_steps=91)
    saved = torch.load(GPU_FILES / "fp64.ckpt", map_location="cpu")["state_dict"]
    torch.testing.assert_close(model.loaded, saved, rtol=0, atol=0)

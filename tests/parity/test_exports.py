"""`load_fn` may return an export. It answers the model's call in the user's own step."""

import os
from collections import OrderedDict

import onnx  # noqa: F401  # the worker's server then imports it once, and not each check that exports
import onnxruntime
import peft
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_devguard import DeviceGuard
from tests.parity.test_model_checkpoints import errors
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def network():
    return nn.Sequential(
        OrderedDict(first=nn.Linear(16, 32), norm=nn.BatchNorm1d(32), act=nn.ReLU(), last=nn.Linear(32, 8))
    )


class Net(Classifier):
    def __init__(self):
        super().__init__()
        self.head = network()


class CallsTheLayer(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.head(batch[0]), batch[1]))


class CallsForward(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.forward(batch[0]), batch[1]))


class Lora(Classifier):
    def __init__(self):
        super().__init__()
        self.head = peft.get_peft_model(network(), peft.LoraConfig(r=4, target_modules=["first", "last"]))


def as_onnx(module):
    class Session:
        def __init__(self, path):
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def __call__(self, x):
            return self.session.run(None, {"x": x.numpy()})[0]

    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": not hasattr(torch.jit, "trace")}
    torch.onnx.export(module, (X[:4],), "model.onnx", **options)
    return Session("model.onnx")


def as_program(module):
    return torch.export.export(module, (X[:4],), dynamic_shapes=({0: torch.export.Dim("batch", min=2)},))


def as_strict_program(module):
    return torch.export.export(module, (X[:32],), strict=True)


def as_trace(module):
    return torch.jit.trace(module, X[:4])


def as_frozen(module):
    return torch.jit.freeze(torch.jit.script(module))


def exported(cls, export, *, wrong=False, inside=False):
    def load(path):
        model = cls.load_from_checkpoint(path).eval()
        if wrong:
            model.head.norm.reset_running_stats()
        result = export(model.head)
        if not inside:
            return result
        del model.head
        model.head = result.module() if export is as_program else result
        return model

    return load


def fit(model, load_fn, *callbacks, val=None, **options):
    make_trainer(guard := DeviceGuard(load_fn=load_fn), *callbacks, **options).fit(model, loader(), val or loader())
    return guard


@pytest.mark.parametrize("inside", [False, True], ids=["bare", "inside"])
@pytest.mark.parametrize("export", [as_onnx, as_program, *[as_trace, as_frozen] * hasattr(torch.jit, "trace")])
def test_a_right_export_passes_and_a_wrong_one_fails(export, inside):
    guard = fit(Net(), exported(Net, export, inside=inside))
    (report,) = guard.reports
    assert (report.verdict, guard.findings) == ("pass", [])
    assert (report.metrics["parity/val_acc/gap"], report.metrics["parity/agreement"]) == (0, 1)
    (report,) = fit(Net(), exported(Net, export, inside=inside, wrong=True)).reports
    assert errors(report) == [("export-differs", "forward")]
    assert report.metrics["parity/output_error"] > 0.01


@pytest.mark.parametrize("cls", [CallsTheLayer, CallsForward])
def test_a_step_that_does_not_call_the_model_itself(cls):
    assert fit(cls(), exported(cls, as_onnx)).reports[0].verdict == "pass"
    assert fit(cls(), exported(cls, as_onnx, wrong=True)).reports[0].verdict == "fail"


def test_a_strict_export_can_be_made_in_the_worker():
    assert fit(Net(), exported(Net, as_strict_program)).reports[0].verdict == "pass"


def test_an_export_in_place_of_forward():
    def load(path, scale):
        traced = as_program((model := Net.load_from_checkpoint(path).eval()).head).module()
        model.forward = lambda x: traced(x) * scale
        return model

    assert [fit(Net(), lambda path, s=s: load(path, s)).reports[0].verdict for s in (1, 1.01)] == ["pass", "fail"]


def merged(how, inside=True):
    def load(path):
        model = Lora.load_from_checkpoint(path).eval()
        result = getattr(model.head, how)()
        if result is not None:
            model.head = result
        return model if inside else result

    return load


@pytest.mark.parametrize(
    ("load_fn", "verdict"),
    [
        (merged("merge_and_unload"), "pass"),
        (merged("merge_and_unload", inside=False), "pass"),
        (merged("merge_adapter"), "pass"),
        (merged("unload"), "fail"),
        (merged("unload", inside=False), "fail"),
    ],
)
def test_a_merged_lora_model(load_fn, verdict):
    guard = fit(Lora(), load_fn)
    assert guard.reports[0].verdict == verdict
    assert [finding.kind for finding in problems(guard.findings)] == ["export-differs"] * (verdict == "fail")


def test_a_load_fn_that_loses_a_weight_is_no_export():
    def load(path):
        nn.init.zeros_((model := Net.load_from_checkpoint(path)).head.last.bias)
        return model

    assert errors(fit(Net(), load).reports[0]) == [("key-ignored", "head.last.bias")]


def test_lost_state_is_named_beside_the_export():
    class Random(Net):
        def __init__(self):
            super().__init__()
            self.scale = torch.rand(16)

        def forward(self, x):
            return self.head(x * self.scale)

    def load(path):
        return as_program(Random.load_from_checkpoint(path).eval())

    assert errors(fit(Random(), load).reports[0]) == [("export-differs", "forward"), ("random-state", "scale")]


def test_an_export_for_one_batch_size_fails_on_the_last_batch():
    def load(path):
        return torch.export.export(Net.load_from_checkpoint(path).eval(), (X[:32],))

    (error,) = problems(fit(Net(), load, val=loader(X[:40], Y[:40])).findings)
    assert (error.kind, error.fix) == ("export-differs", "export it with dynamic shapes.")


@pytest.mark.parametrize(
    "result", [{"weights": 1}, None, lambda: 0, lambda x: (x, x)], ids=["dict", "none", "arguments", "tuple"]
)
def test_what_the_step_cannot_call_is_unverified(result):
    (report,) = fit(Net(), lambda path: result).reports
    assert (report.verdict, errors(report)) == ("unverified", [("unverified", "load_fn")])


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "pass"), (True, "fail")])
def test_under_mixed_precision_and_without_a_validation(wrong, verdict):
    load_fn = exported(Net, as_program, wrong=wrong)
    assert fit(Net(), load_fn, precision="bf16-mixed").reports[0].verdict == verdict
    assert fit(Net(), load_fn, check_val_every_n_epoch=2).reports[0].verdict == verdict


def test_a_constructor_with_arguments_that_only_load_fn_knows():
    class Passed(Classifier):
        def __init__(self, head):
            super().__init__()
            self.head = head

    def load(path):
        return as_program(Passed.load_from_checkpoint(path, head=network()).eval().head)

    assert fit(Passed(network()), load).reports[0].verdict == "pass"


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
def test_an_export_is_not_written_beside_the_users_checkpoint():
    def load(path):
        torch.jit.save(as_trace(Net.load_from_checkpoint(path).eval().head), path + ".pt")
        return torch.jit.load(path + ".pt")

    best = ModelCheckpoint("mine", "best", save_weights_only=True)
    assert fit(Net(), load, best, enable_checkpointing=True).report_for("mine/best.ckpt").verdict == "pass"
    assert os.listdir("mine") == ["best.ckpt"]

import copy
import pickle
from dataclasses import dataclass, replace
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelPruning
from pytorch_lightning.demos.boring_classes import BoringModel
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from benchmarks.placement import faults
from benchmarks.placement.harness import Case, Frozen, Sample, X, Y, classify, fields, repeated, run
from lightning_devguard import DeviceGuard
from lightning_devguard.compat.events import Events
from lightning_devguard.findings import FindingError, FindingLog
from lightning_devguard.placement.checker import PlacementChecker
from lightning_devguard.placement.model import placement_of
from tests import toys
from tests.toys import Classifier, loader, make_trainer, problems

CPU = {"accelerator": "cpu"}


def guard_for(**options):
    return DeviceGuard(every_n_epochs=0, **options)


def watch(case, accelerator, *callbacks, **options):
    guard = guard_for(**options)
    model, error = run(case, accelerator, guard, *callbacks)
    return SimpleNamespace(model=model, error=error, findings=guard.findings, problems=problems(guard.findings))


def summary(findings):
    return [(finding.severity, finding.kind, finding.path) for finding in findings]


class Tolerant(Classifier):
    def training_step(self, batch, batch_idx, dataloader_idx=0):
        return self.head.weight.sum()

    validation_step = test_step = predict_step = training_step


# The batch check

NESTED = fields(extra=[Sample(boxes={"left": X})])


@pytest.mark.parametrize(("call", "name"), [("validate", "val"), ("test", "test"), ("predict", "predict")])
def test_each_loader_of_each_call_is_checked_and_warned_of_once(call, name, accelerator, device, capsys):
    guard = guard_for()
    getattr(make_trainer(guard, **accelerator), call)(Tolerant(), [repeated(fields()), repeated(NESTED)])
    (finding,) = guard.findings
    assert finding.path == 'batch["extra"][0].boxes["left"]'
    assert finding.message == f"{finding.path} from {name}_dataloader 1 is on cpu, but the model is on {device}."
    assert capsys.readouterr().err.count(finding.message) == 1


def test_raise_stops_in_the_sanity_check(accelerator):
    trainer = make_trainer(guard_for(on_mismatch="raise"), **accelerator)
    with pytest.raises(FindingError, match="from val_dataloader 1 is on cpu"):
        trainer.fit(Tolerant(), loader(), [loader(), repeated(NESTED)])
    assert trainer.global_step == 0


def test_a_late_batch_is_checked_too(accelerator):
    guard = guard_for()
    make_trainer(guard, **accelerator).fit(Tolerant(), iter([fields()] * 20 + [NESTED]))
    assert [finding.kind for finding in guard.findings] == ["batch-device"]


def test_ignore_exempts_a_path(accelerator):
    assert watch(Case("", batch=NESTED), accelerator, ignore=["batch['extra']*.boxes"]).findings == []


def test_a_datamodules_transfer_hook_has_the_last_word(accelerator):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    guard = guard_for()
    make_trainer(guard, **accelerator).fit(Tolerant(), datamodule=Data())
    assert guard.findings == []


def test_a_step_that_fetches_its_own_batches_gets_a_note(accelerator):
    class Fetching(Classifier):
        def training_step(self, dataloader_iter):
            return self(next(dataloader_iter)[0][0].to(self.device)).sum()

    guard = guard_for()
    make_trainer(guard, **accelerator).fit(Fetching(), loader())
    assert summary(guard.findings) == [("note", "batch-skipped", "dataloader_iter")]


def test_a_huge_cyclic_batch_is_cut_short_and_its_tensor_still_found(accelerator):
    extra = Sample(words=["word"] * 1_000_000, weights=X)
    extra.itself = extra
    result = watch(Case("", batch=fields(extra=extra)), accelerator)
    assert summary(result.findings) == [
        ("note", "batch-skipped", 'batch["extra"].words'),
        ("warning", "batch-device", 'batch["extra"].weights'),
    ]


def test_a_batch_that_cannot_be_read_does_not_end_the_run():
    class Unreadable(dict):
        def items(self):
            raise OSError("gone")

    result = watch(Case("", batch=fields(extra=Sample(lazy=Unreadable()))), CPU)
    assert result.error is None
    assert [finding.kind for finding in result.findings] == ["guard-fault"]


def test_the_other_namespace(accelerator):
    class Stray(BoringModel):
        def forward(self, x):
            shift = torch.ones(2)
            return self.layer(x) + shift

    trainer = pytorch_lightning.Trainer(callbacks=[guard_for()], logger=False, max_steps=1, **accelerator)
    with pytest.raises(RuntimeError, match="shift is on cpu"):
        trainer.fit(Stray())


def test_the_check_counts_batches_and_reads_only_metadata(accelerator, device):
    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.add(getattr(getattr(func, "__self__", func), "__name__", None))
            return func(*args, **(kwargs or {}))

    calls, trainer = set(), make_trainer(**accelerator)
    trainer.strategy.connect(Classifier().to(device))
    placement = PlacementChecker(trainer, Events(trainer, FindingLog()), FindingLog(), "warn", ())
    batches = [[X.to(device)], [X.to(device).double(), Sample(left=X)]]
    with Calls():
        for index in (0, 1, 1):
            placement.check_batch(batches[index], "val", index)
    assert placement.batches_checked == {"val_dataloader 0": 1, "val_dataloader 1": 2}
    assert {"device", "dtype"} <= calls <= {"device", "dtype", "dim", "numel", "is_cpu", "is_floating_point"}


@pytest.mark.parametrize("mode", ["warn", "repair"])
def test_no_recompilation(mode):
    def compilations(*callbacks):
        graphs = []
        torch.compiler.reset()
        model = torch.compile(Classifier(), backend=lambda graph, inputs: graphs.append(graph) or graph)
        make_trainer(*callbacks, max_epochs=2, limit_val_batches=0).fit(model, loader())
        return len(graphs)

    assert compilations(guard_for(on_mismatch=mode)) == compilations() > 0


# The audit


def test_list_layers_are_named_before_the_first_step(capsys):
    printed = []
    case = Case("", state=lambda: {"body": [nn.Linear(16, 64)]})
    first_step = pl.callbacks.LambdaCallback(on_before_backward=lambda *_: printed.append(capsys.readouterr().err))
    assert summary(watch(case, CPU, first_step).findings) == [("warning", "unregistered-layer", "body")]
    assert "body[0] is outside the module tree" in printed[0]
    assert "make body an nn.ModuleList" in printed[0]


def test_the_main_dtype_counts_a_tied_weight_once_and_follows_an_overridden_parameters():
    class Trainable(nn.Sequential):
        def parameters(self, recurse=True):
            return self[0].parameters()

    layers = [*(nn.Linear(4, 4, bias=False).half() for _ in range(3)), nn.Linear(4, 5, bias=False)]
    layers[1].weight = layers[2].weight = layers[0].weight
    assert placement_of(nn.Sequential(*layers)).dtype == torch.float32
    assert placement_of(Trainable(*layers)).dtypes == {torch.float16}


def test_unregistered_state_is_found_at_any_depth():
    def state():
        block = nn.Sequential(nn.Linear(4, 4))
        block[0].heads = {"a": (nn.Linear(4, 4), nn.Linear(4, 4))}
        block[0].gains = [nn.Parameter(torch.ones(1))]
        block[0].config = Sample(mask=torch.ones(4))
        prior = torch.distributions.Normal(torch.zeros(4), 1.0)
        return {"block": block, "prior": prior, "data": loader(), "skipped": [nn.Linear(1, 1)], **faults.accuracy()}

    assert summary(watch(Case("", state=state), CPU, ignore=["skipped"]).findings) == [
        ("note", "plain-tensor", "prior"),
        ("warning", "unregistered-metric", "metrics"),
        ("warning", "unregistered-layer", "block.0.heads"),
        ("warning", "unregistered-parameter", "block.0.gains"),
        ("note", "plain-tensor", "block.0.config.mask"),
    ]


def test_a_split_is_a_note_unless_the_layer_came_too_late(accelerator):
    def add_layer(self):
        self.late = nn.Linear(4, 4)
        self.table.cpu()

    def state():
        return {"table": nn.Embedding(4, 4), "exact": nn.Linear(9, 9).double()}

    assert summary(watch(Case("", state=state, hooks={"on_fit_start": add_layer}), accelerator).findings) == [
        ("note", "split-devices", "table.weight"),
        ("warning", "split-devices", "late.weight"),
        ("note", "split-dtypes", "exact.weight"),
    ]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard does not run on the CPU in torch 2.6")
def test_a_sharded_model_stays_quiet(monkeypatch):
    class Sharded(Tolerant):
        def configure_model(self):
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, batch_idx):
            return self(batch[0]).sum()

    for name in ("MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):  # Lightning sets these
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    guard = guard_for(on_mismatch="raise")
    trainer = make_trainer(guard, strategy=pl.strategies.ModelParallelStrategy(1, 1), devices=1, limit_val_batches=0)
    try:
        trainer.fit(Sharded(), loader())
    finally:
        torch.distributed.destroy_process_group()
    assert (trainer.global_step, guard.findings) == (4, [])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_true_half_cast_names_the_values_that_it_loses(precision):
    def state():
        clock = nn.Linear(1, 1)
        clock.register_buffer("position", torch.arange(4096.0))
        return {"clock": clock}

    days = 20000 + torch.arange(365.0)[:, None]
    result = watch(Case("", lambda self, batch: self.clock(batch[0]).mean(), [days], state, precision=precision), CPU)
    if precision != "bf16-true":
        assert result.findings == []
        return
    assert [finding.path for finding in result.problems] == ["clock.position", "batch[0]"]
    assert result.problems[1].message == (
        "batch[0] from train_dataloader is cast from float32 to bfloat16, which ruins it: 365 distinct values become 4."
    )


@pytest.mark.parametrize(
    ("tensors", "precision", "culprit"),
    [
        ((toys.X.double(), toys.Y), "32-true", "batch[0]"),
        ((toys.X.double(), toys.Y), "bf16-mixed", "batch[0]"),
        ((toys.X, toys.Y.float()), "32-true", "batch[1]"),
        ((toys.X.abs().byte(), toys.Y), "32-true", None),
        ((toys.X, toys.Y, torch.ones(128).double()), "32-true", None),
        ((toys.X.bfloat16(), toys.Y), "bf16-mixed", None),
        ((toys.X, toys.Y), "16-true", None),
    ],
)
def test_dtype_faults_and_healthy_mixes(tensors, precision, culprit):
    class Weighted(Classifier):
        def training_step(self, batch, batch_idx):
            x = batch[0] / 255 if batch[0].dtype == torch.uint8 else batch[0]
            losses = nn.functional.cross_entropy(self(x), batch[1], reduction="none")
            return (losses * batch[2]).mean() if len(batch) == 3 else losses.mean()

    guard = guard_for()
    trainer = make_trainer(guard, max_steps=1, precision=precision, limit_val_batches=0)
    if culprit:
        with pytest.raises(RuntimeError, match=r"Fix: call \.(float|long)\(\) on it in the dataset"):
            trainer.fit(Weighted(), loader(*tensors))
    else:
        trainer.fit(Weighted(), loader(*tensors))
    assert [finding.path for finding in problems(guard.findings)] == ([culprit] if culprit else [])


# Repair


@dataclass(frozen=True, slots=True)
class Slotted:
    image: torch.Tensor
    label: torch.Tensor


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("container", [Sample, SimpleNamespace, Frozen, Slotted])
def test_a_repaired_run_equals_one_mended_by_hand(container, precision, accelerator):
    batch = container(image=X.double(), label=Y)
    broken = Case("", faults.by_attribute, batch, validation=(batch,), precision=precision)
    repaired = watch(broken, accelerator, on_mismatch="repair")
    mended, _ = run(Case("", precision=precision), accelerator)
    assert repaired.error is None
    assert_close(repaired.model.state_dict(), mended.state_dict(), atol=0, rtol=0)
    assert len(repaired.findings) == len(set(repaired.findings))
    assert ("warning", "repaired-device", "batch.label") in summary(repaired.findings)
    assert (batch.image.dtype, batch.image.device.type) == (torch.float64, "cpu")


@pytest.mark.parametrize("container", [Sample, Frozen])
def test_the_hook_after_the_transfer_runs_once_on_the_repaired_batch(container, accelerator, device):
    seen = []

    def after(self, batch, dataloader_idx):
        seen.append(batch.image.device)
        return batch

    case = Case("", faults.by_attribute, container(image=X, label=Y), hooks={"on_after_batch_transfer": after})
    assert watch(case, accelerator, on_mismatch="repair").error is None
    assert seen == [device, device]


def test_an_error_in_the_hook_after_the_transfer_is_the_users():
    calls = []

    def after(self, batch, dataloader_idx):
        calls.append(batch)
        raise ZeroDivisionError

    result = watch(Case("", hooks={"on_after_batch_transfer": after}), CPU, on_mismatch="repair")
    assert (type(result.error), len(calls), result.findings) == (ZeroDivisionError, 1, [])


def test_attributes_and_metrics_are_moved_and_come_back(accelerator):
    def step(self, batch):
        return faults.with_metric(self, batch) + self.prior.log_prob(batch["image"] @ self.mix["a"]).sum()

    def state():
        prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
        return {"mix": {"a": torch.eye(4)}, "prior": prior, **faults.accuracy()}

    result = watch(Case("", step, state=state), accelerator, on_mismatch="repair")
    assert result.error is None
    moved = [finding.path for finding in result.findings if finding.kind == "repaired-device"]
    assert moved == ['mix["a"]', "prior.loc", "prior.scale", 'metrics["acc"]']
    model = result.model
    assert {model.mix["a"].device, model.prior.loc.device, model.metrics["acc"].device} == {torch.device("cpu")}


def test_repair_leaves_unregistered_layers_and_ignored_paths(accelerator):
    (format_names,) = [case for case in faults.FAULTS if case.name == "layers in a list"]
    assert watch(format_names, accelerator, on_mismatch="repair").problems[-1].path == "branches[0]"

    def step(self, batch):
        assert batch["time"].dtype == torch.float64
        assert self.order.is_cpu
        return classify(self, batch)

    case = replace(format_names, step=step, batch=fields(time=X.double()), state=lambda: {"order": Y})
    result = watch(case, accelerator, on_mismatch="repair", ignore=["*time*", "order"])
    assert (result.error, result.findings) == (None, [])


def test_the_tuner_leaves_no_patch_behind():
    model, guard = Classifier(), guard_for(on_mismatch="repair")
    trainer = make_trainer(guard, limit_val_batches=0)
    pl.tuner.Tuner(trainer).lr_find(model, loader(toys.X.double(), toys.Y), num_training=3, update_attr=False)
    assert "batch_to_device" not in vars(trainer.strategy)
    assert summary(guard.findings) == [("warning", "repaired-dtype", "batch[0]")]


class Copier(pl.Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        for clone in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
            assert clone.precision_plugin.convert_input([X])[0].dtype == torch.bfloat16
            assert clone.strategy.batch_to_device(X) is X
        raise ZeroDivisionError


def test_the_trainer_can_be_copied_mid_fit_and_every_patch_is_undone():
    trainer = make_trainer(guard_for(on_mismatch="repair"), Copier(), precision="bf16-true", limit_val_batches=0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Classifier(), loader())
    assert "batch_to_device" not in vars(trainer.strategy)
    assert not {"convert_input", "convert_module"} & set(vars(trainer.precision_plugin))


class BackToFloat32(pl.Callback):
    def on_train_epoch_start(self, trainer, model):
        model.head.float()


@pytest.mark.parametrize(
    "culprit", [BackToFloat32, lambda: ModelPruning("l1_unstructured", amount=0.2)], ids=["cast", "pruning's reset"]
)
def test_under_true_precision_the_layer_that_left_it_is_blamed_and_not_the_input(culprit):
    if culprit is not BackToFloat32 and pl.__version__.startswith("2.4."):
        pytest.skip("this fault does not occur with Lightning 2.4")
    guard = guard_for()
    with pytest.raises(RuntimeError, match="dtype"):
        make_trainer(guard, culprit(), precision="bf16-true", max_epochs=2).fit(Classifier(), loader())
    assert summary(guard.findings)[-1] == ("error", "wrong-dtype", "head.weight")
    assert guard.findings[-1].message.startswith("head.weight is float32, but")

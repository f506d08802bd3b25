"""Faults that hide from a look at the first batch, and healthy habits that look like faults."""

import copy
import io
import os
import random
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.parity.faults import Branch
from lightning_devguard import DeviceGuard
from lightning_devguard.parity.record import eval_record, recording, state_copies
from lightning_devguard.parity.replay.kernel import landlock_version
from tests.toys import Classifier, X, Y, loader, make_trainer, problems


def fit(model, *callbacks, guard=None, val=None, **options):
    guard = guard or DeviceGuard()
    make_trainer(*callbacks, guard, **options).fit(model, loader(), val or loader())
    return guard


def outcome(guard):
    report = guard.reports[-1]
    return report.verdict, [(f.severity, f.kind, f.path) for f in problems(report.findings)]


def in_worker():
    return "LIGHTNING_DEVGUARD_REPLAY" in os.environ


class LastBatchOnly(Classifier):
    """The shift belongs to samples that only the last batch has."""

    shift = 0.0

    def on_fit_start(self):
        self.shift = 3.0

    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0] + self.shift * (batch_idx == 3), batch[1]], batch_idx)


class LastBatchOutside(Classifier):
    def validation_step(self, batch, batch_idx):
        self.outside = batch_idx == 3 and in_worker()
        self(batch[0])
        self.outside = False

    def forward(self, x):
        return self.head(x) * (1.2 if getattr(self, "outside", False) else 1)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.late = torch.rand(16)

    def forward(self, x, position):
        return x * self.late if position == 700 else x


class OneCallOfAThousand(Classifier):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def validation_step(self, batch, batch_idx):
        for position in range(1000):
            self.cell(batch[0], position)


class SetAfterValidation(Classifier):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def on_validation_start(self):
        self.temperature = 1.0

    def on_validation_epoch_end(self):
        self.temperature = 2.0 + self.global_step

    def forward(self, x):
        return self.head(x) / self.temperature


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("model_class", "kind", "path"),
    [
        (LastBatchOnly, "changed-by-training", "shift"),
        (LastBatchOutside, "unexplained", "forward"),
        (OneCallOfAThousand, "random-state", "cell.late"),
        (SetAfterValidation, "changed-by-training", "temperature"),
    ],
)
def test_a_fault_beyond_the_first_calls_fails(model_class, kind, path, precision):
    assert outcome(fit(model_class(), precision=precision)) == ("fail", [("error", kind, path)])


class Fitted(Classifier):
    def __init__(self):
        super().__init__()
        self.scale, self.seen, self.history = 1.0, 0, []

    def on_train_epoch_end(self):
        self.scale, self.seen = 2.5, self.seen + 1
        self.history.append(self.current_epoch)


class ReadToPredict(Fitted):
    def predict_step(self, batch):
        self.seen += 1
        self.history.append(0)
        return self.rescale(self(batch[0]))

    def rescale(self, scores):
        return scores * self.scale


class ReadToTest(Fitted):
    def test_step(self, batch):
        self.log("score", self(batch[0]).mean() * self.scale)


class ReadInABranch(Fitted):
    def forward(self, x, calibrated=False):
        return self.head(x) * self.scale if calibrated else self.head(x)


class ReadToTrain(Fitted):
    def training_step(self, batch, batch_idx):
        self.seen += 1
        return super().training_step(batch, batch_idx) * self.scale


class ReadInTrainMode(Fitted):
    def forward(self, x):
        return self.head(x * self.scale if self.training else x)


@pytest.mark.parametrize(
    ("model_class", "severity", "reader"),
    [
        (ReadToPredict, "warning", "predict_step"),
        (ReadToTest, "warning", "test_step"),
        (ReadInABranch, "warning", "forward"),
        (ReadToTrain, "note", "training_step reads it, so a resume is not exact"),
        (ReadInTrainMode, "note", "training_step"),
    ],
)
def test_lost_state_that_validation_never_uses_is_reported_and_bookkeeping_is_not(model_class, severity, reader):
    (report,) = fit(model_class()).reports
    assert (report.verdict, [(f.severity, f.path) for f in report.findings]) == ("pass", [(severity, "scale")])
    assert reader in report.findings[0].message


def test_state_that_nothing_reads_stays_quiet():
    assert fit(Fitted()).reports[0].findings == []


class Toggles(pl.Callback):
    def on_train_start(self, trainer, model):
        model.noisy = True

    on_validation_end = on_train_start

    def on_validation_start(self, trainer, model):
        model.noisy = False


class Noisy(Classifier):
    def __init__(self):
        super().__init__()
        self.noisy = False

    def forward(self, x):
        return self.head(x + 1 if self.noisy else x)


class EditsBatches(pl.Callback):
    def on_validation_batch_start(self, trainer, model, batch, batch_idx):
        batch[0].mul_(2)
        model(batch[0] + 1)


class EditsItsBatchInAHook(Classifier):
    def on_validation_batch_start(self, batch, batch_idx):
        batch[0].add_(1)


class Adapts(Classifier):
    def validation_step(self, batch, batch_idx):
        clone = copy.deepcopy(self)
        clone.head.bias.data += 1
        torch.save(self, io.BytesIO())
        self.log("val_loss", cross_entropy(clone(batch[0]), batch[1]))


class Jacobian(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("norm", torch.func.vmap(torch.func.jacrev(self))(batch[0]).norm())


class Scheduled(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log_dict({"lr": self.lr_schedulers().get_last_lr()[0], "clock": time.monotonic()})
        self.log("share", self(batch[0]).mean() / self.trainer.num_val_batches[0])

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Generates(Classifier):
    """Greedy decoding, in which one flipped token changes all that follow."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(8, 16), nn.GRUCell(16, 16)

    def validation_step(self, batch, batch_idx):
        hidden, tokens = batch[0], [batch[1]]
        for _ in range(30):
            hidden = self.cell(self.embed(tokens[-1]), hidden).float()
            tokens.append(self.head(hidden).argmax(1))
        self.log("repeats", (tokens[-1] == tokens[-2]).float().mean())
        return torch.stack(tokens)


class HalfOnTheDeviceOnly(Classifier):
    """As `torch.autocast("cuda")` does, the region computes in half precision live and does nothing in the worker."""

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=not in_worker()):
            return self.head(x).float()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("model_class", "callback"),
    [
        (Noisy, Toggles),
        (Classifier, EditsBatches),
        *((cls, pl.Callback) for cls in (EditsItsBatchInAHook, Adapts, Jacobian, Scheduled, Generates)),
        (HalfOnTheDeviceOnly, pl.Callback),
    ],
)
def test_healthy(model_class, callback, precision):
    guard = DeviceGuard(parity_batches=3)
    make_trainer(guard, callback(), precision=precision, inference_mode=False).fit(model_class(), loader(), loader())
    assert outcome(guard) == ("pass", []), guard.reports[-1]


def test_autocast_inside_forward_is_precision():
    (report,) = fit(HalfOnTheDeviceOnly()).reports
    assert [(f.kind, f.path) for f in report.findings] == [("precision", "bfloat16")]
    assert report.metrics["parity/output_error"] > 1e-4


def test_a_script_that_defaults_to_float64():
    class Wide(Classifier):
        def __init__(self):
            super().__init__()
            self.mix = torch.eye(16) / 3

        def forward(self, x):
            return self.head(x.double() @ self.mix)

    torch.set_default_dtype(torch.float64)
    try:
        guard = fit(Wide())
    finally:
        torch.set_default_dtype(torch.float32)
    assert outcome(guard) == ("pass", [])


class Samples(Classifier):
    def __init__(self, offset=0.0):
        super().__init__()
        self.save_hyperparameters()

    def forward(self, x):
        return self.head(x + 0.1 * torch.randn_like(x)) + self.hparams.offset * in_worker()


def test_sampling_on_the_cpu_is_repeated_exactly_and_hides_no_small_fault():
    (healthy,) = fit(Samples()).reports
    assert (healthy.verdict, healthy.findings, healthy.metrics["parity/output_error"]) == ("pass", [], 0)
    assert outcome(fit(Samples(0.01))) == ("fail", [("error", "unexplained", "forward")])


def test_sampling_on_a_device_explains_only_a_gap_of_its_own_size(accelerator):
    (healthy,) = fit(Samples(), **accelerator).reports
    assert (healthy.verdict, [finding.kind for finding in healthy.findings]) == ("pass", ["sampling"])
    assert fit(Samples(3.0), **accelerator).reports[0].verdict != "pass"


class OnTheDevice(Classifier):
    calls = 0

    def __init__(self, gain=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.activation = Branch() if gain == 1 else Gain(gain)

    def forward(self, x):
        self.note_call()
        return self.head(self.activation(x))

    def note_call(self):
        pass


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x if x.is_cpu else x * self.gain


class CallsForward(OnTheDevice):
    def forward(self, x):
        scores = self.head(x)
        return scores if scores.is_cpu else scores * self.hparams.gain

    def validation_step(self, batch, batch_idx):
        self.forward(batch[0])


@pytest.mark.parametrize(("model_class", "path"), [(OnTheDevice, "activation"), (CallsForward, "forward")])
def test_a_device_fault_within_the_precision_is_named_by_the_time_fit_returns(model_class, path, accelerator, capsys):
    guard = fit(model_class(1.0005), max_epochs=2, **accelerator)
    assert guard.reports[0].verdict == "pass"
    assert outcome(guard) == ("fail", [("error", "device-divergence", path)])
    assert "The earlier files have the same fault" in capsys.readouterr().err


def test_a_gross_device_fault_that_stops_the_fit_is_named(accelerator):
    guard, slow = (
        DeviceGuard(on_divergence="raise"),
        pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.05)),
    )
    with pytest.raises(RuntimeError, match=r"activation \(Gain\) computes differently"):
        fit(OnTheDevice(2.0), slow, guard=guard, max_epochs=1000, **accelerator)
    assert guard.reports[0].epoch == 0


def test_forward_runs_only_in_the_users_own_steps_until_training_is_over(accelerator):
    def calls(*guard):
        seen = []

        class Counts(Classifier):
            def forward(self, x):
                random.random()
                seen.append(self.current_epoch)
                return self.head(x)

        random.seed(0)
        make_trainer(*guard, max_epochs=3, **accelerator).fit(Counts(), loader(), loader())
        return seen, random.random()

    assert calls(guard := DeviceGuard()) == calls()
    assert [report.verdict for report in guard.reports] == ["pass"] * 3


def test_another_threads_random_numbers_stay_untouched(accelerator):
    drawn, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0002):
            drawn.append(random.random())

    random.seed(0)
    thread, guard = threading.Thread(target=draw), DeviceGuard()
    start = LambdaCallback(on_train_start=lambda *_: thread.start())  # before that, Lightning itself rewinds them
    try:
        make_trainer(start, guard, max_epochs=3, **accelerator).fit(Samples(), loader(), loader())
    finally:
        stop.set()
        thread.join()
    alone = random.Random(0)
    assert drawn == [alone.random() for _ in drawn]
    assert [report.verdict for report in guard.reports] == ["pass"] * 3


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (recording, "dumps"),
        (recording, "logged_values"),
        (eval_record.StepCollector, "add_call"),
        (state_copies.StateCopier, "copy"),
    ],
    ids=["a batch", "the metrics", "a call", "the state"],
)
def test_a_failure_while_recording_is_unverified_with_a_warning(owner, name, monkeypatch):
    def fail(*args, **kwargs):
        raise OverflowError("the guard's own")

    breaks = pl.callbacks.LambdaCallback(
        on_train_epoch_start=lambda trainer, _: trainer.current_epoch and monkeypatch.setattr(owner, name, fail)
    )
    guard = fit(Classifier(), breaks, max_epochs=2)
    assert [report.verdict for report in guard.reports] == ["pass", "unverified"]
    (warning,) = problems(guard.findings)
    assert "OverflowError: the guard's own" in warning.message


class ShowsNothing(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("samples", float(len(batch[0])))


def test_a_step_that_never_uses_the_model_earns_no_pass():
    assert outcome(fit(ShowsNothing())) == ("unverified", [])


class Sends(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if in_worker():
            self.reach_out()


@pytest.mark.parametrize("action", ["os.system", "os.open"])
def test_a_step_that_carries_on_without_its_write_is_judged_as_usual(action, tmp_path):
    target = tmp_path / "touched"

    class Model(Sends):
        def reach_out(self):
            os.system(f"touch {target}") if action == "os.system" else os.open(target, os.O_CREAT | os.O_WRONLY)

    (report,) = fit(Model()).reports
    may_run = action == "os.open" or landlock_version()  # only the kernel can confine another program
    assert (report.verdict, target.exists()) == ("pass" if may_run else "unverified", False)


def test_a_model_whose_steps_are_compiled_says_that_its_layers_were_not_compared(accelerator):
    (report,) = fit(torch.compile(Classifier(), backend="eager"), val=loader(X, Y), **accelerator).reports
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("pass", ["layers-not-compared"])


@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_masked_logit_does_not_drown_a_fault_in_the_others(mask):
    class Masked(Classifier):
        fault = 0.05

        def forward(self, x):
            logits = self.head(x) * (1 + self.fault * in_worker())
            return torch.cat([logits, logits[:, :1] + mask], 1)

    assert outcome(fit(Masked())) == ("fail", [("error", "unexplained", "forward")])
    Masked.fault = 0
    assert outcome(fit(Masked(), precision="bf16-mixed")) == ("pass", [])


def test_lost_state_that_a_method_of_the_users_own_serves_with():
    class Threshold(Classifier):
        threshold = 0.5

        def on_train_epoch_end(self):
            self.threshold = 0.7

        def predict_label(self, x):
            return self(x) > self.threshold

    assert outcome(fit(Threshold())) == ("pass", [("warning", "changed-by-training", "threshold")])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_arithmetic_that_is_sensitive_to_rounding_is_no_fault(precision):
    class Fourier(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", 10 * torch.randn(16, 16))

        def forward(self, x):
            return self.head(torch.sin(x @ self.frequencies))

    verdict, found = outcome(fit(Fourier(), precision=precision))
    assert (verdict != "fail", found) == (True, [])


def test_nan_for_a_missing_label_is_healthy():
    class Masked(Classifier):
        def __init__(self):
            super().__init__()
            self.errors = nn.MSELoss(reduction="none")

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.errors(self(batch[0])[:, 0], batch[1]).nanmean())

    assert outcome(fit(Masked(), val=loader(X, Y.float().masked_fill(Y == 3, torch.nan)))) == ("pass", [])


class Carries(Classifier):
    carried = 0.0

    def forward(self, x):
        output, self.carried = self.head(x) + self.carried, 0.0 if self.training else 1.0
        return output


def test_state_that_the_modules_own_hook_clears_after_each_batch():
    class Cleared(Carries):
        def on_validation_batch_end(self, *args):
            self.carried = 0.0

    assert outcome(fit(Cleared())) == ("pass", [])


def test_state_that_a_callback_sets_between_steps_is_unverified():
    class Clears(pl.Callback):
        def on_validation_batch_end(self, trainer, module, *args):
            module.carried = 0.0

    guard = fit(Carries(), Clears())
    assert outcome(guard) == ("unverified", [])
    assert "a hook sets carried between the steps" in str(guard.reports[0])


def test_weights_that_no_validation_saw_do_not_pass_after_an_unexplained_gap():
    class Outside(Classifier):
        def forward(self, x):
            return self.head(x) * (1 + in_worker())

    guard = fit(Outside(), max_epochs=4, check_val_every_n_epoch=2)
    assert [report.verdict for report in guard.reports[1:]] == ["fail", "unverified", "fail"]


class QuickerLive(Classifier):
    def validation_step(self, batch, batch_idx):
        began = time.perf_counter()
        super().validation_step(batch, batch_idx)
        self.log("seconds", (time.perf_counter() - began) * (1000 if in_worker() else 1))


def test_a_logged_time_is_left_out_and_is_not_called_sampling():
    report = fit(QuickerLive()).reports[-1]
    assert report.verdict == "pass"
    assert [(finding.kind, finding.path) for finding in report.findings] == [("metric-not-compared", "seconds")]


NAMES = [f"column {index}" for index in range(16)]


class SetOfColumns(Classifier):
    def __init__(self):
        super().__init__()
        self.columns = set(NAMES)

    def forward(self, x):
        return self.head(x[:, [NAMES.index(name) for name in self.columns]])


class ReversesItsColumns(SetOfColumns):
    def __init__(self):
        super().__init__()
        self.columns = list(NAMES)

    def on_train_start(self):
        self.columns.reverse()


@pytest.mark.parametrize(
    ("model_class", "kind", "shown"),
    [(SetOfColumns, "set-order", "(a set)"), (ReversesItsColumns, "changed-by-training", "(a list)")],
)
def test_another_order_is_blamed_on_a_set_only_if_there_is_one(model_class, kind, shown):
    (finding,) = problems(fit(model_class()).reports[-1].findings)
    assert (finding.kind, finding.path) == (kind, "columns")
    assert shown in finding.message

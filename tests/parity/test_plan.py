"""A check measures one row, and then replays whole batches, a few rows, or nothing."""

import dataclasses
import os
import time

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard
from lightning_devguard.parity import worker_process
from lightning_devguard.parity.protocol import Budget
from lightning_devguard.parity.record import layer_outputs
from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector
from lightning_devguard.parity.record.pickling import dumps
from lightning_devguard.parity.record.rows import leading_rows
from lightning_devguard.parity.replay import plan
from lightning_devguard.parity.replay.cost import Cost, CostMeter
from lightning_devguard.parity.replay.target import Replay, Scope
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

MB = 1 << 20


def recorded(rows, batches):
    steps = [StepCollector(torch.zeros(rows)).finish(None) for _ in range(batches)]
    return EvalRecord([steps])


class Priced:
    """A target whose runs cost so much for each row, and more the first time. It notes the rows of each run."""

    def __init__(self, size, seconds=0.0, nbytes=0, warm_up=0.0, least_rows=1):
        self.size, self.seconds, self.nbytes, self.warm_up, self.least_rows = size, seconds, nbytes, warm_up, least_rows
        self.runs, self.remembered, self.module = [], {}, nn.Identity()

    def run(self, overrides, scope):
        rows = scope.rows or self.size
        seconds = rows * scope.batches * self.seconds + self.warm_up * (not self.runs)
        self.runs.append(rows * scope.batches)
        if rows < self.least_rows:
            return Replay(error=ValueError("too few samples"))
        return Replay(cost=Cost(seconds, seconds, rows * self.nbytes))

    def plain(self, overrides, scope):
        if scope not in self.remembered:
            self.remembered[scope] = self.run(overrides, scope)
        return self.remembered[scope]


def planned(target, batches=1, budget=None, by_time=True):
    live = recorded(target.size, batches)
    return plan.make_plan(live, target, budget or Budget(), by_time=by_time, fixed=(), live_state=list)


@pytest.mark.parametrize(
    ("target", "batches", "scope"),
    [
        (Priced(32, 1e-4), 100, Scope(100)),
        (Priced(32, 1e-4, warm_up=0.5), 100, Scope(100)),
        (Priced(32, 2.4e-3), 100, Scope(32)),
        (Priced(100_000, 1e-6), 3, Scope(3)),
        (Priced(256, 0.06), 4, Scope(rows=32)),
        (Priced(8, 4.0), 4, Scope(rows=1)),
        (Priced(16, 1e-3, 130 * MB), 4, Scope(rows=4)),
        (Priced(160, 1e-3, 130 * MB), 4, Scope(rows=4)),
        (Priced(256, 0.06, least_rows=2), 4, Scope(rows=32)),
        (Priced(32, 1e-4, least_rows=32), 4, Scope(4)),
    ],
)
def test_the_plan_is_the_most_that_fits_and_its_trials_are_small(target, batches, scope):
    assert planned(target, batches).scope == scope
    *trials, the_pass = target.runs
    assert the_pass == (scope.rows or target.size * scope.batches)
    assert sum(trials) <= the_pass / 2


def test_the_users_number_of_batches_gives_way_to_memory_and_to_a_timeout_but_not_to_time():
    assert planned(Priced(32, 1.0), 9, by_time=False).scope == Scope(9)
    assert planned(Priced(32, 1.0, 300 * MB), 9, by_time=False).scope == Scope(rows=2)
    assert planned(Priced(32, 1.0), 9, Budget(depth="rows"), by_time=False).scope == Scope(rows=2)


def test_nothing_runs_for_the_state_alone_and_no_whole_batch_after_a_timeout():
    assert isinstance(planned(target := Priced(32), budget=Budget(depth="state")), plan.StateAlone)
    assert target.runs == []
    assert isinstance(planned(target := Priced(32, least_rows=32), budget=Budget(depth="rows")), plan.StateAlone)
    assert target.runs == [1, 2]


def test_side_experiments_get_fewer_rows_the_more_they_cost():
    targets = Priced(32, 1e-4), Priced(32, 0.3), Priced(8, 4.0), Priced(32, least_rows=32)
    assert [planned(target).few_rows for target in targets] == [8, 2, 1, 0]


def test_the_meter_sees_memory_that_is_freed_again():
    meter = CostMeter()
    with meter.watching_memory(), meter.timing():
        block = torch.ones(64 * MB, dtype=torch.uint8)
        time.sleep(0.2)
        del block
    assert meter.cost.peak_bytes > 50 * MB
    assert meter.cost.wall_s >= 0.2


@pytest.mark.parametrize(
    ("shape", "cut"), [((6, 5), (2, 5)), ((9, 6, 5), (9, 2, 5)), ((18, 5), (6, 5)), ((5, 6), None), ((), None)]
)
def test_the_rows_of_an_output(shape, cut):
    assert getattr(leading_rows(torch.zeros(shape), 6, 2), "shape", None) == cut


def test_heavy_calls_are_cut_before_their_layers_are_compared(monkeypatch):
    monkeypatch.setattr(layer_outputs, "_MOST_ELEMENTS", 100)
    calls = [layer_outputs.Call("", dumps(((X,), {})))]
    found = layer_outputs.record_layers(nn.Linear(16, 25), calls, {}, torch.device("cpu"))
    assert [sketch.shape for sketch in found.outputs.values()] == [(4, 25)]


def in_worker():
    return "LIGHTNING_DEVGUARD_REPLAY" in os.environ


@pytest.fixture
def fit(monkeypatch):
    """Fit for one epoch, and check with these fields in the budget."""
    ask = worker_process.Worker.ask

    def fit(model, val=None, **fields):
        def ask_within(worker, request, timeout_s):
            budget = dataclasses.replace(request.budget, **fields)
            return ask(worker, dataclasses.replace(request, budget=budget), timeout_s)

        monkeypatch.setattr(worker_process.Worker, "ask", ask_within)
        make_trainer(guard := DeviceGuard()).fit(model, loader(), val or loader())
        return guard.reports[0]

    return fit


def errors(report):
    return [(finding.kind, finding.path) for finding in problems(report.findings)]


class Hungry(Classifier):
    """In the worker each row takes 40 MB for a moment."""

    def forward(self, x):
        if in_worker():
            assert len(x) < 32, "the whole batch does not fit"
            block = torch.ones(len(x), 40 * MB, dtype=torch.uint8)
            time.sleep(0.05)
            del block
        return self.head(x)


def test_a_batch_that_does_not_fit_passes_on_a_few_rows_with_curves(fit, capsys):
    report = fit(Hungry(), memory_bytes=200 * MB)
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("pass", ["coverage"])
    assert "first 2 of the 32 samples" in report.findings[0].message
    assert "first 2 of the 32 samples" in capsys.readouterr().err
    assert (report.metrics["parity/agreement"], report.metrics["parity/accuracy/gap"]) == (1, 0)
    assert report.metrics["parity/output_error"] < 1e-5
    assert report.metrics["parity/val_acc/cpu_reload"] == report.metrics["parity/accuracy/live"]
    assert "parity/val_acc/live" not in report.metrics


def test_a_batch_that_cannot_be_split_is_stopped_before_it_fills_the_memory(fit):
    class Unsplittable(Classifier):
        def forward(self, x):
            assert len(x) == 32, "too few samples"
            if in_worker():
                block = torch.ones(100 * MB, dtype=torch.uint8)
                time.sleep(5)
                del block
            return self.head(x)

    report = fit(Unsplittable(), memory_bytes=20 * MB)
    assert (report.verdict, errors(report)) == ("unverified", [])
    assert "a whole batch is too large, and a few of its samples do not run" in str(report)
    assert "too few samples" in str(report)


class Annealed(Classifier):
    temperature = 1.0

    def on_train_epoch_start(self):
        self.temperature = 2.0

    def forward(self, x):
        return self.head(x) / self.temperature


class Outside(Classifier):
    def forward(self, x):
        return self.head(x) * (1 + 0.01 * in_worker())


class ReturnsItsLoss(Classifier):
    is_faulty = False

    def forward(self, x, y=None):
        scores = self.head(x * (1 + 0.01 * in_worker() * self.is_faulty))
        return scores if y is None else cross_entropy(scores, y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(*batch))


class FaultBehindItsLoss(ReturnsItsLoss):
    is_faulty = True


class ScaledByTheBatch(Classifier):
    def forward(self, x):
        return self.head(x / x.abs().max())


class Samples(Classifier):
    def forward(self, x):
        return self.head(x + 0.1 * torch.randn(16, len(x)).T)


@pytest.mark.parametrize(
    ("model_class", "verdict", "found"),
    [
        (Annealed, "fail", [("changed-by-training", "temperature")]),
        (Outside, "fail", [("unexplained", "forward")]),
        (ReturnsItsLoss, "pass", []),
        (FaultBehindItsLoss, "fail", [("unexplained", "head")]),
        (Samples, "pass", []),
    ],
)
def test_on_a_few_rows_faults_are_named_and_healthy_models_pass(model_class, verdict, found, fit):
    report = fit(model_class(), depth="rows")
    assert (report.verdict, errors(report)) == (verdict, found), report
    assert "coverage" in {finding.kind for finding in report.findings}


def test_a_model_that_needs_its_whole_batch_does_not_fail_on_a_part_of_it(fit):
    x = X.clone()
    x[20] = 50
    report = fit(ScaledByTheBatch(), loader(x, Y), depth="rows")
    assert report.verdict == "unverified"
    assert "it depends on the rest of the batch" in str(report)


def test_rows_of_several_dataloaders(fit):
    report = fit(Classifier(), [loader(), loader(batch_size=3)], depth="rows")
    assert (report.verdict, report.metrics["parity/agreement"]) == ("pass", 1), report


def test_the_state_alone_is_no_pass_and_still_names_what_forward_has_lost(fit):
    report = fit(Annealed(), depth="state")
    assert (report.verdict, errors(report)) == ("unverified", [("changed-by-training", "temperature")])
    assert "only the weights and the unsaved state were compared" in str(report)


def test_a_row_that_takes_too_long_is_given_up(fit):
    class Endless(Classifier):
        def forward(self, x):
            while in_worker():
                self.head(x)
            return self.head(x)

    report = fit(Endless(), seconds=0.2)
    assert (report.verdict, errors(report)) == ("unverified", [])
    assert "replaying 1 sample takes the CPU over 0.4 s" in str(report)


def test_a_healthy_check_is_one_pass_and_a_few_rows(fit):
    class Counts(Classifier):
        def forward(self, x):
            if in_worker() and len(x) > 16:
                os.environ["WHOLE_BATCHES"] = seen = os.environ.get("WHOLE_BATCHES", "") + f"{len(x)} "
                if not "64 64 128 ".startswith(seen):  # the first and the last check also try the scores on one batch
                    os._exit(1)  # a replay would catch an exception
            return self.head(x)

    report = fit(Counts(), DataLoader(loader().dataset, 64))
    assert (report.verdict, report.findings, report.metrics["parity/val_acc/gap"]) == ("pass", [], 0)

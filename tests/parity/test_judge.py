"""How many replays it takes to judge a metric that differs from the live one."""

import torch

from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector
from lightning_devguard.parity.record.metric_values import MetricValue
from lightning_devguard.parity.record.precision import Precision
from lightning_devguard.parity.replay.judge import Comparison, Judge
from lightning_devguard.parity.replay.target import Replay, Scope, Target


def record(logits, **metrics):
    collector = StepCollector(None)
    collector.outputs.add("head", logits)
    step = collector.finish(None)
    step.metrics = {name: MetricValue(value, 1) for name, value in metrics.items()}
    return EvalRecord([[step]])


class Timed(Target):
    """A model that takes about a second on the CPU. Only noise in its layer changes its output and its score."""

    def __init__(self):
        super().__init__()
        self.module = torch.nn.Identity()
        self.runs = 0

    def batch(self, dataloader_idx, index, rows=None):
        return torch.ones(4, 8)

    def run(self, overrides=(), scope=None, *, hook=None, **options):
        self.runs += 1
        logits = self.batch(0, 0)
        if hook:
            logits = hook(self.module, ((logits,), {}), logits, True)
        return Replay(record(logits, seconds=1 + self.runs / 1000, score=logits.mean().item()))


def judged(**live_metrics):
    target = Timed()
    live = record(torch.ones(4, 8), **live_metrics)
    judge = Judge(Comparison(live, Precision("float32", 0.0), "cuda", target.plain((), Scope()), target, (), Scope()))
    return judge.first_unexplained(), judge, target.runs - 1


def test_a_time_that_was_far_shorter_on_the_gpu_costs_one_more_replay():
    unexplained, judge, replays = judged(seconds=0.01, score=1.0)
    assert (unexplained, judge.unsteady, judge.sampled, replays) == (None, {"seconds"}, set(), 1)


def test_a_logged_time_hides_no_wrong_score():
    unexplained, _, _ = judged(seconds=0.01, score=2.0)
    assert unexplained.key == "score"


def test_metrics_that_agree_cost_no_replay():
    unexplained, _, replays = judged(score=1.0)
    assert (unexplained, replays) == (None, 0)

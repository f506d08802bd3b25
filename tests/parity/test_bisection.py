"""The search for the lost values that matter, in a language model whose runs are slow."""

import functools

import pytest
import torch

from lightning_devguard.parity.record.eval_record import EvalRecord, StepCollector
from lightning_devguard.parity.replay.bisection import bisect_overrides
from lightning_devguard.parity.replay.cost import Cost
from lightning_devguard.parity.replay.target import Override, Replay, Scope, Target
from lightning_devguard.state.unsaved import StateKey


class LanguageModel(Target):
    """`temperature` changes every logit, `window` only those of late tokens, and `cache` only those of short inputs."""

    def __init__(self, samples_late_tokens=False):
        super().__init__()
        self.samples_late_tokens = samples_late_tokens
        self.runs = 0

    def batch(self, dataloader_idx, index, rows=None):
        return torch.zeros(1, 1024, dtype=torch.long)

    def run(self, overrides=(), scope=None, **options):
        self.runs += 1
        names = {one.key.name for one in overrides}
        logits = torch.ones(1, 64 if scope.first_tokens else 1024)
        if "temperature" in names or ("cache" in names and scope.first_tokens):
            logits *= 2
        if "window" in names:
            logits[:, 512:] = 0
        if self.samples_late_tokens:
            logits[:, 512:] += torch.rand(())
        collector = StepCollector(None)
        collector.outputs.add("head", logits)
        return Replay(EvalRecord([[collector.finish(None)]]), cost=Cost(cpu_s=5.0, wall_s=5.0))


def causes_among(model, *names):
    candidates = [Override(StateKey("attribute", "", name), functools.partial(int, 2)) for name in names]
    experiment = bisect_overrides(model, [], candidates, Scope(rows=1))
    return {cause.override.key.name for cause in experiment.causes}


@pytest.mark.parametrize("harmless", [[], ["notes"], ["notes", "paths"]])
def test_one_cause_among_a_few_candidates_takes_three_runs(harmless):
    model = LanguageModel()
    assert causes_among(model, *harmless, "temperature") == {"temperature"}
    assert model.runs == 3


@pytest.mark.parametrize("causes", [{"window"}, {"window", "temperature"}])
def test_the_causes_are_those_that_matter_on_the_recorded_batch(causes):
    assert causes_among(LanguageModel(), "cache", *sorted(causes), "notes") == causes


@pytest.mark.parametrize("harmless", [["cache"], ["cache", "notes"]])
def test_sampling_that_only_long_inputs_have_is_blamed_on_no_value(harmless):
    assert causes_among(LanguageModel(samples_late_tokens=True), *harmless) == set()

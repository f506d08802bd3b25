import itertools

import pytest
import torch

from tests.end_to_end.processes import run_python
from tests.resume.inside_processes import OTHER, SAME


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        _, err = run_python("-m", "tests.resume.processes")
    return folder, err


@pytest.fixture
def result(script):
    return lambda name, rank=0: torch.load(script[0] / f"{name}-{rank}.pt")


def warnings(run):
    return {kind: text for kind, (severity, text) in run["findings"].items() if severity != "note"}


@pytest.mark.parametrize("rank", [0, 1])
def test_two_to_two_is_exact_with_a_seed_for_each_rank(result, rank):
    torch.testing.assert_close(result("two-to-two", rank)["weights"], result("two")["weights"], rtol=0, atol=0)
    assert result("two-to-two", rank)["ended"] == [2, 3]
    assert warnings(result("two-to-two", rank)) == {}


def test_only_rank_0_prints_the_report(script):
    assert script[1].count("DeviceGuard: resuming") == 5 + 2 * len(SAME) + sum(len(p) - 1 for _, p in OTHER.values())


def test_two_to_one_gives_the_numbers_and_the_accumulation_that_keeps_the_schedule(result):
    run = result("two-to-one")
    assert "had 2 process(es) and now has 1" in run["findings"]["process-count-changed"][1]
    text = warnings(run)["steps-per-epoch-changed"]
    assert "An epoch had 4 optimizer steps and now has 8. An optimizer step took 8 samples and now takes 4." in text
    assert "accumulate_grad_batches=2" in text
    assert "minimum at 16 and then climbs again" in warnings(run)["schedule-overridden"]
    assert run["rate"] > 0.005


def test_that_accumulation_does_keep_the_schedule(result):
    run = result("two-to-one-accumulating")
    assert (run["step"], run["rate"]) == (result("two")["step"], result("two")["rate"])
    assert warnings(run) == {}


def test_one_to_two_trains_the_remaining_epochs_in_step(result):
    first, second = result("one-to-two"), result("one-to-two", 1)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert (first["ended"], first["step"]) == ([2, 3], 24)
    assert "multiply the batch size by 0.5" in warnings(first)["steps-per-epoch-changed"]


def test_a_stock_file_under_max_steps_does_not_reenter_its_finished_epoch(result):
    run = result("stock-two-to-one")
    assert (run["ended"], run["step"]) == ([2], 16)
    assert "accumulate_grad_batches=2" in warnings(run)["steps-per-epoch-changed"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("case", SAME)
def test_two_to_two_is_exact_inside_an_epoch(result, case, rank):
    whole, parts = result(f"{case} unbroken-0", rank), [result(f"{case}-{number}", rank) for number in range(3)]
    assert [batch for part in parts for batch in part["seen"]] == whole["seen"]
    torch.testing.assert_close(parts[-1]["weights"], whole["weights"], rtol=0, atol=0)
    assert parts[-1]["epochs"][-1] == whole["epochs"][-1]
    assert [warnings(part) for part in parts] == [{}] * 3


@pytest.mark.parametrize("case", OTHER)
def test_other_processes_finish_the_epoch_with_each_remaining_sample_once(result, case):
    counts = [processes for processes, _ in OTHER[case][1]]
    parts = [result(f"{case}-{number}", rank) for number, count in enumerate(counts) for rank in range(count)]
    seen = [index for part in parts for index in itertools.chain(*part["seen"])]
    assert set(seen) == set(range(31))
    # Two processes pad their shares to one length, and to no batch of a single sample, which their epochs never have.
    assert len(seen) == {"two to one": 31, "less than a batch left": 32}.get(case, 34)
    assert len(parts[-1]["validations"]) == 1
    assert "their order, their augmentation and" in parts[-1]["findings"]["samples-dealt-anew"][1]
    assert set(warnings(parts[-1])) == {"steps-per-epoch-changed"}

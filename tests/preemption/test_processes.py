"""Signals to jobs of several processes. `scenarios.py` has the jobs."""

import json
import sys

import pytest

from tests.end_to_end.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its jobs, and signals them")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_python("-m", "tests.preemption.scenarios")

    def read(name):
        print((folder / name / "output.txt").read_text())  # shown if the test fails
        return json.loads((folder / name / "result.json").read_text())

    return read


def test_two_ranks_stop_at_one_step_whichever_got_the_signal(outcome):
    assert outcome("whichever_rank") == {"statuses": [[0, 0]] * 4, "steps": [2, 4, 6, 8], "exact": True}


def test_ranks_with_unequal_validations_stop_together(outcome):
    assert outcome("uneven_validation") == {"statuses": [[0, 0]] * 3, "steps": [2, 2, 8], "exact": True}


def test_a_requeue_signal_to_the_second_rank_requeues_once(outcome):
    expected = {"statuses": [[0, 0]] * 2, "steps": [3, 8], "exact": True, "requeued": "requeue 77\n", "hpc": 2}
    assert outcome("requeue") == expected


@pytest.mark.parametrize("workers", ["forked_workers", "spawned_workers"])
def test_loader_workers_may_get_the_signal_too(outcome, workers):
    assert outcome(workers) == {"status": [0], "steps": [2]}


def test_ranks_that_a_main_process_waits_for(outcome):
    assert outcome("forked_ranks") == {"statuses": [[1], [-15]], "steps": [[1], [1, 2]], "left": []}


def test_such_a_rank_can_still_end_its_workers_when_it_crashes(outcome):
    assert outcome("crash_with_workers") == [1]


def test_a_dead_disk_keeps_neither_rank(outcome):
    assert outcome("dead_disk") == {"status": [0, 0], "steps": []}


def test_torch_can_still_terminate_a_worker_that_is_stuck_in_native_code(outcome):
    assert outcome("blocked_workers") == [0]


def test_other_ranks_outwait_the_checks_at_the_end_of_a_fit(outcome):
    assert outcome("slow_checks") == [0, 0]


@pytest.mark.needs("torch", "2.8")
def test_a_state_that_is_too_large_to_gather_is_saved_in_shards_and_resumes_exactly(outcome):
    expected = {"statuses": [[0, 0]] * 2, "steps": [2, 4, 8], "exact": True, "moments": [8, 16], "warnings": 0}
    assert outcome("too_large_to_gather") == expected

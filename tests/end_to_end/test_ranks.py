import json
import os
from pathlib import Path

import pytest

from tests.end_to_end.processes import SCRIPTS, run_python

SHARDED = pytest.param("sharded", marks=pytest.mark.needs("torch", "2.8"))  # older releases cannot shard on the CPU


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", SHARDED])
def test_every_rank_checks_its_batches_and_one_writes_and_verifies(strategy):
    _, err = run_python(SCRIPTS / "ranks.py", strategy, ranks=1 if strategy == "ddp_spawn" else 2)
    result = json.loads(Path("rank0-False.json").read_text())
    assert result["error"] is None
    assert [report["verdict"] for report in result["reports"]] == ["pass", "pass"], err
    metrics = result["reports"][-1]["metrics"]
    assert metrics["parity/val_acc/live"] == metrics["parity/val_acc/cpu_reload"] > 0.2
    assert metrics["parity/val_loss/gap"] == pytest.approx(0, abs=1e-5)
    assert {finding["severity"] for finding in result["findings"]} == {"note"}
    assert "batch[2]" in [finding["path"] for finding in result["findings"]], "only rank 1 has this field"
    assert sorted(name for name in os.listdir("portable-False") if name.endswith(".ckpt")) == [
        "epoch=0-step=2.ckpt",
        "epoch=1-step=4.ckpt",
    ]
    if strategy == "ddp":
        for rank in (0, 1):
            error = json.loads(Path(f"rank{rank}-True.json").read_text())["error"]
            assert "on_divergence" in error
            assert "scale" in error

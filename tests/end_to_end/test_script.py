"""What only a real script can show, and `verify` on the files that it leaves."""

import json
import os
import shutil
from pathlib import Path

from lightning_devguard.tools.cli import main
from tests.end_to_end.processes import SCRIPTS, run_new_python, run_python

PLUGIN = """
from lightning.pytorch import Callback

class OnlyInTraining(Callback):
    def on_validation_start(self, trainer, model):
        assert trainer.state.fn == "fit"
"""


def install_a_package_that_adds_a_callback_to_every_trainer():
    (metadata := Path("site-packages/plugin-1.dist-info")).mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[lightning.pytorch.callbacks_factory]\nplugin = plugin:OnlyInTraining\n"
    )
    Path("site-packages/plugin.py").write_text(PLUGIN)


def test_a_script_without_a_main_guard_runs_once_and_its_files_verify_elsewhere(tmp_path, capsys):
    install_a_package_that_adds_a_callback_to_every_trainer()
    out, err = run_new_python(SCRIPTS / "unguarded.py")
    reports = json.loads(out.splitlines()[-1])
    assert [verdict for verdict, _ in reports] == ["pass", "pass"], err
    assert Path("side-effects.txt").read_text().splitlines() == ["script", "end hook", "end hook"]
    assert len(os.listdir("own-board")) == 1
    assert "epoch 1: pass" in err
    assert "OnlyInTraining" in err
    assert "DeviceGuard warning" not in err
    assert not list(Path("tmp").glob("devguard*"))

    (older, newer), carried = (path for _, path in reports), tmp_path / "carried.ckpt"
    shutil.move(newer, carried)
    assert main(["verify", str(carried)]) == 2
    assert "carried.ckpt.parity is missing" in capsys.readouterr().err

    shutil.move(f"{newer}.parity", f"{carried}.parity")
    assert main(["verify", str(carried), "--json"]) == 0
    out, err = capsys.readouterr()
    assert "imports and runs" in err
    assert json.loads(out)["metrics"]["parity/val_acc/gap"] == 0

    shutil.move(f"{older}.parity", f"{carried}.parity")
    assert main(["verify", str(carried)]) == 2
    assert "belongs to another checkpoint" in capsys.readouterr().out


def test_the_demo_passes_one_model_and_fails_the_other():
    out, err = run_python("-m", "lightning_devguard", "demo", "--dir", "logs")
    assert "healthy: pass" in out
    assert "faulty:  fail" in out
    assert "tensorboard --logdir logs" in out
    assert 'register_buffer("projection"' in err

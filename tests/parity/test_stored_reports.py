"""A verdict outlives its run."""

import json
import math
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lightning_devguard import DeviceGuard, latest_checkpoint
from lightning_devguard.tools import cli
from tests.parity.test_existing_files import Healthy, Projects
from tests.toys import Classifier, loader, make_trainer, problems

PATH = "guard/epoch=0-step=4.ckpt"


def fit(model, *callbacks, ckpt_path=None, val=True, max_epochs=1, **options):
    guard = DeviceGuard("guard", **options)
    make_trainer(*callbacks, guard, max_epochs=max_epochs).fit(
        model, loader(), loader() if val else None, ckpt_path=ckpt_path
    )
    return guard


def test_the_format_and_what_inspect_shows(capsys):
    (report,) = fit(Projects()).reports
    stored = json.loads(Path(f"{PATH}.json").read_text())
    documented = {"format_version", "fingerprint", "created_ns", "checkpoint", "epoch", "step", "sidecar"}
    optional = {"basis", "made_by", "confirms_fit", "scores", "inputs", "evidence"}
    assert stored.keys() == {*documented, *optional, "verdict", "metrics", "findings"}
    assert (stored["verdict"], stored["findings"][0]["path"], stored["metrics"]) == (
        "fail",
        "projection",
        report.metrics,
    )
    assert DeviceGuard().report_for(report.checkpoint) == report
    assert cli.main(["inspect", PATH]) == 1
    out = capsys.readouterr().out
    assert "Verdict   fail (val_acc" in out
    assert "register_buffer" in out
    assert cli.main(["inspect", PATH, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["report"]["verdict"] == "fail"


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 2}', "forged", "foreign"])
def test_a_damaged_or_foreign_report_is_unverified(text):
    fit(Projects())
    if text == "forged":
        text = Path(f"{PATH}.json").read_text().replace('"verdict": "fail"', '"verdict": "pass"')
    elif text == "foreign":
        text = Path(fit(Healthy()).reports[0].checkpoint + ".json").read_text()
    Path(f"{PATH}.json").write_text(text)
    assert DeviceGuard().report_for(PATH).verdict == "unverified"


def test_a_resume_from_a_failed_file_says_so_and_raises_with_no_step_left():
    fit(Projects())
    (error,) = problems(fit(Projects(), ckpt_path=PATH).findings)
    assert (error.kind, "which failed its check" in error.message) == ("random-state", True)
    with pytest.raises(RuntimeError, match="projection"):
        fit(Projects(), ckpt_path=latest_checkpoint("guard"), on_divergence="raise")


def test_a_failed_file_that_is_checked_again_after_the_fix_resumes():
    def wrong(path):
        return Healthy()

    assert fit(Healthy(), load_fn=wrong).reports[0].verdict == "fail"
    make_trainer(DeviceGuard("guard")).validate(Healthy(), loader(), ckpt_path=PATH, verbose=False)
    assert fit(Healthy(), ckpt_path=PATH, on_divergence="raise", on_unverified="raise").findings == []


@pytest.mark.parametrize(("model", "verdict"), [(Healthy, "pass"), (Projects, "fail")])
def test_a_resumed_file_without_a_report_is_checked_if_none_follows_it(model, verdict):
    fit(model())
    os.remove(f"{PATH}.json")
    assert fit(model(), ckpt_path=PATH).report_for(PATH).verdict == verdict
    assert DeviceGuard("guard").report_for(PATH).verdict == verdict


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_on_unverified_raises_and_does_so_again_on_a_rerun():
    for path in (None, PATH):
        with pytest.raises(RuntimeError, match=r"(?s)on_unverified='raise'.*no validation loader"):
            fit(Classifier(), val=False, on_unverified="raise", ckpt_path=path)
    shutil.rmtree("guard")
    assert fit(Classifier(), on_unverified="raise").reports[0].verdict == "pass"


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_latest_checkpoint_passes_over_weights_that_diverged(value, capsys):
    class Masked(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0, -math.inf]))

        def on_train_epoch_end(self):
            self.head.bias.data[0] += value if self.current_epoch else 0

    fit(Masked(), max_epochs=2)
    capsys.readouterr()
    assert latest_checkpoint("guard") == os.path.abspath(PATH)
    assert "epoch=1-step=8.ckpt holds NaN or infinity in head.bias" in capsys.readouterr().err


def test_a_check_that_a_stop_cuts_short_is_stored_as_unverified():
    class Stop(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                raise KeyError

    with pytest.raises(KeyError):
        fit(Healthy(), Stop(), max_epochs=2, load_fn=lambda path: time.sleep(600))
    report = DeviceGuard().report_for(PATH)
    assert report.verdict == "unverified"
    assert "stopped before the check had finished" in str(report)


@pytest.mark.parametrize("options", [{"on_unverified": "yes"}, {"on_unverified": "raise", "parity_batches": 0}])
def test_a_wrong_on_unverified_fails_in_the_constructor(options):
    with pytest.raises(ValueError, match="on_unverified"):
        DeviceGuard(**options)

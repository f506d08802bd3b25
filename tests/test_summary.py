"""What the guard prints at the end, and what it shows in TensorBoard."""

import dataclasses
import re

import markdown
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from lightning_devguard import DeviceGuard
from lightning_devguard.findings import Finding
from lightning_devguard.parity.file_check import FinishedCheck, LiveFacts, Origin
from lightning_devguard.parity.protocol import CheckResult
from lightning_devguard.parity.report import ParityReport, unverified
from lightning_devguard.save.best import BestFile
from lightning_devguard.summary import summary
from tests.parity.test_reports import Mixed
from tests.toys import Classifier, loader, make_trainer


class Everyday(Classifier):
    """Healthy, with habits that each get a note."""

    def __init__(self):
        super().__init__()
        self.scale = torch.ones(16)

    def forward(self, x):
        return self.head(x * self.scale.to(x))

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log_dict({"val_loss": self.training_step(batch, 0), "map_large": -1.0})

    def on_validation_epoch_end(self):
        self.log("norm", self.head.weight.norm())

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)


def fit(model, *callbacks, guard=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, guard or DeviceGuard(), enable_checkpointing=bool(callbacks), **options)
    trainer.fit(model, loader(), loader(), ckpt_path=ckpt_path)
    return trainer


def said(capsys):
    """The guard's lines, but for the one about waiting, which depends on the machine."""
    blocks = re.findall(r"^DeviceGuard(?!: waiting).*(?:\n .*)*", capsys.readouterr().err, re.MULTILINE)
    return "\n".join(blocks).splitlines()


def test_a_healthy_fit_ends_with_three_lines_and_a_test_adds_one(accelerator, capsys):
    best, guard = ModelCheckpoint(monitor="val_loss", save_last=True), DeviceGuard()
    trainer = fit(Everyday(), best, guard=guard, max_epochs=3, **accelerator)
    verdict, files, resume = said(capsys)
    assert re.fullmatch(r"DeviceGuard: the CPU reload of epoch 2: pass \(val_acc .*\)\. Of 3 files: 3 pass\.", verdict)
    assert best.best_model_path in files
    assert f"last file: {best.last_model_path}: pass" in files
    assert "metric-not-compared" in [finding.kind for finding in guard.findings]
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert len(said(capsys)) == 1
    line = resume.partition("Resume with: ")[2].replace("model,", "model, data,")
    exec(line, {"trainer": (trainer := make_trainer(max_epochs=4)), "model": Everyday(), "data": loader()})
    assert trainer.global_step == 16


def test_a_note_on_the_resume_is_printed_once(capsys):
    make_trainer(best := ModelCheckpoint(), enable_checkpointing=True).fit(Classifier(), loader(), loader())
    capsys.readouterr()
    fit(Classifier(), guard=(guard := DeviceGuard()), ckpt_path=best.best_model_path, max_epochs=2)
    printed = capsys.readouterr().err
    assert {printed.count(note.message) for note in guard.findings} == {1}


@dataclasses.dataclass
class Options:
    width: int = 8


class WithOptions(Classifier):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()


class WithArgument(Classifier):
    def __init__(self, options):
        super().__init__()


@pytest.mark.parametrize(
    ("cls", "remedy"), [(WithOptions, "pass weights_only=False"), (WithArgument, "pass it options")]
)
@pytest.mark.needs("lightning", "2.6")
def test_what_plain_loading_refuses_is_in_the_verdicts_line(cls, remedy, capsys):
    fit(cls(Options()))
    verdict, _ = said(capsys)
    assert re.search(f"pass .* But load_from_checkpoint will refuse the file unless you {remedy}", verdict)


def test_without_a_check_one_line_says_what_was_done(capsys):
    fit(Classifier(), guard=DeviceGuard(every_n_epochs=0), limit_train_batches=1, limit_val_batches=0)
    assert said(capsys) == [
        "DeviceGuard: checked the devices and dtypes of 1 batch on cpu, and saved no portable checkpoint."
    ]


def shown(board, tag):
    events = EventAccumulator(board.log_dir, size_guidance={"tensors": 0}).Reload()
    return events.Tensors(tag)[-1].tensor_proto.string_val[0]


def card(board):
    """The cells of each row, as TensorBoard's Markdown library renders them."""
    html = markdown.markdown(shown(board, "DeviceGuard/0_files/text_summary").decode(), extensions=["tables"])
    return [re.findall(r"<t[hd]>(.*)</t[hd]>", row) for row in html.replace("&#95;", "_").split("<tr>")[1:]]


def test_a_healthy_run_has_a_card_and_its_monitored_metric_first():
    best = ModelCheckpoint(filename="<b>|*best*", monitor="val_loss")
    trainer = fit(Everyday(), best, logger=(board := TensorBoardLogger(".")), max_epochs=2)
    head, shipped, newest, first = card(board)
    assert head == [
        "File",
        "Verdict and cause",
        "val_loss live",
        "val_loss reloaded",
        "val_acc live",
        "val_acc reloaded",
    ]
    assert newest[:4] == ["epoch=1-step=8.ckpt", "pass", *[f"{trainer.callback_metrics['val_loss']:.4g}"] * 2]
    assert (first[0], shipped[1:]) == ("epoch=0-step=4.ckpt", newest[1:])
    assert shipped[0].startswith("&#60;b&#62;&#124;&#42;best&#42;.ckpt")
    (category,) = Layout.FromString(shown(board, "custom_scalars__config__")).category
    assert [chart.title for chart in category.chart] == ["val_loss", "agreement of the predictions", "val_acc"]
    assert "parity/map_large/live" in EventAccumulator(board.log_dir).Reload().Tags()["scalars"]


def test_the_card_of_a_faulty_run_has_the_cause_and_the_layer():
    fit(Mixed(), logger=(board := TensorBoardLogger(".")))
    assert card(board)[1][1] == "<strong>fail</strong> mix"
    assert float(re.search(rb"\*\*forward\*\* (\S+)", shown(board, "DeviceGuard/0_files/text_summary"))[1]) > 0.5


def finished(path, *findings, **result):
    report = ParityReport.of(findings, checkpoint=path, epoch=1, step=8)
    return FinishedCheck(Origin.PORTABLE, "", LiveFacts(1, 8), path, CheckResult(**result), report)


def lines(*checks, notes=(), best_files=()):
    files = [check.path for check in checks]
    return summary({}, "cpu", files, checks, [], notes, notes, best_files=best_files).splitlines()


LOST = Finding("error", "unsaved-state", "scale", "scale is lost.", "save it.")


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        ({"batches": 4, "whole": True}, "pass."),
        ({"batches": 2}, "pass, on the first 2 validation batches."),
        ({"batches": 1, "rows": 4, "batch_rows": 256}, "pass, on the first 4 of the 256 samples in the first batch."),
    ],
)
def test_the_verdict_says_what_it_covered(result, ending):
    assert lines(finished("a.ckpt", **result))[0] == f"DeviceGuard: the CPU reload of epoch 1: {ending}"


def test_a_failed_file_is_offered_for_a_resume_only_with_a_caution():
    _, caution, resume = lines(finished("a.ckpt", LOST))
    assert ("failed its check" in caution, '"a.ckpt"' in resume) == (True, True)
    assert lines(finished("a.ckpt"), finished("b.ckpt", LOST))[1:] == [
        "  Newest good file: a.ckpt",
        '  Resume with: trainer.fit(model, ckpt_path="a.ckpt")',
    ]


def test_the_best_file_is_named_with_its_verdict():
    best = [BestFile("b.ckpt", "val_loss", "min", 0.1, 1, 8, 0), BestFile("a.ckpt", "val_loss", "min", 0.2, 0, 4, 0)]
    assert lines(finished("a.ckpt"), finished("b.ckpt", LOST), best_files=best)[1:3] == [
        "  Best file (val_loss 0.1, epoch 1): b.ckpt: fail: scale (unsaved-state)",
        "  Best file that passed (val_loss 0.2, epoch 0): a.ckpt: pass",
    ]


def test_a_sweep_gets_each_piece_of_advice_once_and_each_verdict_its_reason():
    note = unverified("forward", "no validation ran", "add one.", expected=True)
    first, second = (lines(finished("a.ckpt", note), notes=[note]) for _ in range(2))
    assert first == [*second, "  To get a verdict: add one."]
    assert second[0].endswith("unverified: no validation ran.")

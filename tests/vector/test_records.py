"""A file is held against the record of its fit: by `verify`, `validate`, `test`, the command and a resume."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import callbacks
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from lightning_devguard import DeviceGuard, load_model, verify
from lightning_devguard.parity import data_summary
from lightning_devguard.tools import cli
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")

BEST, PORTABLE = "checkpoints/best.ckpt", "portable/epoch=2-step=12.ckpt"
ORDER = torch.randperm(128, generator=torch.Generator().manual_seed(0))
VAL_X, VAL_Y = X[ORDER], Y[ORDER]
SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "v1-vector"
CALLS = []


class Net(Classifier):
    def __init__(self):
        super().__init__()
        # The environment stands in for an edit of the code, since the worker sees it too.
        activation = getattr(nn, os.environ.get("TEST_ACTIVATION", "ReLU"))
        self.head = nn.Sequential(nn.Linear(16, 300), activation(), nn.Dropout(0.1), nn.Linear(300, 8))

    def forward(self, x):
        CALLS.append(len(x))
        return self.head(x)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", cross_entropy(self(batch[0]), batch[1]))


@pytest.fixture(scope="module")
def _fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    torch.manual_seed(0)
    best = callbacks.ModelCheckpoint(folder / "checkpoints", "best", monitor="val_loss")
    guard = DeviceGuard(folder / "portable", every_n_epochs=3)
    make_trainer(best, guard, max_epochs=3, enable_checkpointing=True).fit(Net(), loader(), loader(VAL_X, VAL_Y))
    return folder


@pytest.fixture
def _run(_fitted):
    shutil.copytree(_fitted, ".", dirs_exist_ok=True)


def evaluate(model, x=VAL_X, y=VAL_Y, call="validate", path=BEST, batch_size=32):
    guard = DeviceGuard()
    getattr(make_trainer(guard), call)(model, loader(x, y, batch_size=batch_size), ckpt_path=path, verbose=False)
    return guard.reports[0]


def loud(report):
    return [(finding.kind, finding.path) for finding in problems(report.findings)]


def stored_files():
    return {path: path.read_bytes() for path in Path("portable").iterdir()}


@pytest.mark.usefixtures("_run")
class TestAFileThatPassed:
    @pytest.mark.parametrize("path", [BEST, PORTABLE])
    def test_verify_takes_the_model_or_its_bare_network(self, path):
        model = load_model(Net, path)
        report = verify(model, Path(path))
        assert (report.verdict, report.step, report.findings) == ("pass", 12, [])
        assert "the fit's record" in report.basis
        assert verify(model.head, path).verdict == "pass"
        assert loud(verify(Net().eval(), path)) == [("other-weights", "head.0")]

    def test_verify_looks_inside_a_wrapper_and_never_raises_for_a_model(self):
        head = load_model(Net, BEST).head
        assert verify(nn.DataParallel(head), BEST).verdict == "pass"
        assert verify(Fabric(accelerator="cpu", precision="bf16-mixed").setup(head), BEST).verdict == "pass"
        head.eval = None
        assert "could not be run" in str(verify(head.train(), BEST))

    def test_verify_on_a_device(self, device):
        assert verify(load_model(Net, BEST).to(device), BEST).verdict == "pass"

    def test_verify_leaves_the_model_and_the_generators_as_they_were(self):
        class Restless(Net):
            def forward(self, x):
                self.history.append(random.random())
                self.head[0].weight.data.mul_(1.5)
                return super().forward(x)

        model = load_model(Restless, BEST).train()
        model.history = []
        weight = model.head[0].weight
        before = {key: value.clone() for key, value in model.state_dict().items()}
        generators = (random.getstate(), torch.get_rng_state().tolist())
        assert verify(model, BEST).verdict == "fail"
        assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        assert (model.history, model.head[2].training, model.head[0].weight is weight) == ([], True, True)
        assert (random.getstate(), torch.get_rng_state().tolist()) == generators

    def test_edited_code_fails_and_leaves_the_record_alone(self, monkeypatch, capsys):
        original, files = load_model(Net, BEST), stored_files()
        monkeypatch.setenv("TEST_ACTIVATION", "GELU")
        assert loud(evaluate(Net())) == loud(evaluate(Net(), call="test")) == [("code-changed", "head.1")]
        assert "test vector in the fit's record" in capsys.readouterr().err
        assert stored_files() == files
        assert verify(original, BEST).verdict == "pass"
        assert cli.main(["verify", PORTABLE]) == 1
        printed = capsys.readouterr().out
        assert (printed.count("error:"), "it was ReLU and is now GELU" in printed) == (1, True)

    def test_a_model_that_is_built_otherwise_than_the_file_loads(self):
        model = Net()
        model.head[1] = nn.GELU()
        (error,) = evaluate(model).errors()
        assert (error.path, "the model in this call was built" in error.message) == ("head.1", True), error

    def test_the_same_data_in_other_batches_is_quiet(self):
        assert evaluate(Net(), batch_size=10).findings == []

    @pytest.mark.parametrize(
        ("x", "y", "call", "field"),
        [(VAL_X, (VAL_Y + 1) % 8, "validate", "batch[1]"), (VAL_X / 10, VAL_Y, "test", "batch[0]")],
        ids=["labels", "preprocessing"],
    )
    def test_changed_data_is_told_from_changed_code(self, x, y, call, field):
        assert loud(evaluate(Net(), x, y, call)) == [("data-changed", field)]

    def test_a_guard_that_knows_the_file_still_sees_changed_data(self):
        guard, model = DeviceGuard(), Net()
        for y in (VAL_Y, (VAL_Y + 1) % 8, VAL_Y):
            make_trainer(guard).validate(model, loader(VAL_X, y), ckpt_path=BEST, verbose=False)
        assert [loud(report) for report in guard.reports] == [[], [("data-changed", "batch[1]")], []]

    def test_other_data_is_no_fault_however_bad_the_score(self):
        report = evaluate(Net(), torch.randn(128, 16), Y)
        assert (report.verdict, [(one.severity, one.kind) for one in report.findings]) == (
            "pass",
            [("note", "worse-than-recorded")],
        )

    def test_a_step_that_was_edited_is_no_pass(self):
        class Scaled(Net):
            def validation_step(self, batch, batch_idx):
                super().validation_step([batch[0] / 10, batch[1]], batch_idx)

        report = evaluate(Scaled())
        assert (report.verdict, loud(report)) == ("unverified", [("worse-than-recorded", "val_loss")])
        assert "The network is unchanged" in str(report)

    def test_a_resume_warns_of_edited_code_and_trains_as_without_the_check(self, monkeypatch):
        def resume(guard):
            CALLS.clear()
            make_trainer(guard, max_epochs=4).fit(model := Net(), loader(), loader(VAL_X, VAL_Y), ckpt_path=PORTABLE)
            return model.state_dict(), torch.get_rng_state(), list(CALLS)

        monkeypatch.setenv("TEST_ACTIVATION", "GELU")
        guard = DeviceGuard("again")
        assert_close(resume(guard), resume(DeviceGuard(every_n_epochs=0)), rtol=0, atol=0)
        assert [(one.severity, one.kind, one.path) for one in problems(guard.findings)] == [
            ("warning", "code-changed", "head.1")
        ]

    def test_the_command_needs_no_sidecar(self, monkeypatch):
        os.remove(PORTABLE + ".parity")
        assert cli.main(["verify", PORTABLE]) == 0
        monkeypatch.setenv("TEST_ACTIVATION", "GELU")
        assert cli.main(["verify", PORTABLE]) == 1

    @pytest.mark.parametrize(
        ("spoil", "reason"),
        [
            (lambda stored: stored["evidence"].pop("test_vector"), "has no test vector"),
            (lambda stored: stored["evidence"]["test_vector"]["content"]["layers"].pop(), "is damaged"),
            (lambda stored: stored.update(evidence=7), "is damaged"),
            (lambda stored: stored.update(fingerprint="0"), "belongs to another file"),
            (lambda stored: stored.update(padding=" " * 2**24), "is too large"),
        ],
    )
    def test_a_spoilt_record_is_unverified(self, spoil, reason):
        (other,) = Path("portable").glob("best.ckpt*.json")
        other.unlink()
        stored = json.loads(Path(PORTABLE + ".json").read_text())
        spoil(stored)
        Path(PORTABLE + ".json").write_text(json.dumps(stored))
        report = verify(load_model(Net, PORTABLE), PORTABLE)
        assert (report.verdict, reason in str(report)) == ("unverified", True)

    def test_without_a_record_the_first_validate_makes_one_that_stays(self, monkeypatch):
        shutil.rmtree("portable")
        model = load_model(Net, BEST)
        assert "no record of" in str(verify(model, BEST))
        assert "No record of the file's training" in evaluate(Net()).basis
        monkeypatch.setenv("TEST_ACTIVATION", "GELU")
        assert evaluate(Net()).verdict == "fail"
        report = verify(model, BEST)
        assert (report.verdict, "an earlier validation" in report.basis) == ("pass", True)

    def test_a_check_that_falls_far_short_of_the_files_score_makes_no_record(self):
        shutil.rmtree("portable")
        assert loud(evaluate(Net(), -VAL_X)) == [("worse-than-recorded", "val_loss")]
        assert "no record of" in str(verify(load_model(Net, BEST), BEST))


@pytest.mark.parametrize(
    ("prepare", "relation"),
    [
        (lambda x: x, "SAME"),
        (lambda x: x.flip(1), "CHANGED"),
        (lambda x: 255 * nn.functional.avg_pool2d(x, 2), "CHANGED"),
        (lambda x: x.flip(0), "OTHER"),
    ],
    ids=["same", "BGR", "resized", "other"],
)
def test_images_are_known_again_where_all_the_first_labels_are_equal(prepare, relation):
    images = torch.rand(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    old, new = (data_summary.summarize([(x, torch.zeros(32))], 1) for x in (images, prepare(images)))
    assert data_summary.compare(old, new).relation.name == relation


class Forgets(Net):
    sign = 1.0

    def on_train_start(self):
        self.sign = -1.0

    def forward(self, x):
        return self.head(self.sign * x)


class Mended(Forgets):
    sign = -1.0


def test_lost_state_stays_a_failure_until_the_code_gives_the_trained_results():
    path = "portable/epoch=0-step=4.ckpt"
    make_trainer(DeviceGuard()).fit(Forgets(), loader(), loader(VAL_X, VAL_Y))
    assert "failed its own check" in str(verify(load_model(Forgets, path), path))
    report = evaluate(Forgets(), path=path)
    assert (report.verdict, [path for _, path in loud(report)]) == ("fail", ["sign"])
    assert evaluate(Mended(), path=path).verdict == "pass"
    assert json.loads(Path(f"{path}.json").read_text())["verdict"] == "fail"
    assert [verify(load_model(cls, path), path).verdict for cls in (Mended, Forgets)] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("callback", "precision"),
    [(lambda: callbacks.EMAWeightAveraging(decay=0.5), "32-true"), (callbacks.Callback, "bf16-true")],
    ids=["averaged", "bf16"],
)
def test_a_resume_with_the_same_code_is_quiet(callback, precision):
    for epochs, path in ((1, None), (2, "portable/epoch=0-step=4.ckpt")):
        trainer = make_trainer(callback(), guard := DeviceGuard(), max_epochs=epochs, precision=precision)
        trainer.fit(Classifier(), loader(), loader(), ckpt_path=path)
        assert (
            verify(load_model(Classifier, guard.reports[0].checkpoint), guard.reports[0].checkpoint).verdict == "pass"
        )
    assert not {"code-changed", "code-not-checked", "guard-fault"} & {finding.kind for finding in guard.findings}


def test_the_stored_sample_still_verifies():
    """The sample is `Classifier` after one epoch of `loader()`, from seed 0. Never rewrite it."""
    path = SAMPLE / "epoch=0-step=4.ckpt"
    model = load_model(Classifier, path)
    assert verify(model, path).metrics["parity/output_error"] < 1e-5
    model.head.bias.data += 0.01
    assert loud(verify(model, path)) == [("other-weights", "head")]


def test_wrong_arguments_get_a_clear_error():
    with pytest.raises(TypeError, match=r"nn\.Module first"):
        verify("model.ckpt", Net())
    with pytest.raises(ValueError, match="does not exist"):
        verify(Net(), "absent.ckpt")


class LongTexts(Classifier):
    """Its parameters times the tokens of a sample make it count as slow, although it only looks them up."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(125_000, 16)
        self.activation = nn.ReLU()

    def forward(self, tokens):
        return self.head(self.activation(self.embed(tokens)).mean(1))


def test_a_slow_language_model_is_probed_with_its_first_tokens():
    texts = loader(torch.randint(125_000, (2, 16_384)), Y[:2])
    model, guard = LongTexts(), DeviceGuard()
    make_trainer(guard).fit(model, texts, texts)
    path = guard.reports[-1].checkpoint
    stored = "".join(next(Path(path).parent.glob("*.json")).read_text().split())
    assert '"shape":[1,64]' in stored
    assert "[1,16384]" not in stored
    assert verify(model.eval(), path).verdict == "pass"
    model.activation = nn.GELU()
    assert [finding.path for finding in problems(verify(model, path).findings)] == ["activation"]

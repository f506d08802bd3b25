"""Whole runs: the guard must not change one on the device, and its file must resume where there is no device."""

import os
import subprocess
import sys
import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from benchmarks.gpu.job import Job
from benchmarks.parity.models import WIDTH, Base, Lstm, loaders
from lightning_devguard import DeviceGuard
from tests.toys import make_trainer, problems


class Recurrent(Base):
    """CuDNN keeps a state of its own for this dropout, and reseeds it whenever the CUDA generator's state is set."""

    def __init__(self):
        super().__init__("lstm")
        self.body = Lstm()
        self.body.lstm = nn.LSTM(8, WIDTH, num_layers=2, dropout=0.1, batch_first=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, capturable=self.on_gpu)


def seeded_fit(*callbacks, epochs=3, ckpt_path=None, **options):
    pl.seed_everything(0, verbose=False)
    model = Recurrent()
    make_trainer(*callbacks, max_epochs=epochs, **options).fit(model, *loaders(), ckpt_path=ckpt_path)
    return model.state_dict()


def largest_difference(a, b):
    return max(float((a[key].cpu() - b[key].cpu()).abs().max()) for key in a)


def passed(guard, epochs):
    """A resume in float32 from 16-mixed rightly warns of that change."""
    warned = [finding for finding in problems(guard.findings) if finding.kind != "precision-changed"]
    return [report.verdict for report in guard.reports] == ["pass"] * epochs and not warned


def with_and_without(job, folder, options):
    """Two unguarded runs tell the device's own nondeterminism from the guard's doing."""
    guard = DeviceGuard(folder)
    plain, again, guarded = (seeded_fit(*callbacks, deterministic=True, **options) for callbacks in ([], [], [guard]))
    own = largest_difference(plain, again)
    difference = largest_difference(plain, guarded)
    text = f"off by {difference:.1e}, and by {own:.1e} without the guard" if difference or own else "same weights"
    verdicts = " ".join(report.verdict for report in guard.reports)
    met = not difference and passed(guard, 3)
    job.report("lstm", met, f"{text}, {verdicts}", detail="\n".join(map(str, guard.findings)))


def resume_here(path):
    """In a process without the device. It raises unless the run goes on from exactly the file's state."""
    assert not torch.cuda.is_available()
    saved = torch.load(path, weights_only=True)
    guard = DeviceGuard(f"{os.path.dirname(path)}-resumed")

    def compare(trainer, model):
        torch.testing.assert_close(model.state_dict(), saved["state_dict"], rtol=0, atol=0)
        moments = trainer.optimizers[0].state_dict()["state"]
        torch.testing.assert_close(moments, saved["optimizer_states"][0]["state"], rtol=0, atol=0)
        assert trainer.global_step == saved["global_step"]

    seeded_fit(LambdaCallback(on_train_start=compare), guard, epochs=2, ckpt_path=path)
    assert passed(guard, 1), "\n".join(map(str, guard.findings))


def from_device_to_cpu(job, folder, options):
    guard = DeviceGuard(f"{folder}/device")
    precision = "32-true" if job.simulated else "16-mixed"
    seeded_fit(guard, epochs=1, precision=precision, deterministic=False, **options)
    code = "import sys; from benchmarks.gpu.runs import resume_here; resume_here(sys.argv[1])"
    resumed = subprocess.run(
        [sys.executable, "-c", code, guard.reports[-1].checkpoint],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
        text=True,
    )
    print(resumed.stdout, resumed.stderr)
    text = f"did not resume from {precision}" if resumed.returncode else f"same state from {precision}, pass"
    job.report("resume", not resumed.returncode, text, detail=resumed.stderr)


def main():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuDNN's LSTM repeats only with this, set before CUDA starts
    job = Job()
    options = job.prepare()
    for row, run in (("lstm", with_and_without), ("resume", from_device_to_cpu)):
        with job.attempt(row), tempfile.TemporaryDirectory() as folder:
            run(job, folder, options)


if __name__ == "__main__":
    main()

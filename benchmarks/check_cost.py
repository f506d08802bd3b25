"""The CPU time and the peak memory of one check, on batches of a GPU's size.

    python -m benchmarks.check_cost                    # the small language model, at 16 and at 160 rows
    python -m benchmarks.check_cost resnet50 gpt2      # needs timm and transformers, and downloads both models

Each case trains for two epochs of one tiny step, and validates on one large batch. Before the second epoch a hook
changes a plain attribute, so the first file must pass and the second must fail with that attribute's name. "Live step"
is the CPU time of the user's own validation step on the whole batch, which is what one pass over it would cost.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass

import lightning.pytorch as pl
import psutil
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_devguard import DeviceGuard

WORDS = 32_000


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def on_train_epoch_start(self):
        self.temperature = 1.0 + self.current_epoch

    def training_step(self, batch):
        return self.loss(*batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


class LanguageTask(Task):
    def loss(self, tokens):
        # Row by row, so that the live step needs no second tensor of the logits' size.
        logits = self(tokens)
        return torch.stack([cross_entropy(row[:-1], ids[1:]) for row, ids in zip(logits, tokens, strict=True)]).mean()


class SmallLanguageModel(LanguageTask):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.head = nn.Linear(16, WORDS)

    def forward(self, tokens):
        return self.head(self.embed(tokens) / self.temperature)


class Gpt2(LanguageTask):
    def __init__(self):
        from transformers import GPT2LMHeadModel

        super().__init__()
        self.net = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")

    def forward(self, tokens):
        hidden = self.net.transformer(tokens, use_cache=False).last_hidden_state
        return self.net.lm_head(hidden / self.temperature)


class ResNet50(Task):
    def __init__(self):
        import timm

        super().__init__()
        self.net = timm.create_model("resnet50.a1_in1k", pretrained=True)

    def forward(self, images):
        return self.net(images) / self.temperature

    def loss(self, images, labels):
        return cross_entropy(self(images), labels)


def tokens(rows, length):
    ids = torch.randint(WORDS, (rows, length))
    return (ids[:2, :8],), (ids,)


def images(rows):
    data = torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))
    return tuple(part[:2] for part in data), data


# The model, and what makes its training and validation tensors.
CASES = {
    "lm": (SmallLanguageModel, lambda: tokens(16, 512)),
    "lm-10x": (SmallLanguageModel, lambda: tokens(160, 512)),
    "resnet50": (ResNet50, lambda: images(256)),
    "gpt2": (Gpt2, lambda: tokens(8, 1024)),
}


@dataclass
class Usage:
    cpu_s: float = 0.0
    peak_gb: float = 0.0


@contextlib.contextmanager
def watching_checks():
    """Sample each check's process, which is a child of this one's server. Yields their usage by process id."""
    usages, done = {}, threading.Event()

    def sample():
        while not done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                for check in (child for server in psutil.Process().children() for child in server.children()):
                    usage = usages.setdefault(check.pid, Usage())
                    usage.cpu_s = max(usage.cpu_s, sum(check.cpu_times()[:2]))
                    usage.peak_gb = max(usage.peak_gb, check.memory_info().rss / 1e9)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield usages
    finally:
        done.set()
        thread.join()


class StepTimer(pl.Callback):
    def on_validation_batch_start(self, *args):
        self.began = time.thread_time()

    def on_validation_batch_end(self, *args):
        self.cpu_s = time.thread_time() - self.began


def measure(name):
    model_class, make_data = CASES[name]
    loaders = [DataLoader(TensorDataset(*tensors), len(tensors[0])) for tensors in make_data()]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder, watching_checks() as usages:
        guard, timer = DeviceGuard(folder), StepTimer()
        trainer = pl.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, callbacks=[timer, guard], **quiet)
        with contextlib.redirect_stderr(io.StringIO()):
            trainer.fit(model_class(), *loaders)
    checks = [usage for usage in usages.values() if usage.cpu_s > 0.2]  # a library may start a short helper
    for report, usage in zip(guard.reports, checks, strict=True):
        named = ", ".join(finding.path for finding in report.findings if finding.severity == "error")
        figures = f"{timer.cpu_s:12.1f}{usage.cpu_s:11.1f}{usage.cpu_s / timer.cpu_s:8.2f}{usage.peak_gb:11.2f}"
        print(f"{name:10}{figures}  {report.verdict} {named}", flush=True)
        for finding in report.findings:
            if finding.severity != "error":
                print(f"{'':12}{finding.message.partition('. ')[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["lm", "lm-10x"], help=f"any of {', '.join(CASES)}")
    names = parser.parse_args().cases
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print(f"{'':10}{'live step (s)':>12}{'check (s)':>10}{'ratio':>8}{'peak (GB)':>11}  verdict")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()

"""A whole ResNet-50 fit with the guard's defaults against one without, and whether it passes parity.

    python -m benchmarks.resnet_fit --accelerator cuda --precisions tf32 16-mixed bf16-mixed
    python -m benchmarks.resnet_fit --image 64 --batch 16 --steps 30      # small enough for a CPU

Both fits keep Lightning's default ModelCheckpoint. Choose `--steps` so that an epoch takes 20 s or more.
"""

import argparse
import tempfile
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.saving import device_options
from lightning_devguard import DeviceGuard


def convolution(before, after, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        steps = convolution(before, width, 1), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()
        self.path = nn.Sequential(*steps, convolution(width, 4 * width, 1))
        self.skip = nn.Identity() if (before, stride) == (4 * width, 1) else convolution(before, 4 * width, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.skip(x)).relu()


class ResNet50(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers, before = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(blocks):
                layers.append(Bottleneck(before, width, 2 if index == 0 and width > 64 else 1))
                before = 4 * width
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)


class Stopwatch(pl.Callback):
    def __init__(self, on_trained):
        self.on_trained = on_trained

    def on_train_end(self, trainer, model):
        if model.on_gpu:
            torch.cuda.synchronize()
        self.trained = time.perf_counter()
        self.on_trained(self.trained - self.started)


def timed_fit(arguments, precision, *callbacks, on_trained=lambda seconds: None):
    """Seconds until the last epoch has ended, which `on_trained` gets at once, and from there until `fit` returns."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    labels = [torch.randint(10, (arguments.batch,)) for _ in range(4)]
    pool = [(torch.randn(len(y), 3, arguments.image, arguments.image) + y.view(-1, 1, 1, 1) / 5, y) for y in labels]
    train, val = (
        DataLoader([pool[i % 4] for i in range(n)], None) for n in (arguments.steps, arguments.steps // 8 + 1)
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            **device_options(arguments.accelerator),
            precision="32-true" if precision == "tf32" else precision,
            max_epochs=arguments.epochs,
            callbacks=[watch := Stopwatch(on_trained), *callbacks],
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        model, watch.started = ResNet50(), time.perf_counter()
        trainer.fit(model, train, val)
        return watch.trained - watch.started, time.perf_counter() - watch.trained


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["32-true"])
    for name, default in (("image", 224), ("batch", 64), ("steps", 600), ("epochs", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.accelerator == "cuda" and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    lines = [f"{'precision':12}{'stock (s)':>10}{'guard (s)':>10}{'ratio':>7}{'wait (s)':>10}  verdicts"]
    for precision in arguments.precisions:
        timed_fit(argparse.Namespace(**vars(arguments) | {"steps": 2, "epochs": 1}), precision)  # warm up
        (stock, _), (guarded, wait) = (
            timed_fit(arguments, precision),
            timed_fit(arguments, precision, guard := DeviceGuard()),
        )
        verdicts = " ".join(report.verdict for report in guard.reports)
        lines.append(f"{precision:12}{stock:10.1f}{guarded:10.1f}{guarded / stock:7.3f}{wait:10.1f}  {verdicts}")
    print(torch.cuda.get_device_name() if arguments.accelerator == "cuda" else "CPU", *lines, sep="\n")


if __name__ == "__main__":
    main()

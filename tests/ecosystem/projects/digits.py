"""Fine-tune all of a pretrained DINOv2 on scikit-learn's handwritten digits."""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from transformers import AutoModelForImageClassification

from tests.toys import loader

NAME = "facebook/dinov2-small"
CULPRIT = "pixel_statistics"


def loaders():
    digits = load_digits()
    images = torch.from_numpy(digits.images[:56]).float()[:, None] / 16
    images = functional.interpolate(images, size=28, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.from_numpy(digits.target[:56]).long()
    return loader(images[:32], labels[:32], batch_size=8, shuffle=True), loader(images[32:], labels[32:], batch_size=8)


class Healthy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForImageClassification.from_pretrained(NAME, num_labels=10).train()
        self.pixel_statistics = torch.tensor([0.45, 0.225])

    def forward(self, images):
        mean, deviation = self.pixel_statistics
        return self.network(pixel_values=(images - mean) / deviation).logits

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        scores = self(batch[0])
        self.log("val_loss", functional.cross_entropy(scores, batch[1]))
        self.log("val_acc", (scores.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-5)


class Faulty(Healthy):
    def on_fit_start(self):
        images = loaders()[0].dataset.tensors[0]
        self.pixel_statistics = torch.stack([images.mean(), images.std()])

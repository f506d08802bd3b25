"""Three pretrained networks, real inputs for each, and a LightningModule that puts one through a guarded fit."""

import inspect
import json

import lightning.pytorch as pl
import timm
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

from lightning_devguard import DeviceGuard

RESNET, DINO, GPT = "ResNet-18", "DINOv2", "DistilGPT-2"
_TOKENS = 64


def build(name, **settings):
    if name == RESNET:
        return timm.create_model("resnet18.a1_in1k", pretrained=True, **settings).eval()
    if name == DINO:
        return transformers.AutoModel.from_pretrained("facebook/dinov2-small", **settings).eval()
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings).eval()


def real_samples(name):
    """Two photographs, or two passages of English from Python's own documentation strings."""
    if name == GPT:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        texts = [" ".join(module.__doc__.split()) for module in (json, inspect)]
        return torch.tensor([tokenizer(text)["input_ids"][:_TOKENS] for text in texts])
    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    photos = torch.nn.functional.interpolate(photos, (224, 224), mode="bilinear", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((photos - mean) / std).contiguous()


def main_output(network, samples):
    output = network(samples)
    return output if isinstance(output, torch.Tensor) else output[0]


class Frozen(pl.LightningModule):
    """Its learning rate is zero, so any release of a library can build the file's weights by itself."""

    def __init__(self, name):
        super().__init__()
        self.save_hyperparameters()
        self.network = build(name)

    def training_step(self, batch, batch_idx):
        return main_output(self.network, batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(name, folder):
    """Leave a checked file in `folder`, and beside it the network's real outputs."""
    samples = real_samples(name)
    model = Frozen(name)
    guard = DeviceGuard(folder, on_divergence="raise", on_unverified="raise")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, enable_model_summary=False, callbacks=[guard], **quiet
    )
    trainer.fit(model, DataLoader(samples[:1]), DataLoader(samples, 2))
    with torch.no_grad():
        torch.save(main_output(model.network.eval(), samples), f"{folder}/real_outputs.pt")

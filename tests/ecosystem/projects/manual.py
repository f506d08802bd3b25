"""Fine-tune a pretrained DistilGPT2 with LoRA on a page of Python's manual."""

from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.toys import loader

NAME = "distilbert/distilgpt2"
CULPRIT = "scaling"


def loaders():
    """The validation's scores come to 77 MB in float32, which is more than the guard may keep."""
    text = " ".join(topics["assignment"].split())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, truncation=True, max_length=20 * 33).input_ids
    rows = torch.tensor(tokens).view(20, 33)
    inputs, targets = rows[:, :-1], rows[:, 1:]
    return loader(inputs[:8], targets[:8], batch_size=2, shuffle=True), loader(inputs[8:], targets[8:], batch_size=4)


class Healthy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
        self.network = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora).train()

    def forward(self, tokens):
        return self.network(input_ids=tokens).logits

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def validation_step(self, batch, batch_idx):
        scores, targets = self(batch[0]).flatten(0, 1), batch[1].flatten()
        self.log("val_loss", functional.cross_entropy(scores, targets))
        self.log("val_acc", (scores.argmax(1) == targets).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 2e-3)


class Faulty(Healthy):
    def on_train_epoch_start(self):
        for layer in self.modules():
            if isinstance(layer, LoraLayer):
                layer.scale_layer(2)

"""Fine-tune a pretrained Hugging Face encoder on `BatchEncoding` batches from a DataModule."""

import itertools

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

from tests.toys import make_trainer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = {"dull": 0, "great": 1, "a waste of time": 0, "well worth the money": 1}
SUBJECTS = ("film", "book", "second act", "meal", "concert", "guided tour")


class Reviews(pl.LightningDataModule):
    def __init__(self, name=NAME, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def setup(self, stage):
        pairs = itertools.product(SUBJECTS, WORDS)
        rows = [{**self.tokenizer(f"The {what} was {word}."), "labels": WORDS[word]} for what, word in pairs]
        self.rows = {"train": rows[:16], "val": rows[12:]}

    def loader(self, split):
        collate = DataCollatorWithPadding(self.tokenizer)
        return DataLoader(self.rows[split], self.hparams.batch_size, shuffle=split == "train", collate_fn=collate)

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")


def pretrained(name=NAME):
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()


class Steps(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(2)

    def forward(self, **inputs):
        return self.encoder(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def validation_step(self, batch, batch_idx):
        output = self(**batch)
        self.accuracy(output.logits, batch["labels"])
        self.log_dict({"val_loss": output.loss, "val_acc": self.accuracy}, batch_size=len(output.logits))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4)
        schedule = get_linear_schedule_with_warmup(optimizer, 1, 10)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Sentiment(Steps):
    def __init__(self, name=NAME):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = pretrained(name)


def train(callbacks, epochs=2, resume_from=None, build=Sentiment, **options):
    model = build()
    make_trainer(*callbacks, max_epochs=epochs, **options).fit(model, Reviews(), ckpt_path=resume_from)
    return model


def load(path):
    return Sentiment.load_from_checkpoint(path)

"""Fine-tune a pretrained transformer. Needs `pip install transformers`, and downloads 90 MB once."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from lightning_devguard import DeviceGuard

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PRAISE = {"wonderful": 1, "superb": 1, "delightful": 1, "dreadful": 0, "boring": 0, "awful": 0}
tokenizer = AutoTokenizer.from_pretrained(NAME)


def collate(reviews: list[tuple[str, int]]) -> BatchEncoding:
    batch = tokenizer([text for text, _ in reviews], padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor([label for _, label in reviews])
    return batch


def reviews_of(*things: str) -> DataLoader:
    reviews = [(f"The {thing} was {word}.", label) for thing in things for word, label in PRAISE.items()]
    return DataLoader(reviews, batch_size=6, collate_fn=collate)


class Sentiment(pl.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()

    def training_step(self, batch: BatchEncoding) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: BatchEncoding) -> None:
        hits = self.model(**batch).logits.argmax(1) == batch["labels"]
        self.log("val_acc", hits.float().mean(), batch_size=len(hits))

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 1e-4)


guard = DeviceGuard()
trainer = pl.Trainer(callbacks=[guard], max_epochs=2, devices=1)
trainer.fit(Sentiment(NAME), reviews_of("film", "book", "meal", "song"), reviews_of("play", "trip"))
print(guard.reports[-1])

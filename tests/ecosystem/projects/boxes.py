"""Find bright rectangles with torchvision's Faster R-CNN: lists of images of unequal size, scored by COCO's mAP."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

from tests.toys import make_trainer


def pictures(count, seed):
    generator = torch.Generator().manual_seed(seed)

    def picture(index):
        image = torch.rand(3, 64, 64 + 8 * (index % 3), generator=generator) / 4
        left, top = torch.randint(24, (2,), generator=generator).tolist()
        image[index % 2, top : top + 32, left : left + 32] += 0.7
        box = torch.tensor([[left, top, left + 32, top + 32]], dtype=torch.float32)
        return image, {"boxes": box, "labels": torch.tensor([1 + index % 2])}

    return [picture(index) for index in range(count)]


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


class Detector(pl.LightningModule):
    def __init__(self, classes=3):
        super().__init__()
        self.save_hyperparameters()
        self.network = fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None,
            num_classes=classes,
            min_size=64,
            max_size=96,
            box_batch_size_per_image=16,
            rpn_post_nms_top_n_test=20,
        )
        self.scores = MeanAveragePrecision()

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, batch_idx):
        return sum(self.network(*batch).values())

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_map", self.scores.compute()["map"])
        self.scores.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.005, momentum=0.9)


def train(callbacks, epochs=2, resume_from=None, **options):
    model, trainer = Detector(), make_trainer(*callbacks, max_epochs=epochs, **options)
    training = DataLoader(pictures(24, 0), 4, shuffle=True, collate_fn=as_lists)
    trainer.fit(model, training, DataLoader(pictures(6, 1), 3, collate_fn=as_lists), ckpt_path=resume_from)
    return model


def load(path):
    return Detector.load_from_checkpoint(path)

"""The main job on real networks and real data: the run is unchanged, passes, and survives a SIGTERM bit for bit."""

import random
import shutil

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_devguard import DeviceGuard, latest_checkpoint
from tests.resume.stops import Kill
from tests.toys import make_trainer, problems

pytestmark = pytest.mark.ecosystem


class Digits(Dataset):
    def __init__(self, rows, transform):
        digits = pytest.importorskip("sklearn.datasets").load_digits()
        images = torch.from_numpy(digits.images[rows]).float()[:, None] / 16
        self.images = functional.interpolate(images, size=40, mode="bilinear").repeat(1, 3, 1, 1)
        self.labels = torch.from_numpy(digits.target[rows]).long()
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


class ImageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        timm = pytest.importorskip("timm")
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10, drop_rate=0.1)

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-2, momentum=0.9)


def images():
    transforms = pytest.importorskip("torchvision.transforms.v2")
    augment = transforms.Compose([transforms.RandomResizedCrop(32, (0.6, 1.0)), transforms.ColorJitter(0.3, 0.3)])
    train = DataLoader(Digits(slice(0, 48), augment), 8, shuffle=True, num_workers=2)
    return ImageModel(), train, DataLoader(Digits(slice(48, 64), transforms.CenterCrop(32)), 8)


class Shuffled(IterableDataset):
    """Samples through a shuffle buffer, as a streamed corpus gives them."""

    def __init__(self, samples):
        self.samples = samples
        self.rng = random.Random(0)

    def __iter__(self):
        buffer = []
        for index in range(12):
            buffer.append(self.samples[index % len(self.samples)])
            if len(buffer) > 3:
                yield buffer.pop(self.rng.randrange(len(buffer)))
        yield from buffer


def text():
    pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from tests.ecosystem.projects import manual

    train, validation = manual.loaders()
    return manual.Healthy(), DataLoader(Shuffled(train.dataset), 2, collate_fn=train.collate_fn), validation


@pytest.mark.parametrize("job", [images, text])
def test_the_run_is_unchanged_and_resumes_exactly(job):
    def fit(*callbacks, seed=0, ckpt_path=None):
        pl.seed_everything(seed, verbose=False)
        model, *loaders = job()
        make_trainer(*callbacks, max_epochs=2, num_sanity_val_steps=1).fit(model, *loaders, ckpt_path=ckpt_path)
        return model.state_dict()

    unguarded = fit()
    torch.testing.assert_close(fit(whole := DeviceGuard("whole")), unguarded, rtol=0, atol=0)
    with pytest.raises(SIGTERMException):
        fit(DeviceGuard("parts"), Kill(9))
    path = latest_checkpoint("parts")
    assert path.endswith("epoch=1-step=9.ckpt")
    torch.testing.assert_close(fit(resumed := DeviceGuard("parts"), seed=1, ckpt_path=path), unguarded, rtol=0, atol=0)
    assert [report.verdict for report in (*whole.reports, *resumed.reports)] == ["pass"] * 3
    assert problems(whole.findings + resumed.findings) == []
    for folder in ("whole", "parts"):
        shutil.rmtree(folder)  # pytest would keep gigabytes of checkpoints

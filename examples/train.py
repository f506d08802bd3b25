"""A LightningCLI script for the files in `configs/`. Needs `pip install "jsonargparse[signatures]"`.

python examples/train.py fit --config configs/default.yaml
python examples/train.py fit --trainer.max_epochs=3 --trainer.callbacks+=lightning_devguard.DeviceGuard
"""

from lightning.pytorch.cli import LightningCLI
from toy import Classifier, Clusters

if __name__ == "__main__":
    LightningCLI(Classifier, Clusters)

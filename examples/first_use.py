"""Add the guard to a Trainer, and change nothing else. Afterwards: tensorboard --logdir lightning_logs"""

import lightning.pytorch as pl
from toy import Classifier, loaders

from lightning_devguard import DeviceGuard

guard = DeviceGuard()
pl.Trainer(callbacks=[guard], max_epochs=3, devices=1).fit(Classifier(), *loaders())
print(guard.reports[-1])

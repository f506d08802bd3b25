"""Train on an accelerator, then go on where there is only a CPU, in another precision."""

import lightning.pytorch as pl
from toy import Classifier, loaders

from lightning_devguard import DeviceGuard, latest_checkpoint, rehearsal

# rehearsal() is your GPU if you have one, and a simulated one if not.
pl.Trainer(callbacks=[DeviceGuard("run")], max_epochs=2, **rehearsal()).fit(Classifier(), *loaders())

# On the other machine, with the folder "run" copied over:
trainer = pl.Trainer(callbacks=[DeviceGuard("run")], max_epochs=4, accelerator="cpu", precision="bf16-mixed")
trainer.fit(Classifier(), *loaders(), ckpt_path=latest_checkpoint("run"))
print(f"Finished on the CPU at step {trainer.global_step}")

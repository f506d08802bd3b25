"""A job for a machine that may be taken away. The same command starts it, resumes it and finishes it.

python examples/preemptible.py runs/unbroken
timeout 20 python examples/preemptible.py runs/preempted    # sends SIGTERM; repeat it until the job finishes

Both end with the same checksum.
"""

import argparse
import zlib

import lightning.pytorch as pl
from torch.nn.utils import parameters_to_vector
from toy import Classifier, loaders

from lightning_devguard import DeviceGuard, latest_checkpoint

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="on a disk that outlives the machine, and for this job alone")
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    model = Classifier()
    trainer = pl.Trainer(
        default_root_dir=arguments.folder,
        callbacks=[DeviceGuard(f"{arguments.folder}/portable", every_n_epochs=0, every_n_train_steps=2_000)],
        max_steps=arguments.steps,
        val_check_interval=2_000,
        check_val_every_n_epoch=None,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    # On SIGTERM, fit saves and exits. At the first start, latest_checkpoint returns None.
    trainer.fit(model, *loaders(), ckpt_path=latest_checkpoint(arguments.folder))
    checksum = zlib.crc32(parameters_to_vector(model.parameters()).detach().cpu().numpy().tobytes())
    print(f"Finished at step {trainer.global_step}. Checksum of the weights: {checksum:08x}")

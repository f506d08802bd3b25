"""A darts model. It is on `pytorch_lightning`, builds its own Trainer, and copies and pickles its callbacks."""

import shutil

import numpy as np
from darts import TimeSeries
from darts.models import TCNModel
from torchmetrics import MeanAbsoluteError

FOLDER = "darts_logs"
# darts takes the model's precision from the data, which is float64 unless one says otherwise.
WAVE = TimeSeries.from_values(np.sin(np.arange(160) / 4))


def forecaster(callbacks, epochs=2, **options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    if "strategy" in options:  # darts saves these arguments, and refuses to load a subclass of str
        options["strategy"] = str(options["strategy"])
    return TCNModel(
        12,
        4,
        n_epochs=epochs,
        random_state=0,
        torch_metrics=MeanAbsoluteError(),
        model_name="wave",
        work_dir=FOLDER,
        save_checkpoints=True,
        force_reset=True,
        pl_trainer_kwargs={"callbacks": list(callbacks), **quiet, **options},
    )


def fit(model, wave=WAVE):
    return model.fit(wave[:110], val_series=wave[110:])


def train(callbacks, epochs=2, resume_from=None, **options):
    if resume_from is None:
        wave = WAVE.astype(np.float32) if options else WAVE
        return fit(forecaster(callbacks, epochs, **options), wave).model
    model = restore(resume_from)
    model.trainer_params["callbacks"] += callbacks
    model.n_epochs = epochs
    return fit(model).model


def restore(path):
    """darts reads checkpoints from its own folder only."""
    shutil.copy(path, f"{FOLDER}/wave/checkpoints/portable.ckpt")
    return TCNModel.load_from_checkpoint("wave", FOLDER, file_name="portable.ckpt")


def load(path):
    return restore(path).model

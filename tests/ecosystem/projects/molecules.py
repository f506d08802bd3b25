"""chemprop's message-passing network, with scaled targets."""

import numpy as np
from chemprop import data, models, nn

from tests.toys import make_trainer

SMILES = ["C" * length + end for length in range(1, 7) for end in ("O", "N", "Cl", "C(=O)O", "c1ccccc1", "C#N")]


def dataset(smiles):
    return data.MoleculeDataset([data.MoleculeDatapoint.from_smi(s, np.array([len(s) / 2])) for s in smiles])


def train(callbacks, epochs=2, resume_from=None, **options):
    training, validation = dataset(SMILES[:24]), dataset(SMILES[24:])
    scaler = training.normalize_targets()
    validation.normalize_targets(scaler)
    head = nn.RegressionFFN(input_dim=32, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
    metrics = [nn.metrics.RMSE(), nn.metrics.MAE(), nn.metrics.R2Score()]
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, batch_norm=True, metrics=metrics)
    loaders = data.build_dataloader(training, 8), data.build_dataloader(validation, 6, shuffle=False)
    trainer = make_trainer(*callbacks, max_epochs=epochs, **options)
    trainer.fit(model, *loaders, ckpt_path=resume_from, weights_only=False)
    return model


def load(path):
    return models.MPNN.load_from_checkpoint(path)

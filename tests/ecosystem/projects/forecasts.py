"""pytorch-forecasting's Temporal Fusion Transformer."""

from pytorch_forecasting import GroupNormalizer, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data

from tests.toys import make_trainer


def datasets():
    table = generate_ar_data(seasonality=4.0, timesteps=40, n_series=4, seed=1).astype({"series": str})
    training = TimeSeriesDataSet(
        table[table.time_idx < 32],
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        min_encoder_length=8,
        max_encoder_length=12,
        max_prediction_length=4,
        static_categoricals=["series"],
        time_varying_known_reals=["time_idx"],
        time_varying_unknown_reals=["value"],
        target_normalizer=GroupNormalizer(groups=["series"]),
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    return training, TimeSeriesDataSet.from_dataset(training, table, min_prediction_idx=32, stop_randomization=True)


def train(callbacks, epochs=2, resume_from=None, **options):
    training, validation = datasets()
    model = TemporalFusionTransformer.from_dataset(training, hidden_size=8, loss=QuantileLoss(), learning_rate=0.03)
    loaders = training.to_dataloader(batch_size=32), validation.to_dataloader(train=False, batch_size=16)
    trainer = make_trainer(*callbacks, max_epochs=epochs, gradient_clip_val=0.1, **({"logger": True} | options))
    trainer.fit(model, *loaders, ckpt_path=resume_from, weights_only=False)
    return model


def load(path):
    return TemporalFusionTransformer.load_from_checkpoint(path, weights_only=False)

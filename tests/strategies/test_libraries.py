"""Public Lightning libraries, unedited, under both names. They need `pip install -e ".[libraries]"`.

Each job fits, validates, predicts, and saves and reloads in the library's own way. It returns the predictions of the
trained model and of the reloaded one.
"""

import os
import warnings

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist

import lightning_lockstep as lockstep
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}


def series(length=120):
    import pandas as pd

    steps = np.arange(length)
    frames = [pd.DataFrame({"id": str(i), "step": steps, "y": np.sin(steps / 5 + i) + i}) for i in range(5)]
    return pd.concat(frames, ignore_index=True)


def pytorch_forecasting(name):
    from pytorch_forecasting import NHiTS, TimeSeriesDataSet

    lengths = {"max_encoder_length": 12, "max_prediction_length": 3, "time_varying_unknown_reals": ["y"]}
    training = TimeSeriesDataSet(series(), time_idx="step", target="y", group_ids=["id"], **lengths)
    validation = TimeSeriesDataSet.from_dataset(training, series(), predict=True).to_dataloader(False, 4)
    model = NHiTS.from_dataset(training, hidden_size=16, optimizer="adam")
    trainer = L.Trainer(strategy=name, devices=2, max_epochs=2, limit_train_batches=4, gradient_clip_val=0.1, **QUIET)
    trainer.fit(model, training.to_dataloader(True, 16), validation)
    trainer.validate(model, validation, verbose=False)
    reloaded = NHiTS.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=False)
    return [
        each.predict(validation, trainer_kwargs={"strategy": name, "devices": 2, **QUIET}) for each in (model, reloaded)
    ]


def neuralforecast(name):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    options = {"max_steps": 4, "val_check_steps": 2, "batch_size": 2, "windows_batch_size": 8, "devices": 2}
    forecaster = NeuralForecast([NHITS(3, 12, mlp_units=[[16, 16]] * 3, strategy=name, **options, **QUIET)], freq=1)
    forecaster.fit(series().rename(columns={"id": "unique_id", "step": "ds"}), val_size=6)
    forecaster.save(folder := "saved", overwrite=True)
    # Only rank 0 saves, and gets the others' shards as they begin to predict. Each rank forecasts its own series.
    forecasts = forecaster.predict(), NeuralForecast.load(folder).predict()
    return [each["NHITS"].dropna().to_numpy() for each in forecasts]


def darts(name):
    from darts import TimeSeries
    from darts.models import NBEATSModel
    from torchmetrics import MeanAbsoluteError

    values = [TimeSeries.from_values(np.sin(np.arange(61, dtype="float32") / 5 + i)) for i in range(4)]
    options = {"torch_metrics": MeanAbsoluteError(), "pl_trainer_kwargs": {"strategy": name, "devices": 2, **QUIET}}
    model = NBEATSModel(12, 3, num_stacks=2, layer_widths=16, n_epochs=2, **options)
    model.fit(values, val_series=values[:1])
    model.save("saved.pt")
    dist.barrier()
    reloaded = NBEATSModel.load("saved.pt", trusted=True)
    return [np.stack([part.values() for part in each.predict(3, values)]) for each in (model, reloaded)]


def chemprop(name):
    from chemprop import data, models, nn

    points = [data.MoleculeDatapoint.from_smi("C" * size + "O", [size / 10]) for size in range(1, 26)]
    training, validation = (
        data.build_dataloader(data.MoleculeDataset(points), 4, shuffle=mix) for mix in (True, False)
    )
    model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), nn.RegressionFFN(input_dim=16))
    trainer = L.Trainer(strategy=name, devices=2, max_epochs=3, **QUIET)
    trainer.fit(model, training, validation)
    trainer.validate(model, validation, verbose=False)
    if trainer.is_global_zero:
        models.save_model("saved.pt", model)
    trainer.strategy.barrier()
    trainers = (L.Trainer(strategy=name, devices=2, **QUIET) for _ in range(2))
    both = (model, models.load_model("saved.pt"))
    return [torch.cat(each.predict(net, validation)) for each, net in zip(trainers, both, strict=True)]


def pytorch_tabular(name):
    from pytorch_tabular import TabularModel, config
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    table = series(30)
    options = {"devices": 2, "accelerator": "cpu", "progress_bar": "none", "trainer_kwargs": {"strategy": name}}
    model = TabularModel(
        data_config=config.DataConfig(target=["y"], continuous_cols=["step"], categorical_cols=["id"]),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="16-8"),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(batch_size=16, max_epochs=2, **options),
    )
    model.fit(table[::2], table[1::2])
    model.evaluate(table[1::2], verbose=False)
    os.makedirs(folder := "saved", exist_ok=True)
    model.save_model(folder)
    dist.barrier()
    return [each.predict(table).to_numpy() for each in (model, TabularModel.load_model(folder))]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
@pytest.mark.parametrize("job", [pytorch_forecasting, neuralforecast, darts, chemprop, pytorch_tabular])
def test_it_trains_and_reloads(job, name):
    pytest.importorskip(job.__name__)

    def work():
        warnings.filterwarnings("error", "The numbers will differ")
        lockstep.register()
        L.seed_everything(0)
        return [torch.as_tensor(predictions) for predictions in job(name)]

    for trained, reloaded in run_ranks(2, work, init=False, limit=240):
        assert trained.numel() and trained.isfinite().all()
        torch.testing.assert_close(reloaded, trained)

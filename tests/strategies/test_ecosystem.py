"""Lightning's own callbacks, loggers, profilers, tuner and command line."""

import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere
from tests.support.ranks import in_process, launch, run_ranks
from tests.support.training import (
    Task,
    assert_like_one_process,
    dataset,
    fit,
    loader,
    make_trainer,
    seeded,
    sgd,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


class Finetuning(callbacks.BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze([task.net.stem, task.net.blocks[0]])

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([task.net.stem, task.net.blocks[0]], optimizer)


class Tuned(Task):
    def __init__(self):
        super().__init__()
        self.example_input_array, self.lr, self.batch_size = torch.ones(1, 4), 0.05, 2

    def train_dataloader(self):
        return DataLoader(dataset(), self.batch_size)

    def configure_optimizers(self):
        optimizer = sgd([parameter for parameter in self.parameters() if parameter.requires_grad])
        optimizer.param_groups[0]["lr"] = self.lr
        return optimizer


@pytest.mark.sample(1)
@everywhere
@both
def test_callbacks_and_loggers(kind):
    def work():
        def run(epochs, **arguments):
            task = seeded(Tuned)
            saver = callbacks.ModelCheckpoint(".", monitor="loss", save_last=True)
            used = [saver, Finetuning(), callbacks.LearningRateMonitor(), callbacks.EarlyStopping("loss", patience=9)]
            logs = [loggers.CSVLogger("csv", version=0), loggers.TensorBoardLogger("board", version=0)]
            options = {"enable_checkpointing": True, "enable_model_summary": True, "log_every_n_steps": 1}
            trainer = make_trainer(kind, max_epochs=epochs, callbacks=used, logger=logs, **options)
            trainer.fit(task, loader(12), loader(7), **arguments)
            return task, trainer

        run(2)
        task, trainer = run(3, ckpt_path="last")
        assert "lr-SGD/pg2" in Path("csv/lightning_logs/version_0/metrics.csv").read_text()
        assert list(Path("board").rglob("events.*"))
        summary = ModelSummary(task, max_depth=3)
        best = trainer.validate(task, loader(7), ckpt_path="best", verbose=False)
        return weights(task), best, summary.total_parameters, summary.param_nums

    assert_like_one_process(2, work)


@pytest.mark.sample(1)
@both
def test_profilers(kind):
    def work():
        for profiler in ("simple", "advanced", "pytorch"):
            fit(kind, profiler=profiler)

    outcomes = launch(2, work)
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert outcomes[0].output.count("FIT Profiler Report") == 3


@pytest.mark.sample(1)
@everywhere
@both
def test_the_tuner_finds_one_learning_rate_and_restores_the_weights(kind):
    def work():
        task, trainer = seeded(Tuned), make_trainer(kind)
        Tuner(trainer).lr_find(task, loader(), num_training=20, min_lr=1e-3, early_stop_threshold=2)
        torch.manual_seed(0)
        torch.testing.assert_close(weights(task), dict(Tuned().state_dict()))
        trainer.fit(task, loader(12))
        with pytest.raises(ValueError, match="not supported with distributed"):
            Tuner(trainer).scale_batch_size(task)
        return task.lr, weights(task)

    torch.testing.assert_close(*run_ranks(2, work), atol=0, rtol=0)


CONFIGS = {
    "ddp": """
trainer:
  strategy:
    class_path: lightning_lockstep.DDPStrategy
    init_args:
      timeout: "0:05:00"
      compression: {class_path: lightning_lockstep.PowerSGD, init_args: {rank: 3}}
      safeguards: {warn_after: 7}
      bucket_cap_mb: 2
    dict_kwargs: {init_sync: true}
""",
    "fsdp": """
trainer:
  strategy:
    class_path: lightning_lockstep.FSDPStrategy
    init_args:
      timeout: "0:05:00"
      sharding_strategy: hybrid_shard
      device_mesh: [1, 1]
      auto_wrap_policy: tests.support.training.is_block
      activation_checkpointing_policy: [tests.support.training.Block]
      mixed_precision: {param_dtype: bfloat16}
      compression: fp16
      reshard_after_forward: node
      weight_compression: int8
      compile_units: {backend: eager}
      safeguards: {warn_after: 7}
""",
}


@both
def test_options_come_from_yaml_and_the_command_line_and_survive_print_config(kind):
    def work():
        sys.argv[1:] = []
        Path("given.yaml").write_text(CONFIGS[kind])
        arguments = ["--config=given.yaml", "--trainer.strategy.async_save=true", "--trainer.accelerator=cpu"]
        with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exit:
            LightningCLI(Tuned, run=False, args=[*arguments, "--print_config"])
        assert exit.value.code == 0
        Path("printed.yaml").write_text(printed.getvalue())
        cli = LightningCLI(Tuned, run=False, args=["--config=printed.yaml", "--trainer.fast_dev_run=true"])
        strategy = cli.trainer.strategy
        assert (
            strategy._timeout.seconds,
            strategy._run.options.safeguards.warn_after,
            strategy._run.options.async_save,
        ) == (300, 7, True)
        cli.trainer.fit(cli.model)
        if kind == "ddp":
            assert (strategy._run.options.compression.rank, strategy._ddp_kwargs) == (
                3,
                {"bucket_cap_mb": 2, "init_sync": True},
            )
        else:
            assert len(lockstep.sharded_modules(cli.model)) == 3
            given = {"reshard_after_forward": "node", "weight_compression": "int8"}
            assert strategy.kwargs.items() >= given.items() and strategy.kwargs["compile_units"] == {"backend": "eager"}
            assert cli.model(torch.ones(1, 4)).dtype == torch.bfloat16

    in_process(work)

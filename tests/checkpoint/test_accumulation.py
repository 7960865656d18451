"""A checkpoint from inside a gradient accumulation, or from inside a step, resumes with nothing lost or done twice."""

import contextlib
import os
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, OnExceptionCheckpoint
from torch import nn

import lightning_lockstep as lockstep
from lightning_lockstep.checkpoint.state import gradients
from tests.checkpoint.test_exact import assert_identical
from tests.support.oracles import oracle
from tests.support.platforms import everywhere
from tests.support.ranks import rank, run_ranks
from tests.support.training import Net, Task, loader, make_fabric, make_trainer, seeded, sgd, weights

GRADIENTS = "lockstep_gradients"


@contextlib.contextmanager
def without_notice():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The checkpoint")
        yield


class Saves(L.Callback):
    """After each of these batches, counted over the whole run."""

    def __init__(self, *batches, folder="."):
        self.batches, self.folder = batches, folder

    def on_train_batch_end(self, trainer, *arguments):
        if (done := trainer.fit_loop.total_batch_idx + 1) in self.batches:
            trainer.save_checkpoint(f"{self.folder}/batch {done}")


class SavesAtOnce(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint("at once")


class Dropping(Task):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Dropout(0.2), Net(blocks=1)))

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


class Weighted(Task):
    def training_step(self, batch, batch_idx):
        kept = batch[2] % 5 <= batch_idx % 3
        errors = (self(batch[0]) - batch[1]).square().mean(1)
        return lockstep.weighted((errors * kept).sum() / kept.sum(), kept.sum())


class PartlyUsed(Task):
    """Only rank 0 uses one layer, and only in a window's first batch."""

    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.extra(batch[0]).mean() if batch_idx % 4 == rank() == 0 else 0)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        often, seldom = self.optimizers()
        self.manual_backward(self.loss(batch))
        for optimizer in (often, seldom) if batch_idx % 3 == 2 else (often,):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def configure_optimizers(self):
        return sgd(self.net.blocks.parameters()), sgd([*self.net.stem.parameters(), *self.net.head.parameters()])


def fit(kind, build, path=None, options=None, **arguments):
    task = seeded(build)
    arguments = {"max_epochs": 2, "accumulate_grad_batches": 4 if task.automatic_optimization else 1, **arguments}
    trainer = make_trainer(kind, options, **arguments)
    trainer.fit(task, loader(), ckpt_path=path)
    epoch_loop = trainer.fit_loop.epoch_loop
    return weights(task), trainer.global_step, epoch_loop.total_batch_idx, epoch_loop._batches_that_stepped


def _resumes_twice(kind, build, options, arguments):
    expected = fit(kind, build, None, options, callbacks=Saves(2, 4, 6), **arguments)
    assert GRADIENTS in lockstep.load_checkpoint("batch 2")
    assert GRADIENTS not in lockstep.load_checkpoint("batch 6")
    with without_notice():
        found = fit(kind, build, "batch 2", options, callbacks=[SavesAtOnce(), Saves(3)], **arguments)
        assert_identical(found, expected, "once")
        for path in ("at once", "batch 3"):
            assert_identical(fit(kind, build, path, options, **arguments), expected, path)


SHARDED = {"state_dict_type": "sharded"}
HELD_BACK = {"keep_gradients_sharded": False}
REPLICAS = {"sharding_strategy": "NO_SHARD"}


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("kind", "build", "options", "arguments"),
    [
        ("ddp", Weighted, SHARDED, {}),
        ("ddp", Dropping, {"gradient_as_bucket_view": True, "async_save": True}, {}),
        ("ddp", PartlyUsed, {}, {}),
        ("ddp", Manual, {}, {}),
        ("ddp", Task, {}, {"precision": "16-mixed"}),
        ("fsdp", Manual, SHARDED, {}),
        ("fsdp", PartlyUsed, {}, {}),
        ("fsdp", Dropping, HELD_BACK, {}),
        ("fsdp", Dropping, REPLICAS, {}),
        ("fsdp", Task, SHARDED, {"precision": "bf16-mixed"}),
        ("fsdp", Task, SHARDED | HELD_BACK, {"precision": "bf16-mixed"}),
        ("fsdp", Weighted, {}, {}),
    ],
)
def test_the_trainer_resumes_bit_for_bit(kind, build, options, arguments):
    run_ranks(2, _resumes_twice, kind, build, options, arguments, init=False)


def _leg(kind, path, folder, most_apart=8, options=None):
    gradients.MOST_RANKS_APART = most_apart
    return fit(kind, Task, path, options, callbacks=[] if folder is None else Saves(2, folder=folder))[0]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("saver", "options", "part", "loader_", "size", "most_apart"),
    [
        ("ddp", {}, "own", "fsdp", 3, 8),
        ("fsdp", HELD_BACK, "own", "ddp", 3, 8),
        ("fsdp", HELD_BACK, "own", "ddp", 2, 8),
        ("ddp", {}, "own", "fsdp", 2, 8),
        ("fsdp", HELD_BACK, "own", "fsdp", 2, 1),
        ("fsdp", REPLICAS, "of_replicas", "ddp", 2, 8),
        ("fsdp", REPLICAS, "of_replicas", "fsdp", 3, 8),
        ("fsdp", REPLICAS, "of_replicas", "fsdp", 2, 1),
    ],
)
def test_gradients_resume_in_another_layout(saver, options, part, loader_, size, most_apart, tmp_path):
    run_ranks(2, _leg, saver, None, tmp_path, most_apart, options, init=False)
    saved = lockstep.load_checkpoint(tmp_path / "batch 2")[GRADIENTS]["state_dict"]["parameters"]
    assert len(saved["net.head.weight"][part]) == min(2, most_apart)
    for found in run_ranks(size, _leg, loader_, tmp_path / "batch 2", None, init=False):
        torch.testing.assert_close(found, oracle(_leg, "ddp", None, None), atol=1e-5, rtol=0)


def _under_a_schedule(kind):
    def run(path, *callbacks):
        schedule = GradientAccumulationScheduler({0: 2, 1: 3})
        return fit(kind, Task, path, accumulate_grad_batches=1, max_epochs=3, callbacks=[schedule, *callbacks])

    expected = run(None, Saves(8))
    with without_notice():
        assert_identical(run("batch 8"), expected, "batch 8")


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_accumulation_schedule_holds_in_the_resumed_epoch(kind):
    run_ranks(2, _under_a_schedule, kind, init=False)


def _saves_no_step_twice():
    def saver(folder):
        return {"enable_checkpointing": True, "callbacks": ModelCheckpoint(folder, "{step}", **every_step)}

    every_step = {"every_n_train_steps": 1, "save_top_k": -1}
    fit("ddp", Task, **saver("first"))
    fit("ddp", Task, "first/step=1.ckpt", **saver("second"))
    return sorted(os.listdir("second"))


def test_model_checkpoint_does_not_save_the_resumed_step_again():
    assert run_ranks(1, _saves_no_step_twice, init=False) == [["step=2.ckpt", "step=3.ckpt", "step=4.ckpt"]]


HOOKS = ["on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]


class SavesInStep(L.Callback):
    def __init__(self):
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, hook))

    def save(self, trainer, hook):
        if trainer.fit_loop.total_batch_idx == 9:
            trainer.save_checkpoint(hook)


class SavesAfterUpdate(Dropping):
    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        if self.trainer.ckpt_path is None and self.trainer.fit_loop.total_batch_idx in (5, 9):
            self.trainer.save_checkpoint(f"updated {self.trainer.fit_loop.total_batch_idx}")


def _inside_a_step(kind):
    expected = fit(kind, SavesAfterUpdate, callbacks=SavesInStep())
    with without_notice():
        for path in (*HOOKS, "updated 5", "updated 9"):
            assert_identical(fit(kind, SavesAfterUpdate, path), expected, path)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_save_inside_a_step(kind):
    run_ranks(2, _inside_a_step, kind, init=False)


class Stops(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 1


class Raises(Dropping):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 2 and self.trainer.ckpt_path is None:
            raise ZeroDivisionError
        return loss


def _without_gradients(kind):
    expected = fit(kind, Task)
    trainer = make_trainer(kind, max_epochs=2, accumulate_grad_batches=4, callbacks=Stops())
    trainer.fit(seeded(Task), loader())
    trainer.save_checkpoint("stopped")
    assert_identical(fit(kind, Task, "stopped"), expected, "stopped")

    expected = fit(kind, Dropping)
    with pytest.raises(ZeroDivisionError):
        fit(kind, Raises, enable_checkpointing=True, callbacks=OnExceptionCheckpoint(".", "raised"))
    with without_notice():
        assert_identical(fit(kind, Raises, "raised.ckpt"), expected, "raised")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_a_save_that_lacks_the_gradients_goes_back_to_their_first_batch(kind):
    run_ranks(2, _without_gradients, kind, init=False)


def _fabric_loop(fabric, build, holds_back, path=None):
    task = seeded(build)
    model, optimizer = fabric.setup(task, sgd(task.parameters()))
    state = {"model": model, "optimizer": optimizer, "loader": fabric.setup_dataloaders(loader()), "done": 0}
    state["seen"] = []
    if path:
        assert fabric.load(path, state) == {}
    for batch in state["loader"]:
        index = state["done"]
        if index % 3 == 0:
            optimizer.zero_grad()
        with fabric.no_backward_sync(model, enabled=holds_back and index % 3 < 2):
            fabric.backward(model.training_step(batch, index))
        if index % 3 == 2:
            optimizer.step()
        state["done"] += 1
        state["seen"] += batch[2].tolist()
        if not path and state["done"] in (3, 5):
            fabric.save(f"batch {state['done']}", state)
    return weights(task), state["seen"]


def _fabric_resumes(kind, build, holds_back):
    fabric = make_fabric(kind)
    expected = _fabric_loop(fabric, build, holds_back)
    assert GRADIENTS not in lockstep.load_checkpoint("batch 3")
    assert_identical(_fabric_loop(fabric, build, holds_back, "batch 5"), expected, "batch 5")


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("holds_back", [True, False])
@pytest.mark.parametrize("build", [Task, Weighted])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_fabric_resumes_bit_for_bit(kind, build, holds_back):
    run_ranks(2, _fabric_resumes, kind, build, holds_back, init=False)


class Sparse(Task):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(36, 2, sparse=True)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def training_step(self, batch, batch_idx):
        return (self.scale * self(batch[0]) + self.table(batch[2]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def _only_the_mean(options):
    gradients.MOST_RANKS_APART = 2
    expected = fit("ddp", Sparse, None, options, callbacks=Saves(2))
    torch.testing.assert_close(fit("ddp", Sparse, "batch 2", options), expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SHARDED])
def test_many_ranks_save_the_mean_of_sparse_scalar_and_small_gradients(options):
    run_ranks(3, _only_the_mean, options, init=False)


def _raises_on_one_rank(folder):
    class RaisesAlone(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 2 and rank() == 0:
                raise ZeroDivisionError

    with pytest.raises((ZeroDivisionError, lockstep.LockstepError)):
        fit("ddp", Task, enable_checkpointing=True, callbacks=[RaisesAlone(), OnExceptionCheckpoint(folder, "raised")])


@pytest.mark.slow
def test_rank_0_saves_alone_inside_an_accumulation(tmp_path):
    run_ranks(2, _raises_on_one_rank, tmp_path, init=False)
    for found in run_ranks(2, _leg, "ddp", tmp_path / "raised.ckpt", None, init=False):
        torch.testing.assert_close(found, oracle(_leg, "ddp", None, None), atol=1e-5, rtol=0)

"""Uneven data, skipped steps and stops."""

import os
import signal
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import lightning_lockstep as lockstep
from tests.data.rows import Counting
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import launch, rank, run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    batches,
    dataset,
    fit,
    loader,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Batches(Stream):
    def __len__(self):
        return len(self.items)


@pytest.mark.sample(1)
@everywhere
@both
@pytest.mark.parametrize("source", [Batches, Stream])
def test_without_exact_training_all_ranks_stop_with_the_shortest_and_one_warns(kind, source):
    def work():
        task, count = seeded(Task), 5 if rank() == 1 or "RANK" not in os.environ else 8
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
        interval = 0.4 if source is Batches else 2
        trainer = make_trainer(
            kind,
            {"safeguards": lockstep.Safeguards(exact_training=False)},
            max_epochs=2,
            accumulate_grad_batches=2,
            val_check_interval=interval,
            callbacks=saver,
            enable_checkpointing=True,
        )
        trainer.fit(task, source(batches(48)[:count]), loader())
        assert sorted(os.listdir()) == ["step=2.ckpt", "step=4.ckpt", "step=6.ckpt"]
        return weights(task), trainer.callback_metrics["loss"]

    expected = oracle(work)
    outcomes = launch(3, work)
    for outcome in outcomes:
        assert outcome.error is None, outcome.error
        torch.testing.assert_close(outcome.value, expected, atol=1e-5, rtol=0)
    assert "".join(outcome.output for outcome in outcomes).count("Rank 1 ran out of training data after 5 batches") == 1


@pytest.mark.sample(1)
@everywhere
@both
@pytest.mark.parametrize("source", [Batches, Stream])
def test_a_rank_whose_data_ends_early_is_spare_until_the_others_has(kind, source):
    class Validating(Counting):
        def on_validation_batch_start(self, batch, batch_idx):
            self.validated_at = self.global_step

    def work():
        task, mine = Validating(), batches(24)[: (3, 1, 4)[rank()]]
        make_trainer(kind, max_epochs=2, accumulate_grad_batches=3).fit(task, source(mine), loader(6))
        assert task.validated_at == 4
        return [len(rows) for rows in task.steps.values()]

    assert run_ranks(3, work) == [[2, 2, 2, 0] * 2, [2, 0, 0, 0] * 2, [2, 2, 2, 2] * 2]


@everywhere
@both
def test_if_any_rank_skips_all_do(kind):
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            # On one rank of two: the first and the last batch of an accumulation, and a whole one.
            if any(sample in batch[2] for sample in (1, 19, 24, 31)):
                return None
            self.log("loss", loss, sync_dist=True)
            return loss

    def work():
        return fit(kind, Skipping), fit(kind, Skipping, accumulate_grad_batches=2)

    assert_like_one_process(2, work)


class SkippingEarly(Task):
    def training_step(self, batch, batch_idx):
        return None if 13 in batch[2] else self.loss(batch)


@everywhere
@both
def test_a_skip_before_the_forward_pass(kind):
    assert_like_one_process(2, fit, kind, SkippingEarly)


@everywhere
@both
def test_a_stop_a_signal_or_the_clock_of_one_rank_holds_for_all(kind):
    class Acting(L.Callback):
        def __init__(self, action):
            self.action = action

        def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
            if rank() == 1 and batch_idx == 2:
                self.action(trainer)

    def work():
        stopping = make_trainer(kind, callbacks=Acting(lambda trainer: setattr(trainer, "should_stop", True)))
        stopping.fit(Task(), loader())
        signalled = make_trainer(kind, callbacks=Acting(lambda _: os.kill(os.getpid(), signal.SIGTERM)))
        with pytest.raises(SIGTERMException):
            signalled.fit(Task(), loader())
        late = Acting(lambda trainer: setattr(trainer, "_last_val_time", time.monotonic() - 1e4))
        timed = make_trainer(kind, callbacks=late, val_check_interval="00:01:00:00", num_sanity_val_steps=0)
        timed.fit(Task(), loader(), loader())
        return stopping.global_step, signalled.global_step, "loss" in timed.callback_metrics

    assert run_ranks(2, work) == [(3, 3, True)] * 2


def test_one_rank_can_stop_at_the_end_of_an_epoch():
    class Stopping(Task):
        def on_train_epoch_end(self):
            self.trainer.should_stop = rank() == 1

    assert_like_one_process(2, lambda: fit("ddp", Stopping, max_epochs=1 + 2 * (world_size() > 1)))


@pytest.mark.parametrize(("hook", "step"), [("on_train_batch_start", 3), ("on_validation_batch_start", 6)])
def test_slurms_requeue_signal_saves_between_batches(tmp_path, hook, step):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (tmp_path / "scontrol").chmod(0o755)

    def send(self, batch, batch_idx):
        if (rank(), batch_idx) == (1, 2):
            os.kill(os.getpid(), signal.SIGUSR1)
        assert os.path.exists("hpc_ckpt_1.ckpt") == (batch_idx > 2)

    def work():
        slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0, "JOB_ID": 7}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()}, PATH=str(tmp_path))
        trainer = make_trainer("fsdp", plugins=SLURMEnvironment(), num_sanity_val_steps=0)
        trainer.fit(type("Signalled", (Task,), {hook: send})(), loader(), loader())
        with open("requeued") as command:
            return torch.load("hpc_ckpt_1.ckpt")["global_step"], command.read()

    assert run_ranks(2, work) == [(step, "requeue 7\n")] * 2


def test_a_loader_is_shuffled_only_if_it_says_so():
    class Batching(BatchSampler):
        pass

    class Recording(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen += batch[2].tolist()

    def work():
        in_order = []
        batched = DataLoader(dataset(), batch_sampler=Batching(RandomSampler(dataset()), 9, False))
        for data, keep_order in (
            (loader(), True),
            (DataLoader(dataset(), 9, True), True),
            (batched, True),
            (loader(), False),
        ):
            task = Recording()
            task.seen = []
            options = {"safeguards": lockstep.Safeguards(keep_order=keep_order)}
            make_trainer("ddp", options).fit(task, data)
            in_order.append(task.seen == sorted(task.seen))
        return in_order

    assert run_ranks(2, work) == [[True, False, False, False]] * 2


@on_cpu_and_native
@both
def test_training_without_safeguards_gives_the_same_weights(kind):
    def work():
        task = seeded(Task)
        make_trainer(kind, {"safeguards": lockstep.Safeguards.off()}).fit(task, DataLoader(dataset(), 36), loader())
        return weights(task)

    assert_like_one_process(2, work)


@both
def test_a_run_leaves_the_trainer_as_it_found_it(kind):
    def work():
        task, trainer = Task(), make_trainer(kind)
        loop = trainer.fit_loop.epoch_loop
        parts = [
            trainer.fit_loop,
            loop,
            loop.val_loop,
            loop.automatic_optimization,
            loop._results,
            trainer.predict_loop,
        ]
        parts += [
            trainer._logger_connector,
            trainer._data_connector,
            trainer._signal_connector,
            trainer.precision_plugin,
        ]
        before = [set(vars(part)) for part in parts]
        trainer.fit(task, loader(), loader())
        assert [set(vars(part)) for part in parts] == before
        assert not task.allow_zero_length_dataloader_with_multiple_devices

    run_ranks(2, work)

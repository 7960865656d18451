"""Gradients that accumulate over several batches. See Note [Accumulating in shards]."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.model import sharded_models
from tests.support.platforms import everywhere, on, on_every_transport
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    dataset,
    fit,
    is_reference,
    make_trainer,
    seeded,
    weights,
)

HYBRID = {"sharding_strategy": "HYBRID_SHARD"}


def fit_on_two_nodes(build, options, **arguments):
    """Seven batches, so that the last accumulation is a short one."""
    nodes = {"num_nodes": 2, "devices": 2} if world_size() > 1 else {}
    task = seeded(build)
    trainer = make_trainer("fsdp", options, **{"accumulate_grad_batches": 3, **nodes, **arguments})
    trainer.fit(task, DataLoader(dataset(28), batch_size=4 // world_size()))
    return task


class Watching(Task):
    """Notes what each batch sends and leaves behind."""

    def __init__(self):
        super().__init__()
        self.all_reduced, self.whole_gradients = [], []

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.strategy.comm_stats.reset()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.all_reduced.append(self.trainer.strategy.comm_stats.all_reduce.bytes)
        copies = [copy for model in sharded_models(self) for unit in model.units for copy in unit.weights.copies]
        self.whole_gradients.append(any(copy.grad is not None for copy in copies))


@everywhere
@pytest.mark.parametrize(
    ("options", "expected"), [({}, [False] * 6), ({"keep_gradients_sharded": False}, [True, True, False] * 2)]
)
def test_the_trainer_holds_whole_gradients_only_if_asked_to(options, expected):
    def work():
        task = Watching()
        fit("fsdp", lambda: task, options, accumulate_grad_batches=3)
        return task.whole_gradients

    assert run_ranks(2, work, init=False) == [expected] * 2


@on("cpu", "native")
def test_hybrid_shard_crosses_the_network_once_a_step():
    def work():
        return fit_on_two_nodes(Watching, HYBRID).all_reduced

    for sent in run_ranks(4, work, init=False, nodes=2):
        assert sent[2] > 0
        assert sent == [0, 0, sent[2]] * 2 + [sent[2]]


class SometimesUsed(Task):
    """One rank uses a unit and a parameter, in the first batch of one accumulation only."""

    def __init__(self):
        super().__init__()
        self.rare, self.scale = nn.ModuleList([nn.Sequential(nn.Linear(4, 2))]), nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        x, y, index = batch
        if (index == 13).any():
            y = y + (index == 13)[:, None] * self.scale * self.rare[0](x)
        return (self(x) - y).square().mean()


@on_every_transport
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("build", "options", "arguments"),
    [
        (SometimesUsed, {"auto_wrap_policy": {nn.Sequential}}, {"gradient_clip_val": 0.5}),
        (Task, {}, {}),
        (Task, {"cpu_offload": True}, {}),
        (Task, {}, {"precision": "64-true"}),
        (Task, {"keep_gradients_sharded": False}, {}),
    ],
)
def test_hybrid_shard_accumulates_like_one_process(build, options, arguments):
    assert_like_one_process(4, lambda: weights(fit_on_two_nodes(build, HYBRID | options, **arguments)), nodes=2)


@everywhere
@pytest.mark.sample(2)
@pytest.mark.parametrize("options", [{}, {"sharding_strategy": "NO_SHARD"}], ids=str)
def test_a_hook_sees_the_whole_batchs_gradients_inside_an_accumulation(options):
    class Clipping(SometimesUsed):
        def on_after_backward(self):
            if rank() == 0:
                norms.append(self.net.head.weight.grad.data.norm().cpu())
            if self.current_epoch:
                nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    def work():
        trained = fit("fsdp", Clipping, options, accumulate_grad_batches=2, max_epochs=2)
        return trained, norms if is_reference() else ParallelContext.current().control.broadcast("norms", norms)

    norms = []
    assert_like_one_process(2, work)


@everywhere
def test_replicas_accumulate_like_one_process_when_the_last_batch_is_skipped():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else self.loss(batch)

    assert_like_one_process(
        2, lambda: fit("fsdp", Skipping, {"sharding_strategy": "NO_SHARD"}, accumulate_grad_batches=3)
    )

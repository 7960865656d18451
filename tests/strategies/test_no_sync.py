"""Accumulating without traffic."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere
from tests.support.ranks import run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    batches,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def reductions(strategy):
    return strategy.comm_stats.all_reduce.bytes + strategy.comm_stats.reduce_scatter.bytes


@everywhere
@both
def test_no_sync_sends_nothing_nests_and_survives_an_exception(kind):
    def work():
        fabric = make_fabric(kind)
        model = fabric.setup(Net())

        def sends():
            before = reductions(fabric.strategy)
            fabric.backward(model(torch.ones(1, 4)).sum())
            return reductions(fabric.strategy) > before

        with fabric.no_backward_sync(model):
            assert not sends()
            with pytest.raises(KeyError), lockstep.no_sync(model):
                assert not sends()
                raise KeyError
            with fabric.no_backward_sync(model, enabled=False):
                assert not sends()
            assert not sends()
        assert sends()
        assert model.head.bias.grad.tolist() == [10, 10]  # five passes, each a sum over two samples
        with pytest.raises(KeyError), fabric.no_backward_sync(model):
            raise KeyError
        with fabric.no_backward_sync(model, enabled=False):
            assert sends()

    run_ranks(2, work)


@everywhere
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("ddp", {}, [0, 0, 1] * 2),
        ("fsdp", {}, [1] * 6),
        ("fsdp", {"keep_gradients_sharded": False}, [0, 0, 1] * 2),
        ("fsdp", {"sharding_strategy": "NO_SHARD"}, [0, 0, 1] * 2),
    ],
)
def test_the_batches_of_an_accumulation_with_which_the_trainer_sends(kind, options, expected):
    class Counting(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.before = reductions(self.trainer.strategy)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.sent.append(reductions(self.trainer.strategy) > self.before)

    def work():
        task = Counting()
        task.sent = []
        make_trainer(kind, options, accumulate_grad_batches=3).fit(task, loader())
        return task.sent

    assert run_ranks(2, work) == [expected] * 2


@everywhere
@both
def test_held_back_gradients_are_dropped_by_zero_grad_and_averaged_by_a_step(kind):
    def work():
        fabric, task = make_fabric(kind), seeded(Task)
        model, optimizer = fabric.setup(task, sgd(task.parameters()))
        for index, batch in enumerate(batches()):
            with fabric.no_backward_sync(model):
                fabric.backward(model.training_step(batch, index))
            if index % 2:
                optimizer.step()
            (optimizer if index % 3 else model).zero_grad()
        return weights(task)

    assert_like_one_process(2, work)


def test_the_sync_control_calls_no_sync_once_and_refuses_a_plain_module():
    control = lockstep.fabric.DDPStrategy()._backward_sync_control
    module = mock.MagicMock(spec=DistributedDataParallel)
    with control.no_backward_sync(module, False):
        module.no_sync.assert_not_called()
    for arguments in ((), (True,)):
        module.reset_mock()
        with control.no_backward_sync(module, *arguments):
            module.no_sync.assert_called_once()
    with pytest.raises(TypeError, match="is wrapped in `DistributedDataParallel`"):
        control.no_backward_sync(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="is sharded"):
        lockstep.fabric.FSDPStrategy()._backward_sync_control.no_backward_sync(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="DistributedDataParallel"), lockstep.no_sync(nn.Linear(1, 1)):
        pass

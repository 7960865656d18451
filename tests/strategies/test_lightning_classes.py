"""After `register()`, a program that builds Lightning's own strategy class is told so, or gets ours."""

import importlib
import warnings
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lightning_lockstep as lockstep
from lightning_lockstep.strategies.contract import NAMESPACES
from tests.support.ranks import run_ranks, world_size
from tests.support.training import (
    QUIET,
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    is_reference,
    loader,
    seeded,
    sgd,
    weights,
)

each_namespace = pytest.mark.parametrize("namespace", NAMESPACES.values(), ids=NAMESPACES)
each_class = pytest.mark.parametrize("name", ["DDPStrategy", "FSDPStrategy"])


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    yield
    lockstep.unregister()


@each_namespace
@each_class
def test_lightnings_class_warns_at_the_line_that_builds_it(namespace, name):
    theirs = namespace.find(f"strategies:{name}")
    lockstep.register()
    with pytest.warns(UserWarning, match=rf"not in use.*{name}.*register\(replace_classes=True\)") as caught:
        assert type(theirs()) is theirs
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        getattr(importlib.import_module(namespace.ours), name)()
        lockstep.unregister()
        theirs()


@each_namespace
@each_class
def test_replace_classes_gives_ours_with_the_arguments_and_the_registered_options(namespace, name):
    theirs = namespace.find(f"strategies:{name}")
    devices = [torch.device("cpu")] * 2
    lockstep.register(replace_classes=True, shared_memory=False, timeout=5)
    strategy = theirs(None, devices, timeout=timedelta(seconds=7))
    assert type(strategy) is getattr(importlib.import_module(namespace.ours), name)
    assert (strategy.parallel_devices, strategy._timeout) == (devices, timedelta(seconds=7))
    assert not strategy._run.options.shared_memory
    lockstep.unregister()
    assert type(theirs()) is theirs


def test_what_cannot_be_replaced_says_why():
    class Own(FSDPStrategy):
        pass

    lockstep.register(replace_classes=True)
    with pytest.warns(UserWarning, match=r"derive Own from lightning_lockstep\.fabric\.FSDPStrategy"):
        assert type(Own()) is Own
    with pytest.raises((TypeError, ValueError), match="replace_classes"):
        lockstep.register(replace_classes="no")


def shard_blocks(net, mesh):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh["data_parallel"])
    return net


def test_replaced_strategies_train_as_one_device_does():
    def work():
        lockstep.register(replace_classes=True)
        place = {"accelerator": "cpu", "devices": world_size()}
        task = seeded(Task)
        strategy = "auto" if is_reference() else L.pytorch.strategies.FSDPStrategy(auto_wrap_policy={Block})
        L.Trainer(strategy=strategy, max_epochs=1, **place, **QUIET).fit(task, loader())

        strategy = "auto" if is_reference() else ModelParallelStrategy(shard_blocks, world_size(), 1)
        fabric = L.Fabric(strategy=strategy, **place)
        fabric.launch()
        with fabric.init_module(empty_init=not is_reference()):
            net = seeded(Net)
        model = fabric.setup(net)
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        for inputs, targets, _ in batches():
            fabric.backward((model(inputs) - targets).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights(task), weights(net)

    assert_like_one_process(2, work)


def test_a_data_parallel_size_that_leaves_ranks_over_is_refused():
    def work():
        lockstep.register(replace_classes=True)
        fabric = L.Fabric(strategy=ModelParallelStrategy(shard_blocks, 3, 1), accelerator="cpu", devices=2)
        with pytest.raises(ValueError, match="data_parallel_size is 3, but the ranks make 2 groups of 1"):
            fabric.launch()

    run_ranks(2, work, init=False)

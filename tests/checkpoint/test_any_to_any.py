"""A checkpoint from any strategy, form and world size resumes under any other, and ends where one process does."""

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import lightning_lockstep as lockstep
from tests.checkpoint.helpers import FORMS
from tests.checkpoint.models import Awkward, TwoOptimizers, grouped_adamw
from tests.support.platforms import everywhere
from tests.support.ranks import in_process, rank, run_ranks
from tests.support.training import (
    QUIET,
    Block,
    Net,
    Task,
    batches,
    dataset,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

KINDS = ("ddp", "fsdp")
OURS = [f"{kind}-{form}" for kind in KINDS for form in FORMS]
STOCK = ["stock-ddp", "stock-full", "stock-sharded"]
SAMPLES = 18


class Grouped(Awkward):
    """Without what stock Lightning cannot shard."""

    def __init__(self):
        Task.__init__(self)
        self.reverse = False

    forward = Task.forward

    def configure_model(self):
        if self.device_mesh is not None and isinstance(self.trainer.strategy, ModelParallelStrategy):
            shard_by_hand(self.net, self.device_mesh)


def shard_by_hand(net, mesh):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh["data_parallel"])
    return net


def assert_all_close(results, expected_of):
    for result in results:
        for case, found in result.items():
            torch.testing.assert_close(found, expected_of(case), atol=1e-5, rtol=0, msg=lambda m, c=case: f"{c}: {m}")


def fit(trainer, task, path=None):
    trainer.fit(task, loader(SAMPLES), ckpt_path=path)
    return weights(task)


def _trainer_reference():
    return {build: fit(make_trainer("ddp", max_epochs=2), seeded(build)) for build in (Awkward, Grouped, TwoOptimizers)}


def _trainer_save(folder):
    for name in OURS:
        kind, form = name.split("-")
        # In the middle of the second epoch.
        callback = ModelCheckpoint(folder, name, every_n_train_steps=4)
        options = {"state_dict_type": form, "async_save": name in ("fsdp-full", "ddp-sharded")}
        fit(make_trainer(kind, options, max_epochs=2, callbacks=callback, enable_checkpointing=True), seeded(Awkward))
    trainer = make_trainer("fsdp", {"state_dict_type": "sharded"})
    fit(trainer, seeded(TwoOptimizers))
    trainer.save_checkpoint(folder / "two.ckpt")
    for name in STOCK:
        strategy = DDPStrategy() if name == "stock-ddp" else ModelParallelStrategy(2, 1, name == "stock-sharded")
        callback = ModelCheckpoint(folder, name)
        arguments = {**QUIET, "enable_checkpointing": True, "callbacks": callback}
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **arguments)
        torch.manual_seed(0)
        data = dataset(SAMPLES)
        trainer.fit(Grouped(), DataLoader(data, 3, sampler=DistributedSampler(data, 2, rank(), shuffle=False)))


def _model_for(name):
    return Awkward if name in OURS else TwoOptimizers if name == "two" else Grouped


def _trainer_resume(folder, cases):
    results = {}
    for name, kind in cases:
        torch.manual_seed(99)
        task = Awkward(reverse=True) if name in OURS else _model_for(name)()
        options = {"auto_wrap_policy": {Net}} if kind == "fsdp" else {}
        results[name, kind] = fit(make_trainer(kind, options, max_epochs=2), task, folder / f"{name}.ckpt")
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_ranks(2, _trainer_save, folder, init=False)
    return folder, in_process(_trainer_reference)


# Each checkpoint meets both strategies and both sizes; the slow cases complete the matrix.
HALVES = [(1, 0), (3, 1), pytest.param(1, 1, marks=pytest.mark.slow), pytest.param(3, 0, marks=pytest.mark.slow)]


def half_of(names, half):
    return [(name, KINDS[(index + half) % 2]) for index, name in enumerate(names)]


@everywhere
@pytest.mark.parametrize(("size", "half"), HALVES)
def test_trainer(saved, size, half):
    folder, expected = saved
    cases = half_of([*OURS, "two", *STOCK], half)
    results = run_ranks(size, _trainer_resume, folder, cases, init=False)
    assert_all_close(results, lambda case: expected[_model_for(case[0])])


def _stock_resumes(folder):
    torch.save(_load_distributed_checkpoint(folder / "fsdp-sharded.ckpt"), folder / "by-lightning.ckpt")
    loaded = Awkward.load_from_checkpoint(folder / "fsdp-full.ckpt")
    return weights(loaded), {
        name: fit(make_trainer("ddp", max_epochs=2), Awkward(), folder / f"{name}.ckpt")
        for name in ("ddp-full", "fsdp-full", "by-lightning")
    }


def _rest_of_the_epoch_from_its_start(folder):
    """What stock Lightning does in the middle of an epoch, from a checkpoint of its own."""
    callback = ModelCheckpoint(folder, "one-process", every_n_train_steps=4)
    fit(make_trainer("ddp", max_epochs=2, callbacks=callback, enable_checkpointing=True), seeded(Awkward))
    return fit(make_trainer("ddp", max_epochs=2), Awkward(), folder / "one-process.ckpt")


def test_stock_lightning_resumes_ours_as_it_does_its_own(saved):
    folder, _ = saved
    expected = in_process(_rest_of_the_epoch_from_its_start, folder)
    loaded, results = in_process(_stock_resumes, folder)
    assert_all_close([results], lambda case: expected)
    own = torch.load(folder / "one-process.ckpt")
    torch.testing.assert_close(loaded, dict(own["state_dict"]), atol=1e-5, rtol=0)
    for name in OURS:
        ours = lockstep.load_checkpoint(folder / f"{name}.ckpt", weights_only=True)
        assert list(ours) == [*own, "lockstep"] and list(ours["state_dict"]) == list(own["state_dict"])
        states = ours["optimizer_states"][0]["state"], own["optimizer_states"][0]["state"]
        torch.testing.assert_close(*states, atol=1e-5, rtol=0)


def _fabric_state(fabric, reverse=False, plain=False):
    if plain:
        model = fabric.setup_module(Net())
        return {"model": model, "optimizer": fabric.setup_optimizers(grouped_adamw(model)), "step": 0}
    task, critic = Awkward(), Net(blocks=1)
    model, optimizer = fabric.setup(task, grouped_adamw(task, reverse))
    critic, other = fabric.setup(critic, torch.optim.SGD(critic.parameters(), lr=0.05, momentum=0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "critic": critic, "other": other, "scheduler": scheduler, "step": 0}


def _fabric_train(fabric, state, until):
    models = [value for value in state.values() if isinstance(value, nn.Module)]
    for inputs, targets, _ in batches()[state["step"] : until]:
        for model in models:
            fabric.backward((model(inputs) - targets).square().mean())
        for key in ("optimizer", "other", "scheduler"):
            if key in state:
                state[key].step()
        for model in models:
            model.zero_grad()
        state["step"] += 1
    return models


def _fabric_reference():
    fabric, results = make_fabric("ddp"), {}
    for plain in (False, True):
        results[plain] = [weights(m) for m in _fabric_train(fabric, seeded(_fabric_state, fabric, plain=plain), 6)]
    return results


def _fabric_save(folder):
    for name in OURS:
        kind, form = name.split("-")
        fabric = make_fabric(kind, {"state_dict_type": form, "async_save": name in ("ddp-full", "fsdp-sharded")})
        state = seeded(_fabric_state, fabric)
        fabric.save(folder / f"{name}-start", state)
        assert not state["optimizer"].state
        _fabric_train(fabric, state, 3)
        fabric.save(folder / name, state)
    lockstep.checkpoint.wait_for_saves()
    for name in STOCK:
        parallel = FabricModelParallel(shard_by_hand, 2, 1, name == "stock-sharded")
        strategy = L.fabric.strategies.DDPStrategy() if name == "stock-ddp" else parallel
        fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=2)
        fabric.launch()
        torch.manual_seed(0)
        state = _fabric_state(fabric, plain=True)
        _fabric_train(fabric, state, 3)
        fabric.save(folder / name, state)


def _fabric_resume(folder, cases):
    results = {}
    for kind in KINDS:
        fabric = make_fabric(kind, {"auto_wrap_policy": {Block}} if kind == "fsdp" else {})
        for name in [name for name, its_kind in cases if its_kind == kind]:
            torch.manual_seed(99)
            state = _fabric_state(fabric, reverse=True, plain=name in STOCK)
            assert fabric.load(folder / name, state, weights_only=True) == {}
            results[name, kind] = [weights(model) for model in _fabric_train(fabric, state, 6)]
    return results


@pytest.fixture(scope="module")
def saved_by_fabric(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fabric")
    run_ranks(2, _fabric_save, folder, init=False)
    return folder, in_process(_fabric_reference)


@everywhere
@pytest.mark.parametrize(("size", "half"), HALVES)
def test_fabric(saved_by_fabric, size, half):
    folder, expected = saved_by_fabric
    cases = half_of([*OURS, "fsdp-sharded-start", *STOCK], half)
    assert_all_close(
        run_ranks(size, _fabric_resume, folder, cases, init=False), lambda case: expected[case[0] in STOCK]
    )

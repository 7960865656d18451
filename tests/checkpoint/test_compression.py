"""A compressor's state is each rank's own."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_lockstep as lockstep
from lightning_lockstep.checkpoint.pieces import piece_of
from lightning_lockstep.strategies.models import compressor_of
from tests.checkpoint.helpers import assert_same
from tests.checkpoint.test_fabric import step
from tests.support.platforms import everywhere
from tests.support.ranks import run_ranks
from tests.support.training import Task, loader, make_fabric, make_trainer, seeded, sgd, weights


def options(form="full", mesh=None):
    sharding = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": mesh} if mesh else {}
    return {"compression": lockstep.PowerSGD(rank=1, warmup_steps=1), "state_dict_type": form, **sharding}


class Watched(Task):
    def on_train_end(self):
        self.compressor = compressor_of(self.trainer.strategy.model)


def _trainer_resumes(kind, form, mesh):
    def run(path, **arguments):
        task = seeded(Watched)
        trainer = make_trainer(kind, options(form, mesh), max_epochs=2, **arguments)
        trainer.fit(task, loader(18), ckpt_path=path)
        return trainer, (weights(task), dict(sorted(task.compressor.residuals.items())))

    trainer, expected = run(None, enable_checkpointing=True, callbacks=ModelCheckpoint(".", "a", every_n_train_steps=4))
    trainer.save_checkpoint("after fit")
    assert any(residual.any() for residual in expected[1].values())
    assert lockstep.load_checkpoint("after fit")["lockstep_residuals"]["state_dict"].keys() == expected[1].keys()
    assert_same(run("a.ckpt")[1], expected)


@everywhere
@pytest.mark.parametrize(
    ("size", "kind", "form", "mesh"),
    [(2, "ddp", "full", None), pytest.param(4, "fsdp", "sharded", (2, 2), marks=pytest.mark.slow)],
)
def test_the_trainer_resumes_bit_for_bit(size, kind, form, mesh):
    run_ranks(size, _trainer_resumes, kind, form, mesh, init=False)


def _set_up(kind, form, mesh):
    fabric, task = make_fabric(kind, options(form, mesh)), seeded(Task)
    model, optimizer = fabric.setup(task, sgd(task.parameters()))
    return fabric, {"model": model, "optimizer": optimizer}


def _own_residuals(model):
    """Zero outside this rank's rows, so that the ranks' results add up to the sum over the replicas."""
    whole = {}
    for name, residual in compressor_of(model).residuals.items():
        shard = piece_of(model.module.get_parameter(name))
        whole[name] = torch.zeros(shard.shape)
        shard.box.view(whole[name]).copy_(residual)
    return whole


def _fabric_saves(path, kind, form, mesh):
    fabric, state = _set_up(kind, form, mesh)
    for _ in range(3):
        step(fabric, *state.values())
    fabric.save(path, state)
    saved = _own_residuals(state["model"])
    step(fabric, *state.values())
    expected = weights(state["model"])
    fabric, state = _set_up(kind, form, mesh)
    fabric.load(path, state)
    step(fabric, *state.values())
    assert_same(weights(state["model"]), expected)
    return saved


def _fabric_loads(path, layouts):
    found = []
    for kind, mesh in layouts:
        fabric, state = _set_up(kind, "full", mesh)
        fabric.load(path, state)
        found.append(_own_residuals(state["model"]))
        step(fabric, *state.values())
    return found


def total(ranks):
    return {name: sum(residuals.get(name, 0) for residuals in ranks) for name in ranks[0]}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("size", "saver", "new_size", "layouts"),
    [
        (2, ("ddp", "sharded", None), 4, [("ddp", None), ("fsdp", (2, 2))]),
        (4, ("fsdp", "full", (2, 2)), 3, [("ddp", None)]),
    ],
)
def test_another_layout_keeps_the_sum(tmp_path, size, saver, new_size, layouts):
    expected = total(run_ranks(size, _fabric_saves, tmp_path / "a", *saver, init=False))
    assert expected and all(residual.any() for residual in expected.values())
    for ranks in zip(*run_ranks(new_size, _fabric_loads, tmp_path / "a", layouts, init=False), strict=True):
        torch.testing.assert_close(total(ranks), expected, atol=1e-7, rtol=1e-5)

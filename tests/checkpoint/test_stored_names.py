"""Objects of ours that a release pickled among a checkpoint's hyperparameters. Never write these files anew."""

import pickletools
import zipfile
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_lockstep as lockstep
from lightning_lockstep import stored_names
from tests.support.ranks import run_ranks
from tests.support.training import QUIET, Task, loader, sgd

HERE = Path(__file__).parent


def stored(folder):
    return lockstep.load_checkpoint(HERE / folder / "pickled_objects.ckpt", weights_only=False)["hyper_parameters"]


def names_in(file):
    with zipfile.ZipFile(file) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = (argument for opcode, argument, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL")
    return {name.replace(" ", ".") for name in names}


def test_each_moved_name_is_in_a_fixture():
    held = set().union(*map(names_in, HERE.glob("format_*/pickled_*")))
    assert {f"lightning_lockstep.{name}" for name in stored_names._MOVED} <= held


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_they_open(folder):
    def work():  # torch's PowerSGD state wants a process group
        objects = stored(folder)
        assert objects["safeguards"] == lockstep.Safeguards(warn_after=7)
        assert objects["powersgd"].rank == 3 and objects["bf16"].dtype == torch.bfloat16
        assert objects["stats"].all_reduce.calls == 0
        assert objects["ddp"]._ddp_kwargs == {"bucket_cap_mb": 7}
        assert isinstance(objects["fabric fsdp"], lockstep.fabric.FSDPStrategy)
        if folder == "format_1":
            assert objects["hook"].state.matrix_approximation_rank == 5
        else:
            assert objects["combined"].param_groups[0]["lr"] == 0.5

    run_ranks(1, work)


def test_the_strategies_of_format_2_still_train():
    def work():
        objects = stored("format_2")
        for name in ("ddp", "fsdp"):
            trainer = L.Trainer(strategy=objects[name], accelerator="cpu", devices=2, max_epochs=1, **QUIET)
            trainer.fit(Task(), loader(12))
        fabric = L.Fabric(strategy=objects["fabric fsdp"], accelerator="cpu", devices=2)
        fabric.launch()
        task = Task()
        model, optimizer = fabric.setup(task, sgd(task.parameters()))
        with fabric.no_backward_sync(model):
            fabric.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        assert objects["ddp"].comm_stats.compressed_gradient_bytes > 0
        assert objects["fsdp"].sharding_strategy.name == "SHARD_GRAD_OP"
        assert objects["fabric fsdp"].comm_stats.reduce_scatter.calls > 0

    run_ranks(2, work, init=False)


def test_a_loader_that_fabric_had_set_up_still_yields_its_batches():
    stored_loader = torch.load(HERE / "format_2" / "pickled_loader.pt", weights_only=False)
    assert [batch.tolist() for batch in stored_loader] == [[0, 1, 2], [3, 4, 5]]

"""Saves that run while training goes on."""

import os
import subprocess
import sys
import threading

import pytest
import torch

from lightning_lockstep.checkpoint import load_checkpoint, saving, wait_for_saves
from lightning_lockstep.checkpoint.pieces import piece_of
from lightning_lockstep.checkpoint.storage.background import writer
from lightning_lockstep.context import ParallelContext
from tests.checkpoint.helpers import FORMS, assert_same, save, sharded, version
from tests.support.ranks import launch, run_ranks
from tests.support.training import make_fabric


def hold_the_writer():
    gate = threading.Event()
    saving.after_saves(lambda: gate.wait(60), background=True)
    return gate


def _save_and_go_on(folder):
    for form in FORMS:
        save(sharded(version(0)), folder / form / "old", form)
        checkpoint, gate = {**sharded(version(1)), "list": [1]}, hold_the_writer()
        save(checkpoint, folder / form / "best", form, background=True)
        save(checkpoint, folder / form / "last", form, background=True)  # the same weights, so it need not wait
        if ParallelContext.current().world.rank == 0:
            saving.after_saves(lambda form=form: saving.remove(folder / form / "old"), background=True)
        checkpoint["list"].append(2)
        for tensor in checkpoint["state_dict"].values():
            piece_of(tensor).local.zero_()
        assert os.listdir(folder / form) == ["old"] and saving.is_being_saved(folder / form / "last")
        ParallelContext.current().world.channel.gather_objects(None)
        gate.set()
        save(checkpoint, folder / form / "zeros", form, background=True)
        for name in ("best", "last"):
            assert_same(load_checkpoint(folder / form / name), {**version(1), "list": [1]})
        assert not load_checkpoint(folder / form / "zeros")["state_dict"]["layer2"].any()
        assert sorted(os.listdir(folder / form)) == ["best", "last", "zeros"]
    save(sharded(version(3)), folder / "at exit", "sharded", background=True)


def test_the_checkpoint_is_as_of_the_call_and_pruning_loading_and_exit_wait(tmp_path):
    run_ranks(2, _save_and_go_on, tmp_path)
    assert_same(load_checkpoint(tmp_path / "at exit"), version(3))


def _step_and_save(kind, form):
    fabric = make_fabric(kind, {"async_save": True, "state_dict_type": form})
    net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    fabric.backward(model(torch.ones(1, 64)).sum())
    optimizer.step()
    wait_for_saves()
    reserved = writer._snapshot._memory
    fabric.save("a", {"model": model, "optimizer": optimizer})
    assert writer._snapshot._memory is reserved
    return len(reserved) // sum(parameter.nbytes for parameter in load_checkpoint("a")["model"].values())


@pytest.mark.parametrize(("kind", "form", "sizes"), [("fsdp", "sharded", [1, 1]), ("ddp", "full", [3, 0])])
def test_the_snapshots_memory_is_there_before_the_first_save(kind, form, sizes):
    assert run_ranks(2, _step_and_save, kind, form, init=False) == sizes


def _fail_and_save_again(folder):
    gate = hold_the_writer()
    save(sharded(version(1)), folder / "file" / "a", "full", background=True)
    gate.set()
    with pytest.raises(OSError, match="file/a"):
        save(sharded(version(2)), folder / "b", "full", background=True)
    save(sharded(version(2)), folder / "b", "full", background=True)
    wait_for_saves()


def test_an_error_surfaces_at_the_next_save_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    run_ranks(2, _fail_and_save_again, tmp_path)
    assert_same(load_checkpoint(tmp_path / "b"), version(2))


def test_an_error_that_nobody_waited_for_fails_forked_ranks(tmp_path):
    (tmp_path / "file").touch()
    for outcome in launch(2, save, version(1), tmp_path / "file" / "a", "full", True):
        assert (outcome.error, outcome.exit_code) == (None, 1) and "The last checkpoint was not saved" in outcome.output


@pytest.mark.slow
def test_an_error_that_nobody_waited_for_fails_the_exit(tmp_path):
    (tmp_path / "file").touch()
    script = f"from tests.checkpoint.helpers import *; save(version(1), r'{tmp_path}/file/a', 'full', background=True)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "The last checkpoint was not saved" in ended.stderr

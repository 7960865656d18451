"""The saves that are under way when a job fails."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest

import lightning_lockstep as lockstep
from lightning_lockstep.checkpoint.files import single_file
from lightning_lockstep.control import watchdog
from tests.control.faults import wait_for_file
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank
from tests.support.training import Task, fit


def write_slowly(seconds, then=lambda: None):
    write = single_file.write

    def slow(*args):
        then()
        time.sleep(seconds)
        return write(*args)

    single_file.write = slow


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("kind", "in_background", "fate"),
    [("ddp", True, "dies"), ("fsdp", True, "raises"), ("ddp", True, "raises"), ("ddp", False, "dies")],
)
def test_a_save_is_finished_before_its_rank_is_ended(tmp_path, kind, in_background, fate, fault):
    class Saving(Task):
        def on_train_batch_end(self, *args):
            write_slowly(watchdog._KILL_SECONDS + 0.5, lambda: os.mkdir("writing"))
            if rank() == 1 and not in_background:
                threading.Thread(target=lambda: (wait_for_file("writing"), fault.kills(self))).start()
            self.trainer.save_checkpoint(tmp_path / "saved.ckpt")
            if rank() == 0:
                time.sleep(600)
            if fate == "dies":
                fault.kills(self)
            fault.happens()
            raise ValueError("a bad sample")

    outcomes = launch(2, fit, kind, Saving, {"async_save": in_background}, init=False)
    fault.assert_ended_in_time(outcomes)
    assert lockstep.load_checkpoint(tmp_path / "saved.ckpt")["global_step"] == 1
    assert "A checkpoint is being written, and gets up to 1800 s to finish" in outcomes[0].output


def test_a_save_that_never_ends_gets_the_timeout_and_no_more(tmp_path, fault):
    class Saving(Task):
        def on_train_batch_end(self, *args):
            write_slowly(600)
            self.trainer.save_checkpoint(tmp_path / "saved.ckpt")
            time.sleep(600) if rank() == 0 else fault.kills(self)

    outcomes = launch(2, fit, "ddp", Saving, {"async_save": True, "timeout": timedelta(seconds=3)}, init=False)
    fault.assert_ended_in_time(outcomes)
    assert not (tmp_path / "saved.ckpt").exists()


SCRIPT = """
import os, signal, time
import lightning as L, torch
import lightning_lockstep as lockstep
from lightning_lockstep.checkpoint.files import single_file

write = single_file.write
single_file.write = lambda *args: (time.sleep(15), write(*args))[1]
fabric = L.Fabric(strategy=lockstep.fabric.DDPStrategy(async_save=True), accelerator="cpu", devices=2)
fabric.launch()
fabric.save("saved.ckpt", {"model": fabric.setup(torch.nn.Linear(2, 2)), "step": 7})
if fabric.global_rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)
"""


@pytest.mark.slow
def test_lightnings_launcher_leaves_a_save_its_time(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    job = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert job.returncode != 0 and "Rank 1 died" in job.stderr
    assert lockstep.load_checkpoint(tmp_path / "saved.ckpt")["step"] == 7


CAUGHT = """
import time
import lightning as L, torch
import lightning_lockstep as lockstep

def prune(fabric):
    raise KeyError("pruned")

fabric = L.Fabric(strategy=lockstep.fabric.DDPStrategy(), accelerator="cpu", devices=2)
try:
    fabric.launch(prune)
except KeyError:
    pass
if fabric.global_rank == 1:
    time.sleep(9)
    print("rank 1 has finished")
"""


@pytest.mark.slow
def test_an_exception_that_all_ranks_have_caught_costs_none_its_later_work(tmp_path):
    (tmp_path / "job.py").write_text(CAUGHT)
    job = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0 and "rank 1 has finished" in job.stdout

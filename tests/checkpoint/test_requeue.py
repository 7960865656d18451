"""A SLURM job that is requeued. Each start of it is a new set of ranks that runs the same script."""

import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.oracles import oracle
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Task, fit, loader, make_trainer, seeded, weights


class Interrupted(Task):
    """It is warned of its time limit during the step `warned`, and killed when it has made `killed` steps."""

    warned = None
    killed = None
    first_step = None

    def on_train_batch_start(self, batch, batch_idx):
        if self.first_step is None:
            self.first_step = self.global_step
        if self.global_step == self.killed:
            self.trainer.strategy.wait_for_saves()
            self.trainer.strategy.barrier()
            print(f"began at step {self.first_step}.", flush=True)
            os._exit(9)
        if self.global_step + 1 == self.warned:
            os.kill(os.getpid(), signal.SIGUSR1)


@dataclass
class Job:
    root: Path
    ckpt_path: str | None
    kind: str = "ddp"
    options: dict | None = None
    folder: str = ""
    save_last: bool | str = True
    save_weights_only: bool = False
    number: int = 7
    restarts: int = 0

    def script(self, warned=None, killed=None):
        folder = self.root / self.folder
        kinds = {"save_last": self.save_last, "save_weights_only": self.save_weights_only}
        saver = ModelCheckpoint(folder, every_n_train_steps=3, enable_version_counter=False, **kinds)
        arguments = {"callbacks": saver, "enable_checkpointing": True, "default_root_dir": self.root}
        trainer = make_trainer(self.kind, self.options, max_epochs=2, **arguments)
        task = seeded(Interrupted)
        task.warned, task.killed = warned, killed
        trainer.fit(task, loader(), ckpt_path=self.ckpt_path)
        return task.first_step, weights(task)

    def enter_slurm(self):
        (scontrol := Path(f"bin{rank()}/scontrol").absolute()).parent.mkdir()
        scontrol.write_text(f'#!/bin/sh\necho "$@" >> {self.root}/requeued\n')
        scontrol.chmod(0o755)
        slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0}
        slurm |= {"JOB_ID": self.number, "JOB_NAME": "train"}
        if self.restarts:
            slurm["RESTART_COUNT"] = self.restarts
        os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()}, PATH=str(scontrol.parent))
        del os.environ["TORCHELASTIC_RUN_ID"]

    def start(self, killed, warned=None):
        """Returns the step at which it began."""
        outcomes = launch(2, lambda: (self.enter_slurm(), self.script(warned, killed)), init=False)
        assert [outcome.exit_code for outcome in outcomes] == [9, 9], outcomes[0].output
        self.restarts += 1
        return int(outcomes[0].output.split("began at step ")[1].split(".")[0])

    def finish(self):
        """Returns the step at which it began."""
        expected = oracle(lambda: fit("ddp", max_epochs=2))
        results = run_ranks(2, lambda: (self.enter_slurm(), self.script())[1], init=False)
        for _, found in results:
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        return results[0][0]


SHARDED = {"sharding_strategy": "HYBRID_SHARD", "state_dict_type": "sharded"}


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("ckpt_path", "kind", "options", "save_last"),
    [
        ("last", "fsdp", SHARDED, True),
        (None, "fsdp", SHARDED | {"async_save": True}, "link"),
        ("last", "ddp", {"async_save": True}, "link"),
        ("last", "fsdp", {}, False),
        (None, "ddp", {}, False),
        (None, "ddp", {}, True),
    ],
)
def test_each_start_resumes_from_the_newest_checkpoint(tmp_path, ckpt_path, kind, options, save_last):
    job = Job(tmp_path, ckpt_path, kind, options, save_last=save_last)
    assert job.start(warned=4, killed=5) == 0
    assert job.start(killed=7) == 4  # a node fails, after the periodic checkpoint of step 6
    assert job.start(warned=8, killed=8) == 6
    assert job.finish() == 8
    assert (tmp_path / "requeued").read_text() == "requeue 7\n" * 2


def test_a_job_that_was_never_warned_resumes_only_if_it_asks_for_last(tmp_path):
    """Another training of the same job, as in a sweep, must not start from this one's weights."""
    job = Job(tmp_path, None)
    job.start(killed=4)
    assert job.start(killed=4) == 0
    job.ckpt_path = "last"
    assert job.start(killed=4) == 3


@pytest.mark.sample(1)
@pytest.mark.parametrize("ckpt_path", ["last", None])
def test_a_copy_of_the_run_resumes_from_the_same_checkpoint(tmp_path, ckpt_path):
    job = Job(tmp_path, ckpt_path)
    job.start(warned=1, killed=1)
    job.start(warned=4, killed=4)
    for name in ("last.ckpt", "hpc_ckpt_1.ckpt"):
        (tmp_path / name).touch()
    assert job.finish() == 4


def test_what_cannot_be_resumed_from_is_passed_over(tmp_path):
    job = Job(tmp_path, None, folder="a", save_weights_only=True)
    job.start(warned=4, killed=7)
    assert job.start(killed=4) == 4
    (tmp_path / "hpc_ckpt_2.ckpt").write_bytes(b"PK\3\4 another run's, cut short")
    job.ckpt_path = "last"
    assert job.finish() == 4


def test_a_new_job_whose_folder_was_emptied_starts_afresh_and_stays_so(tmp_path):
    Job(tmp_path, "last", folder="a").start(warned=8, killed=8)
    shutil.rmtree(tmp_path / "a")
    job = Job(tmp_path, "last", folder="a", number=8)
    assert job.start(killed=1) == 0
    assert job.start(killed=4) == 0
    assert job.finish() == 3


def test_last_passes_over_what_another_run_has_saved_on_the_signal(tmp_path):
    Job(tmp_path, "last", folder="a").start(warned=4, killed=4)
    assert Job(tmp_path, "last", folder="b", number=8).start(warned=1, killed=1) == 0
    assert Job(tmp_path, "last", folder="a", number=9).finish() == 4


@pytest.mark.sample(1)
@pytest.mark.parametrize(("name", "step"), [("last.ckpt", 3), ("hpc_ckpt_1.ckpt", 2)])
def test_an_explicit_path_is_honoured(tmp_path, name, step):
    job = Job(tmp_path, None)
    job.start(warned=2, killed=2)
    job.start(warned=4, killed=4)
    job.ckpt_path = str(tmp_path / name)
    assert job.finish() == step

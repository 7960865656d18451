"""What the transports do when a peer dies, stalls or cannot share memory."""

import logging
import os
import signal
import stat
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_lockstep.comm import LockstepError, sockets
from lightning_lockstep.comm.cpu import host_link
from tests.support.ranks import launch, open_world, rank, run_ranks
from tests.support.training import Task, loader, make_trainer

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads /proc")
both_transports = pytest.mark.parametrize("shared_memory", [True, False])


@both_transports
def test_a_dead_peer_is_named(shared_memory):
    def work():
        world = open_world(shared_memory=shared_memory)
        dist.barrier()
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.group(CPU).all_reduce(torch.ones(10_000))

    assert "LockstepError: Rank 1 " in launch(2, work, limit=20)[0].error


@both_transports
def test_a_forked_worker_does_not_hide_the_death_of_its_rank(shared_memory):
    def work():
        world = open_world(shared_memory=shared_memory)
        if rank() == 1:
            if os.fork() == 0:
                time.sleep(60)
            os._exit(1)
        world.group(CPU).all_reduce(torch.ones(1))

    assert "LockstepError: Rank 1 " in launch(2, work, limit=20)[0].error


@both_transports
def test_the_timeout_names_the_late_rank_and_the_wait_uses_no_core(shared_memory):
    def work():
        world = open_world(timedelta(seconds=1), shared_memory)
        if rank() == 0:
            before = time.process_time()
            with pytest.raises(LockstepError, match=r"timeout.*waiting for rank 1"):
                world.group(CPU).all_reduce(torch.ones(1))
            assert time.process_time() - before < 0.25
        dist.barrier()

    run_ranks(2, work)


@both_transports
def test_a_failure_wakes_a_thread_that_waits(shared_memory):
    def work():
        world = open_world(shared_memory=shared_memory)
        if rank() == 0:
            threading.Timer(0.2, world.health.fail, ["The reason."]).start()
            with pytest.raises(LockstepError, match="The reason"):
                world.group(CPU).all_reduce(torch.ones(1))
        dist.barrier()

    run_ranks(2, work, limit=20)


@pytest.mark.parametrize("step", ["listen", "call"])
def test_a_rank_that_is_killed_as_a_background_save_connects_holds_nobody_up(step, monkeypatch):
    class Saving(Task):
        def on_train_batch_end(self, *args):
            if rank() == 2:
                setattr(sockets, step, lambda *args: os.kill(os.getpid(), signal.SIGKILL))
            self.trainer.save_checkpoint("saved")

    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 600)
    outcomes = launch(3, lambda: make_trainer("fsdp", {"async_save": True}).fit(Saving(), loader()), limit=30)
    assert all("Rank 2 " in outcome.error for outcome in outcomes[:2]), [outcome.error for outcome in outcomes]


@pytest.mark.parametrize("broken", ["_listen", "_connect", "_share_segment"])
def test_all_ranks_fall_back_together_and_say_so_once(broken):
    def work():
        def refuse(*args, **kwargs):
            raise OSError

        logging.basicConfig(level=logging.INFO)
        if rank() == 2:
            setattr(host_link, broken, refuse)
        group = open_world().group(torch.device("cpu"))
        total = torch.ones(5000)
        group.all_reduce(total)
        dist.barrier()
        return type(group.transport).__name__, total.unique().item()

    outcomes = launch(3, work)
    assert [outcome.value for outcome in outcomes] == [("Network", 3)] * 3
    assert sum(outcome.output.count("not through shared memory") for outcome in outcomes) == 1


@linux_only
@pytest.mark.parametrize("like_macos", [False, True])
def test_the_segment_is_private_small_and_has_no_name(like_macos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")

    def work():
        tempfile.tempdir = str(folder)
        if like_macos:
            host_link._ABSTRACT_ADDRESSES = False
            del os.memfd_create
        world = open_world()
        assert type(world.group(CPU).transport).__name__ == "SharedMemory"
        files = [path.stat() for path in Path("/proc/self/fd").iterdir() if path.exists()]
        (segment,) = [file for file in files if file.st_size == host_link.SEGMENT_BYTES]
        assert (stat.S_IMODE(segment.st_mode), segment.st_nlink) == (0o600, 0)
        assert segment.st_size <= 16 * 2**20
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    assert [(outcome.error, outcome.exit_code) for outcome in launch(2, work)] == [(None, -signal.SIGKILL)] * 2
    assert not [*folder.iterdir(), *Path("/dev/shm").glob("*lockstep*")]

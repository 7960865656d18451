"""The start of torch's process group: a second one in a process, late ranks, and a backend that hangs or fails."""

import os
import re
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_process_group

from lightning_lockstep.comm import rendezvous, start_up
from tests.support import platforms
from tests.support.oracles import oracle
from tests.support.platforms import on
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Task, fabric_fit, fit

LATE_SECONDS = 0.5


def own_group():
    init_process_group(platforms.current().backend)


def run_jobs(work):
    """With `before`, rank 0 opens its store as in a real job."""
    return run_ranks(2, work, init=False, before=lambda rank: None, limit=40)


@on("cpu", "sim")
@pytest.mark.sample(2)
@pytest.mark.parametrize("train", [fit, fabric_fit])
@pytest.mark.parametrize("first", ["ours", "the user's", "the user's, without a run"])
def test_a_second_job_does_not_meet_the_first_ones_store(train, first):
    def work():
        if first != "ours":
            own_group()
        if first != "the user's, without a run":
            train("ddp")
        dist.barrier()
        if rank() == 0:
            time.sleep(LATE_SECONDS)
        dist.destroy_process_group()
        if rank() == 0:
            time.sleep(LATE_SECONDS)
        return train("ddp")

    torch.testing.assert_close(run_jobs(work), [oracle(train, "ddp")] * 2, atol=1e-5, rtol=0)


@on("cpu", "sim")
@pytest.mark.parametrize("first", [pytest.param("ours", marks=pytest.mark.slow), "the user's"])
def test_a_second_group_of_the_users_own_does_not_either(first):
    def work():
        if first != "ours":
            own_group()
        fit("ddp")
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(LATE_SECONDS * (2 if rank() == 0 else 1))
        own_group()
        return fit("ddp")

    torch.testing.assert_close(run_jobs(work), [oracle(fit, "ddp")] * 2, atol=1e-5, rtol=0)


def test_a_library_may_wrap_torchs_start_and_choose_a_store_of_its_own(tmp_path):
    def on_a_file(*args, **kwargs):
        init_process_group(*args, **kwargs, init_method=f"file://{tmp_path}/store")

    def work():
        dist.init_process_group = on_a_file
        return fit("ddp")

    torch.testing.assert_close(run_ranks(2, work, init=False), [oracle(fit, "ddp")] * 2, atol=1e-5, rtol=0)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(start_up, "_ADVICE_SECONDS", 0.2)
    monkeypatch.setattr(start_up, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(start_up, "_GRACE_SECONDS", 1)
    monkeypatch.setattr(rendezvous, "_WARNING_SECONDS", 0.2)


def fit_after(connect, **options):
    """`connect` runs inside `init_process_group`, where nccl makes its connections."""
    c10d = dist.distributed_c10d
    make_backend = c10d._new_process_group_helper
    c10d._new_process_group_helper = lambda *args, **kwargs: (connect(), make_backend(*args, **kwargs))[1]
    return fit("ddp", Task, options)


def hang():
    threading.Event().wait()


def wait_until_rank_0_says(words):
    while words not in Path("../0.log").read_text():
        time.sleep(0.02)


@on("sim")
def test_a_backend_that_hangs_gets_advice_and_ends_at_the_timeout(impatient):
    outcomes = launch(2, lambda: fit_after(hang, timeout=timedelta(seconds=2)), init=False, limit=30)
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]
    for index, outcome in enumerate(outcomes):
        advice = "It gives up after the timeout of 2 s. Check NCCL_SOCKET_IFNAME"
        assert re.search(rf"Rank {index} is starting nccl, and has waited \d s. {advice}", outcome.output)
    assert "Rank 0 is starting nccl, and the timeout of 2 s ran out. Check NCCL_SOCKET_IFNAME" in outcomes[0].output


@pytest.mark.slow
@on("sim")
def test_a_backend_that_is_slow_is_not_stopped(impatient):
    def connect():
        wait_until_rank_0_says("is starting nccl, and has waited")
        time.sleep(2 * start_up._GRACE_SECONDS)

    run_ranks(2, fit_after, connect, init=False, limit=30)


@on("sim")
def test_a_backend_that_fails_on_one_rank_ends_all_with_advice(impatient):
    def connect():
        if rank() == 1:
            raise dist.DistBackendError("NCCL error: no socket interface found")
        hang()

    outcomes = launch(3, fit_after, connect, init=False, limit=30)
    assert [outcome.exit_code for outcome in outcomes] == [1] * 3
    for outcome in outcomes:
        problem = "Rank 1 could not start nccl: NCCL error: no socket interface found. Check NCCL_SOCKET_IFNAME"
        assert problem in outcome.output


@pytest.mark.slow
def test_the_others_end_if_rank_0_dies_while_the_backend_connects(impatient):
    def connect():
        if rank() == 0:
            time.sleep(1)
            os._exit(9)
        hang()

    _, second = launch(2, fit_after, connect, init=False, limit=30)
    assert second.exit_code == 1 and "but rank 0 or its launcher has ended" in second.output


def test_a_late_rank_is_named_and_waited_for(impatient):
    def work():
        if rank() == 1:
            wait_until_rank_0_says("s for rank 1 to start. It gives up after the timeout of 1800 s.")
        fit("ddp")

    for outcome in launch(2, work, init=False, limit=30):
        assert outcome.exit_code == 0, outcome.output


@pytest.mark.slow
def test_all_ranks_name_one_that_never_starts():
    def work():
        if rank() != 1:
            fit("ddp", Task, {"timeout": timedelta(seconds=1.5)})

    for outcome in launch(3, work, init=False)[::2]:
        assert "LockstepError: The timeout ran out while waiting for rank 1 to start." in outcome.error


@pytest.mark.slow
@on("native", "sim")
def test_a_first_collective_that_hangs_gets_advice_and_ends_at_the_timeout(impatient):
    def work():
        all_reduce = dist.all_reduce
        if rank() == 2:
            dist.all_reduce = lambda tensor: (all_reduce(tensor), hang())
        fit("ddp", Task, {"timeout": timedelta(seconds=3)})

    outcomes = launch(3, work, init=False, limit=30)
    assert re.search(r"Rank 2 is making a first collective .* has waited .* Check NCCL_SOCKET", outcomes[2].output)
    assert all("rank 2" in outcome.error for outcome in outcomes)


@on("native", "sim")
def test_a_first_collective_that_fails_ends_the_ranks_that_hang_in_it():
    def fail(tensor):
        raise dist.DistBackendError("NCCL error")

    def work():
        if rank() == 2:
            dist.all_reduce = fail
        fit("ddp")

    for outcome in launch(3, work, init=False, limit=30):
        assert outcome.exit_code == 1
        assert "failed on rank 2: DistBackendError: NCCL error. Check NCCL_SOCKET_IFNAME" in outcome.output

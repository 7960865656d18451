"""The control channel's connections, and the first collective on the device."""

import random
import threading

import psutil
import pytest
import torch.distributed as dist

from lightning_lockstep import context
from tests.support.platforms import on
from tests.support.ranks import launch, open_world, rank, run_ranks
from tests.support.training import fit, make_fabric


@on("native")
@pytest.mark.parametrize(("ranks", "count"), [(4, 6), (8, 10), pytest.param(16, 14, marks=pytest.mark.slow)])
def test_a_rank_has_a_logarithmic_number_of_sockets(ranks, count):
    """Two to each rank that is a power of two away, beside those of torch's own process group."""

    def work():
        before = len(psutil.Process().net_connections("all"))
        make_fabric("ddp").barrier()
        return len(psutil.Process().net_connections("all")) - before, dist.barrier()

    assert [opened for opened, _ in run_ranks(ranks, work)] == [count] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_notes_of_any_lengths_arrive_in_order(ranks):
    def work():
        channel, dice = open_world().channel, random.Random(0)
        for longest in (0, 3, 100, 2**22):
            notes = [dice.randbytes(dice.randint(0, longest)) for _ in range(ranks)]
            assert channel.exchange(notes[rank()]) == notes

    run_ranks(ranks, work)


@on("native", "sim")
def test_a_backend_that_hangs_at_start_up_is_an_error_that_names_ranks_and_variables(monkeypatch):
    def work():
        all_reduce = dist.all_reduce
        if rank() == 2:
            dist.all_reduce = lambda tensor: (all_reduce(tensor), threading.Event().wait())
        fit("ddp")

    monkeypatch.setattr(context, "_START_UP_SECONDS", 2)
    for outcome in launch(3, work, init=False):
        assert "failed on rank 2: no answer in 2 s. Check NCCL_SOCKET_IFNAME" in outcome.error

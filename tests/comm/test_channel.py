"""The control channel's connections."""

import random

import psutil
import pytest
import torch.distributed as dist

from tests.support.platforms import on
from tests.support.ranks import open_world, rank, run_ranks
from tests.support.training import make_fabric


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

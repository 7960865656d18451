"""The control channel's connections, and the first collective on the device."""

import os
import random
import socket
import threading
from collections import namedtuple

import psutil
import pytest
import torch.distributed as dist

import lightning_lockstep as lockstep
from lightning_lockstep import context
from lightning_lockstep.comm import sockets
from lightning_lockstep.context import ParallelContext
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


Address, State = namedtuple("Address", "family address"), namedtuple("State", "isup")
INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.2", "eth1": "10.0.1.2", "ib0": "fd00::2"}


@pytest.mark.parametrize(
    ("nccl", "gloo", "interface"),
    [
        ("eth", None, "eth0"),
        ("eth1,eth0", None, "eth1"),
        ("ib", None, "ib0"),
        ("=eth, eth1", None, "eth1"),
        ("^docker,lo", None, "eth0"),
        ("^lo", None, "eth0"),
        ("docker", None, "docker0"),
        ("^=docker0,eth0", None, "eth1"),
        ("^docker,eth,ib", None, "lo"),
        ("ib", "eth1,eth0", "eth1"),
        ("=eth", None, None),
        ("eth", "wlan0", None),
    ],
)
def test_the_interface_is_the_one_chosen_for_nccl_unless_gloo_has_its_own(monkeypatch, nccl, gloo, interface):
    family = {False: socket.AF_INET, True: socket.AF_INET6}
    table = {name: [Address(family[":" in address], address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: State(name != "docker0") for name in table})
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo or "")
    if interface is None:
        with pytest.raises(lockstep.LockstepError, match=r"_SOCKET_IFNAME=.* picks no interface.*Choose from lo, "):
            sockets.own_address()
    else:
        assert sockets.own_address() == (INTERFACES[interface],) * 2


@pytest.mark.parametrize("variable", ["NCCL_SOCKET_IFNAME", None])
def test_two_hosts_connect_without_gloos_variable(link, variable):
    def work():
        interface = os.environ.pop("GLOO_SOCKET_IFNAME")
        os.environ.update({variable: interface} if variable else {})
        return ParallelContext.current().control.sync("a test", rank())

    assert run_ranks(2, work, nodes=2, before=lambda rank: link.hosts[rank].enter()) == [[0, 1]] * 2


def test_all_ranks_hear_of_one_that_lacks_the_interface():
    def work():
        os.environ["GLOO_SOCKET_IFNAME"] += "x" * (rank() == 1)
        ParallelContext.current()

    for outcome in launch(3, work):
        assert "Rank 1 cannot listen for the others: GLOO_SOCKET_IFNAME=lo" in outcome.error


def test_hosts_that_cannot_reach_each_other_name_the_variables(link, monkeypatch):
    def work():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        ParallelContext.current()

    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 0.5)
    first, second = launch(2, work, nodes=2, before=lambda rank: link.hosts[rank].enter())
    assert "Rank 1 could not reach rank 0 at 127.0.0.1. Set NCCL_SOCKET_IFNAME" in first.error
    assert "Rank 1 cannot reach rank 0 at 127.0.0.1" in second.error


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

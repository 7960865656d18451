"""The handshake between two ranks, and the waits around it. All of it stays on loopback."""

import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lightning_lockstep.comm import LockstepError, handshake, sockets
from lightning_lockstep.comm.handshake import Address, Listener
from lightning_lockstep.comm.health import Health
from tests.support.ranks import launch, rank

NAMES = [0, 1, 2]


@pytest.fixture
def stack(monkeypatch):
    """Closes what a test opens, and shortens the waits."""
    monkeypatch.setattr(handshake, "_CONNECTED_HEAD_START_SECONDS", 0.05)
    monkeypatch.setattr(sockets, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 10)
    with contextlib.ExitStack() as stack:
        yield stack


def listening(stack):
    return stack.enter_context(Listener(["127.0.0.1"], backlog=8))


def connect(stack, listener, address, check=None):
    """Both ends of a connection from rank 1, which knows `address`, to rank 0."""
    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(sockets.answer, listener, 0, [1], NAMES, check)
        near = stack.enter_context(sockets.call(address, 1, 0, NAMES, check))
        far = stack.enter_context(answering.result()[1])
    assert near.getsockname() == far.getpeername()
    return near, far


@pytest.mark.parametrize("says", [b"", b"SSH-2.0-", b"a long line from another program, or another rank's digest"])
def test_a_stranger_at_an_earlier_address_is_passed_over_and_told_nothing(stack, says):
    def talk():
        with stranger.accept()[0] as connection, contextlib.suppress(ConnectionResetError):
            connection.sendall(says)
            return connection.recv(100)

    listener = listening(stack)
    stranger = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    stranger.settimeout(10)
    heard = stack.enter_context(ThreadPoolExecutor(1)).submit(talk)
    connect(stack, listener, Address([stranger.getsockname(), *listener.address.endpoints], listener.address.token))
    assert not heard.result()


def test_both_ends_keep_the_same_connection_when_several_get_through(stack):
    listener = stack.enter_context(Listener(["127.0.0.1"] * 3, backlog=8))
    calling = stack.enter_context(ThreadPoolExecutor(1)).submit(sockets.call, listener.address, 1, 0, NAMES)
    sockets.wait_for({listener.sockets[-1]: handshake.READ}, 10)  # the caller has tried all
    far = stack.enter_context(sockets.answer(listener, 0, [1], NAMES)[1])
    assert stack.enter_context(calling.result()).getsockname() == far.getpeername()


@pytest.mark.parametrize("says", [b"", b"GET", b"x" * 100])
def test_a_caller_that_is_no_rank_holds_nobody_up(stack, says):
    listener = listening(stack)
    for _ in range(4):
        stack.enter_context(socket.create_connection(listener.address.endpoints[0])).sendall(says)
    connect(stack, listener, listener.address)


def test_the_waits_for_a_dead_rank_raise_the_failure(stack):
    health = Health()
    health.fail("Rank 2 died.")
    listener = listening(stack)
    with pytest.raises(LockstepError, match="Rank 2 died"):
        sockets.answer(listener, 0, [2], NAMES, health.check)
    with pytest.raises(LockstepError, match="Rank 2 died"):
        sockets.call(listener.address, 0, 2, NAMES, health.check)


def test_living_ranks_connect_in_spite_of_a_failure(stack, monkeypatch):
    monkeypatch.setattr(sockets, "_PATIENCE_SECONDS", 5)
    health = Health()
    health.fail("Rank 1 raised.")
    listener = listening(stack)
    connect(stack, listener, listener.address, health.check)


def test_the_wait_for_all_members_ends_with_a_failure_or_the_timeout():
    health = Health()
    threading.Timer(0.05, health.fail, ["Rank 2 died."]).start()
    with pytest.raises(LockstepError, match="Rank 2 died"):
        sockets.connect_neighbours(dist.HashStore(), 0, NAMES, timedelta(seconds=10), health.check)
    with pytest.raises(LockstepError, match="waiting for ranks 4, 9 to connect"):
        sockets.connect_neighbours(dist.HashStore(), 1, [4, 7, 9], timedelta(seconds=0.05))


def test_the_end_of_the_store_is_explained():
    def work():
        store = dist.group.WORLD.get_group_store()
        if rank() == 0:
            store.wait(["here/1"])
            os._exit(1)
        sockets.connect_neighbours(store, 1, range(2), timedelta(seconds=20))

    assert "LockstepError: Rank 1 has lost torch's store" in launch(2, work)[1].error


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's options")
@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(min_value=0, exclude_min=True) | st.integers(1, 10**7))
@example(0.5)
@example(3 * 3600.0)
@example(float("inf"))
def test_any_silence_can_be_borne(seconds):
    with socket.socket() as connection:
        sockets.keep_alive(connection, seconds)
        names = ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT")
        idle, interval, count, limit = (connection.getsockopt(socket.IPPROTO_TCP, getattr(socket, n)) for n in names)
    # Systems without the last option count the probes.
    for breaks_after in (limit / 1000, idle + count * interval):
        assert min(seconds, 24 * 24 * 3600) + idle < breaks_after + 1e-9
        assert breaks_after <= max(seconds + 3, seconds * 9 / 8)

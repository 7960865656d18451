"""Connects each rank to those 1, 2, 4, ... places away: about 2 log N sockets, and log N hops to any rank.

The functions that wait take a `check`. They call it now and then, and it raises if the job has failed.
"""

import contextlib
import math
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.handshake import Address, Answering, Calling, Listener, Side
from lightning_lockstep.comm.health import LockstepError
from lightning_lockstep.comm.interfaces import own_addresses
from lightning_lockstep.comm.meeting import Check, Meeting
from lightning_lockstep.comm.polling import wait_for

_CONNECT_SECONDS = 30.0
# Living ranks connect within this. So a failure that has left them alive does not cost the save that they have begun.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_ADVICE = "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to an interface that joins all nodes, and check the firewall."
# Linux's limits.
_LONGEST_SILENCE_SECONDS = (2**31 - 1) // 1000
_LONGEST_PROBE_SECONDS = 32767
_LONGEST_RESEND_SECONDS = 120
_TCP_RTO_MAX_MS = 44  # from Linux 6.15 on

# Whether this process has met a rank on another host. Until then its ports can stay on loopback.
_spans_hosts = False


def hops(size: int) -> list[int]:
    """The distances to a rank's neighbours: the powers of two below `size`."""
    return [2**power for power in range((size - 1).bit_length())]


def connect_neighbours(
    store: Store, rank: int, names: Sequence[int], timeout: timedelta, check: Check | None = None
) -> dict[int, socket.socket]:
    """Return a socket to each neighbour. Every member calls it.

    `names` are the members' global ranks. `rank` and the result's keys are positions among them.
    """
    global _spans_hosts
    neighbours = {(rank + sign * hop) % len(names) for hop in hops(len(names)) for sign in (1, -1)}
    meeting = Meeting(store, rank, names, timeout, check)
    try:
        _spans_hosts |= meeting.spans_hosts()
        try:
            listener = listen(len(neighbours))
        except (LockstepError, OSError) as error:
            meeting.call_off(f"Rank {names[rank]} cannot listen for the others: {error} {_ADVICE}")
        with listener:
            lower = meeting.swap_addresses(listener.address, [peer for peer in neighbours if peer < rank])
            calls = [Calling(theirs, rank, peer) for peer, theirs in lower.items()]
            answering = Answering(listener, neighbours - lower.keys())
            return _connect([*calls, answering], rank, names, check)
    except dist.DistError as error:
        if check is not None:
            check()  # rank 0 may have ended over another rank's failure
        problem = f"Rank {names[rank]} has lost torch's store while connecting. Rank 0 or its launcher may have ended."
        raise LockstepError(problem) from error


def listen(callers: int) -> Listener:
    """Open a port on each address that may lead to the other ranks."""
    backend = str(dist.get_backend()) if dist.is_initialized() else ""
    return Listener(own_addresses(backend, _spans_hosts), backlog=max(128, callers))


def call(address: Address, rank: int, peer: int, names: Sequence[int], check: Check | None = None) -> socket.socket:
    """Connect to `peer`, which listens at `address`. It returns once `peer` is in `answer`."""
    return _connect([Calling(address, rank, peer)], rank, names, check)[peer]


def answer(
    listener: Listener, rank: int, peers: Sequence[int], names: Sequence[int], check: Check | None = None
) -> dict[int, socket.socket]:
    """Accept a call from each of `peers`, and drop any other."""
    return _connect([Answering(listener, peers)], rank, names, check)


def keep_alive(connection: socket.socket, seconds: float) -> None:
    """Break the connection once the peer's kernel has been silent for this long. It answers for a stopped process.

    A shorter silence is borne. A longer one is found up to an eighth later, or 3 s. The most is 24 days.
    """
    seconds = min(seconds, _LONGEST_SILENCE_SECONDS)
    interval = min(max(1, int(seconds / 24)), _LONGEST_PROBE_SECONDS)
    # The kernel counts from the last answer, which may be an interval before the silence. One more probe must follow.
    limit = min(seconds + 2 * interval, _LONGEST_SILENCE_SECONDS)
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": math.ceil(limit / interval) - 1,
        "TCP_USER_TIMEOUT": math.ceil(1000 * limit),
    }
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        if hasattr(socket, name):  # each system has some of them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if sys.platform == "linux":
        # Data takes the probes' place, and is sent again at doubling intervals, which could miss the peer's return.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000 * min(interval, _LONGEST_RESEND_SECONDS))


def _connect(sides: Sequence[Side], rank: int, names: Sequence[int], check: Check | None) -> dict[int, socket.socket]:
    """Make the handshakes side by side, and return their connections by peer."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_close, sides)
        _advance_until_done(sides, check)
        for side in sides:
            side.drop_attempts()
            if problem := side.problem(rank, names):
                raise LockstepError(f"{problem} {_ADVICE}")
        on_failure.pop_all()
    return {peer: connection for side in sides for peer, connection in side.connections.items()}


def _advance_until_done(sides: Sequence[Side], check: Check | None) -> None:
    """The time counts from the latest connection, since one rank may have thousands to answer."""
    connected = 0
    connected_at = time.monotonic()
    while unfinished := [side for side in sides if not side.is_done]:
        waited = time.monotonic() - connected_at
        if waited > _CONNECT_SECONDS:
            return
        if check is not None and waited > _PATIENCE_SECONDS:
            check()
        wait_for({each: event for side in unfinished for each, event in side.events().items()}, _POLL_SECONDS)
        for side in unfinished:
            side.advance()
        if (count := sum(len(side.connections) for side in sides)) > connected:
            connected = count
            connected_at = time.monotonic()


def _close(sides: Sequence[Side]) -> None:
    for side in sides:
        side.drop_attempts()
        for connection in side.connections.values():
            connection.close()

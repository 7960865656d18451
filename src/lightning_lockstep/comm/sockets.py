"""Connects each rank to those 1, 2, 4, ... places away: about 2 log N sockets, and log N hops to any rank."""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, NoReturn

import psutil
from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.health import LockstepError, name_ranks

_CONNECT_SECONDS = 30.0
_GREETING_SECONDS = 5.0
_GREETING_BYTES = 40
_LOOPBACK = ("127.0.0.1", "::1")
_ADVICE = "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to an interface that joins all nodes, and check the firewall."


class Address(NamedTuple):
    """Where a rank listens, and the secret that a caller must know."""

    host: str
    port: int
    secret: str


class _Candidate(NamedTuple):
    """An address that this rank could listen on. The fields are in the order of preference, so the least is best."""

    is_down: bool
    is_loopback: bool
    place_in_choice: int
    family: int
    interface: str
    address: str


def hops(size: int) -> list[int]:
    """The distances to a rank's neighbours: the powers of two below `size`."""
    return [2**power for power in range((size - 1).bit_length())]


def connect_neighbours(store: Store, rank: int, names: Sequence[int], timeout: timedelta) -> dict[int, socket.socket]:
    """Return a socket to each neighbour. Every member calls it.

    `names` are the members' global ranks. `rank` and the result's keys are positions among them.
    """
    neighbours = {(rank + sign * hop) % len(names) for hop in hops(len(names)) for sign in (1, -1)}
    try:
        listener, address = listen(len(neighbours))
    except (LockstepError, OSError) as error:
        store.set("verdict", f"Rank {names[rank]} cannot listen for the others: {error} {_ADVICE}")
        _raise_verdict(store, len(names))
    with listener:
        store.set(str(rank), json.dumps(address))
        _wait_for_all(store, names, timeout)
        lower = [peer for peer in neighbours if peer < rank]
        higher = [peer for peer in neighbours if peer > rank]
        sockets = {peer: call(Address(*json.loads(store.get(str(peer)))), rank, peer, names) for peer in lower}
        return sockets | answer(listener, address, rank, higher, names)


def listen(callers: int) -> tuple[socket.socket, Address]:
    """Open a port on the interface that leads to the other ranks."""
    listen_on, reached_at = own_address()
    family = socket.AF_INET6 if ":" in listen_on else socket.AF_INET
    listener = socket.create_server((listen_on, 0), family=family, backlog=max(128, callers))
    return listener, Address(reached_at, listener.getsockname()[1], secrets.token_hex(16))


def call(address: Address, rank: int, peer: int, names: Sequence[int]) -> socket.socket:
    """Connect to `peer`, which listens at `address`, and say which rank this is."""
    try:
        connection = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
        connection.sendall(_greeting(address.secret, rank))
    except OSError as error:
        problem = f"Rank {names[rank]} cannot reach rank {names[peer]} at {address.host}: {error}."
        raise LockstepError(f"{problem} {_ADVICE}") from None
    return _made_ready(connection)


def answer(
    listener: socket.socket, address: Address, rank: int, peers: Sequence[int], names: Sequence[int]
) -> dict[int, socket.socket]:
    """Accept a call from each of `peers`, and drop any other."""
    sockets = {}
    awaited = {_greeting(address.secret, peer): peer for peer in peers}
    deadline = time.monotonic() + _CONNECT_SECONDS
    while awaited and (seconds := deadline - time.monotonic()) > 0:
        listener.settimeout(seconds)
        with contextlib.suppress(OSError, KeyError), listener.accept()[0] as caller:  # perhaps a port scanner
            caller.settimeout(_GREETING_SECONDS)
            sockets[awaited.pop(caller.recv(_GREETING_BYTES))] = _made_ready(caller.dup())
    if awaited:
        absent = name_ranks(names[peer] for peer in awaited.values())
        raise LockstepError(f"{absent.capitalize()} could not reach rank {names[rank]} at {address.host}. {_ADVICE}")
    return sockets


def _made_ready(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setblocking(False)
    return connection


def keep_alive(connection: socket.socket, seconds: int) -> None:
    """Break the connection if the peer's kernel is silent for this long. It answers for a busy or stopped process."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval = max(1, seconds // 4)
    options = {"KEEPIDLE": interval, "KEEPALIVE": interval, "KEEPINTVL": interval, "KEEPCNT": 3}
    for name, value in (options | {"USER_TIMEOUT": 1000 * seconds}).items():
        if hasattr(socket, f"TCP_{name}"):  # each system has some of them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)


def own_address() -> tuple[str, str]:
    """Where this rank listens, and how the others reach it there."""
    for variable, prefix in (("GLOO_SOCKET_IFNAME", "="), ("NCCL_SOCKET_IFNAME", "")):  # gloo takes whole names only
        choice = os.environ.get(variable)
        if choice:
            address = _address_of(variable, prefix + choice)
            return address, address
    master = os.environ.get("MASTER_ADDR", socket.gethostname())
    family, *_, target = min(socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing, but picks the route
        address = probe.getsockname()[0]
    if address.startswith("127.") and not master.startswith(("127.", "localhost")):
        return "0.0.0.0", master  # many hosts know their own name as a loopback address, and the others know better
    return address, address


def _address_of(variable: str, choice: str) -> str:
    """Return the best address among the interfaces that `choice` picks.

    It is read as nccl reads it: prefixes of names, with = for whole names and ^ to exclude.
    """
    excludes = choice.startswith("^")
    is_exact = choice.removeprefix("^").startswith("=")
    words = [word.strip() for word in choice.lstrip("^=").split(",") if word.strip()]
    interfaces = psutil.net_if_addrs()
    states = psutil.net_if_stats()
    found: list[_Candidate] = []
    for name, addresses in interfaces.items():
        places = [place for place, word in enumerate(words) if name == word or (name.startswith(word) and not is_exact)]
        if bool(places) == excludes:
            continue
        is_down = name in states and not states[name].isup
        place = min(places, default=0)
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address:
                found.append(_Candidate(is_down, each.address in _LOOPBACK, place, each.family, name, each.address))
    if not found:
        raise LockstepError(
            f"{variable}={os.environ[variable]} picks no interface that has an address on "
            f"{socket.gethostname()}. Choose from {', '.join(interfaces)}."
        )
    return min(found).address


def _wait_for_all(store: Store, names: Sequence[int], timeout: timedelta) -> None:
    """Wait until all members listen, or until one says that it cannot.

    A rank may be late for good reasons, so this has the run's timeout. The connections after it have a short one.
    """
    if store.add("listening", 1) == len(names):
        store.set("verdict", "")
    try:
        store.wait(["verdict"], timeout)
    except RuntimeError as error:
        absent = [name for rank, name in enumerate(names) if not store.check([str(rank)])]
        raise LockstepError(f"The timeout ran out while waiting for {name_ranks(absent)} to connect.") from error
    if store.get("verdict"):
        _raise_verdict(store, len(names))


def _raise_verdict(store: Store, ranks: int) -> NoReturn:
    """Raise the problem that a member has put into the store."""
    problem = store.get("verdict").decode()
    with contextlib.suppress(RuntimeError):  # the store ends with rank 0, so that waits until all have read it
        if store.add("informed", 1) == ranks:
            store.set("all informed", "")
        store.wait(["all informed"], timedelta(seconds=_GREETING_SECONDS))
    raise LockstepError(problem) from None


def _greeting(secret: str, rank: int) -> bytes:
    """What a caller sends first. Only a member of the job can have read the secret from its store."""
    return secret.encode() + rank.to_bytes(8, "little")

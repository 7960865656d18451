"""How a rank finds another, which listens on several addresses.

An address may drop packets in silence. It may also lead elsewhere: a bridge such as docker0 has the same address on
every host. So the caller tries the addresses in order, and begins the next without giving up the last. The listener
speaks first, with a digest of its token. The caller greets it on one connection that has that digest, and sends nothing
on any other.

The token tells a job's ranks from other jobs and from port scanners. It is no authorisation: it lies in torch's store,
which anyone who reaches MASTER_PORT can read and write. Like torch, we trust the network.
"""

import abc
import contextlib
import hashlib
import os
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_lockstep.comm.health import name_ranks
from lightning_lockstep.comm.polling import READ, WRITE

# How long an attempt has to itself before the next begins. A connected one most likely waits for a busy rank.
_HEAD_START_SECONDS = 0.25
_CONNECTED_HEAD_START_SECONDS = 1.0


class Address(NamedTuple):
    """Where a rank listens, as pairs of IP address and port with the best first, and its token."""

    endpoints: Sequence[tuple[str, int]]
    token: str


class Listener(contextlib.ExitStack):
    """A port on each of some IP addresses, until it is closed."""

    def __init__(self, hosts: Iterable[str], backlog: int) -> None:
        super().__init__()
        self.sockets: list[socket.socket] = []
        endpoints = []
        problems = []
        for host in hosts:
            try:
                family, place = _resolve(host, 0)
                port = self.enter_context(socket.create_server(place, family=family, backlog=backlog))
            except OSError as error:  # the address may have gone, or not be ready
                problems.append(error)
                continue
            port.setblocking(False)
            self.sockets.append(port)
            endpoints.append((host, port.getsockname()[1]))
        if not endpoints:
            raise problems[0]
        self.address = Address(endpoints, secrets.token_hex(16))


@dataclass
class _Attempt:
    """A connection that has not shown yet who is at its other end."""

    connection: socket.socket
    host: str
    is_connected: bool
    received: bytes = b""

    def receive(self, size: int) -> bytes | None:
        """Return the first `size` bytes, or None while some have yet to come. Raise if they never will."""
        if not self.is_connected:
            if code := self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            try:
                self.connection.getpeername()
            except OSError:
                return None
            self.is_connected = True
        with contextlib.suppress(BlockingIOError):
            data = self.connection.recv(size - len(self.received))
            if not data:
                raise OSError("the connection was closed")
            self.received += data
        return self.received if len(self.received) == size else None


class Side(abc.ABC):
    """One side of a handshake. It never blocks, so that a rank can call and answer at the same time."""

    def __init__(self) -> None:
        # The finished connections, by peer.
        self.connections: dict[int, socket.socket] = {}
        self._attempts: list[_Attempt] = []

    @property
    @abc.abstractmethod
    def is_done(self) -> bool:
        """Whether it has all its connections, or cannot get them."""

    @abc.abstractmethod
    def advance(self) -> None:
        """Do what can be done without waiting."""

    @abc.abstractmethod
    def problem(self, rank: int, names: Sequence[int]) -> str | None:
        """Say which connections it lacks, if any. `names` are the global ranks."""

    def events(self) -> dict[socket.socket, int]:
        """What it waits for."""
        return {each.connection: READ if each.is_connected else WRITE for each in self._attempts}

    def drop_attempts(self) -> None:
        for attempt in list(self._attempts):
            self._drop(attempt)

    def _drop(self, attempt: _Attempt) -> None:
        self._attempts.remove(attempt)
        attempt.connection.close()

    def _keep(self, attempt: _Attempt, peer: int) -> None:
        attempt.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._attempts.remove(attempt)
        self.connections[peer] = attempt.connection


class Calling(Side):
    """Connects `rank` to `peer`, which listens at `address`."""

    def __init__(self, address: Address, rank: int, peer: int) -> None:
        super().__init__()
        self._peer = peer
        # What has come of each IP address.
        self._outcomes = {host: "no answer" for host, _ in address.endpoints}
        self._untried = list(address.endpoints)
        self._digest = _digest(address.token)
        self._greeting = _greeting(address.token, rank)
        self._last_began = 0.0
        self._begin_those_due()

    @property
    def is_done(self) -> bool:
        return bool(self.connections) or not (self._attempts or self._untried)

    def advance(self) -> None:
        for attempt in list(self._attempts):
            try:
                self._greet_if_right(attempt)
            except OSError as error:
                self._note(attempt.host, error)
                self._drop(attempt)
            if self.connections:
                self.drop_attempts()
                return
        self._begin_those_due()

    def problem(self, rank: int, names: Sequence[int]) -> str | None:
        if self.connections:
            return None
        outcomes = ", ".join(f"{host} ({outcome})" for host, outcome in self._outcomes.items())
        return f"Rank {names[rank]} cannot reach rank {names[self._peer]} at {outcomes}."

    def _begin_those_due(self) -> None:
        while self._untried and self._is_time_for_next():
            host, port = self._untried.pop(0)
            try:
                self._attempts.append(_Attempt(_begin_connecting(host, port), host, is_connected=False))
                self._last_began = time.monotonic()
            except OSError as error:
                self._note(host, error)

    def _greet_if_right(self, attempt: _Attempt) -> None:
        digest = attempt.receive(len(self._digest))
        if digest is None:
            return
        if digest != self._digest:
            raise OSError("another program answered")
        attempt.connection.sendall(self._greeting)
        self._keep(attempt, self._peer)

    def _is_time_for_next(self) -> bool:
        if not self._attempts:
            return True
        head_start = _CONNECTED_HEAD_START_SECONDS if self._attempts[-1].is_connected else _HEAD_START_SECONDS
        return time.monotonic() - self._last_began >= head_start

    def _note(self, host: str, error: OSError) -> None:
        self._outcomes[host] = error.strerror or str(error)


class Answering(Side):
    """Accepts a call from each of `peers`, and drops any other."""

    def __init__(self, listener: Listener, peers: Iterable[int]) -> None:
        super().__init__()
        address = listener.address
        # The peers that have yet to call, by their greetings.
        self._awaited = {_greeting(address.token, peer): peer for peer in peers}
        self._ports = listener.sockets
        self._hosts = [host for host, _ in address.endpoints]
        self._digest = _digest(address.token)
        self._greeting_size = len(_greeting(address.token, 0))

    @property
    def is_done(self) -> bool:
        return not self._awaited

    def events(self) -> dict[socket.socket, int]:
        return super().events() | dict.fromkeys(self._ports, READ)

    def advance(self) -> None:
        for port in self._ports:
            with contextlib.suppress(OSError):  # nobody calls, or the caller has hung up
                connection, (host, *_) = port.accept()
                connection.setblocking(False)
                self._attempts.append(_Attempt(connection, host, is_connected=True))
                connection.sendall(self._digest)
        for attempt in list(self._attempts):
            try:
                greeting = attempt.receive(self._greeting_size)
                if greeting is not None:
                    self._keep(attempt, self._awaited.pop(greeting))
            except (OSError, KeyError):  # the caller has taken another address, or is no peer
                self._drop(attempt)

    def problem(self, rank: int, names: Sequence[int]) -> str | None:
        if not self._awaited:
            return None
        absent = name_ranks(names[peer] for peer in self._awaited.values())
        return f"{absent.capitalize()} could not reach rank {names[rank]} at {', '.join(self._hosts)}."


def _begin_connecting(host: str, port: int) -> socket.socket:
    family, place = _resolve(host, port)
    with socket.socket(family) as connection:
        connection.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            connection.connect(place)
        return connection.dup()


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """An IP address as sockets take it. A link-local one names its interface, which hosts must call alike."""
    family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
    return family, place


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _greeting(token: str, rank: int) -> bytes:
    return token.encode() + rank.to_bytes(8, "little")

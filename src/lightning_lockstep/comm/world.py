"""One run's connections between all ranks: the groups, and the fastest transport for each."""

import hashlib
import logging
import secrets
import socket
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.aborts import Aborts
from lightning_lockstep.comm.backend import backend_for, carries
from lightning_lockstep.comm.bulletin import Bulletin
from lightning_lockstep.comm.channel import Channel
from lightning_lockstep.comm.cpu.host_link import link_hosts
from lightning_lockstep.comm.cpu.network import Network, abort_gloo
from lightning_lockstep.comm.cpu.shared_memory import SharedMemory
from lightning_lockstep.comm.cpu.two_level import TwoLevel
from lightning_lockstep.comm.forks import not_inherited
from lightning_lockstep.comm.group import Group
from lightning_lockstep.comm.health import Health, LinkError
from lightning_lockstep.comm.native import Native
from lightning_lockstep.comm.sockets import connect_neighbours
from lightning_lockstep.comm.stats import CommStats
from lightning_lockstep.comm.transport import CpuTransport

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = timedelta(minutes=30)


class _Namespace(NamedTuple):
    """A name that belongs to one connection of some ranks alone, and the part of the store under it."""

    key: str
    store: Store


class World:
    """The connections of all ranks in torch's default process group. `channel` carries messages on any backend.

    CPU traffic has connections of its own, so it cannot mix with the user's collectives, and a failure can cut it off.
    """

    def __init__(
        self, timeout: timedelta | None = None, shared_memory: bool = True, stats: CommStats | None = None
    ) -> None:
        assert dist.group.WORLD is not None
        self.process_group = dist.group.WORLD
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.timeout = timeout or DEFAULT_TIMEOUT
        self.stats = stats or CommStats()
        self.health = Health()
        self._shared_memory = shared_memory
        self._groups: dict[tuple[str, dist.ProcessGroup], Group] = {}
        self._second_lanes: dict[Group, Group] = {}
        self._natives: list[Native] = []
        self._connections: Counter[str] = Counter()
        self._store = self.process_group.get_group_store()
        # Fresh names keep us clear of what earlier runs left in the store, and of other jobs on this host.
        self._token = str(self._store.add(f"lockstep/runs of rank {self.rank}", 1))
        self.channel = self.new_channel("control", range(self.size), self.health)
        self._token = self.channel.exchange(secrets.token_hex(8).encode())[0].decode()
        self.bulletin = Bulletin(self._new_namespace("bulletin", [0]).store, self.rank, self.health, self.timeout)
        self.aborts = Aborts(self.health, self._new_namespace("aborts", [0]).store, self.timeout.total_seconds())

    @property
    def is_native(self) -> bool:
        """Whether tensors travel by torch's own collectives."""
        return bool(self._natives)

    @property
    def was_destroyed(self) -> bool:
        return self.process_group is not dist.group.WORLD

    def group(self, device: torch.device, process_group: dist.ProcessGroup | None = None) -> Group:
        """Return the group that carries tensors of `device`. Its members must all ask for it, the first time."""
        process_group = process_group or self.process_group
        key = (device.type, process_group)
        if key not in self._groups:
            group = self._new_group(device, process_group)
            group.process_group = process_group
            if group.size < self.size:
                group.all_ranks = self._groups.get((device.type, self.process_group))
            self._groups[key] = group
        return self._groups[key]

    def alone(self) -> Group:
        """The group of this rank alone. Its collectives move nothing."""
        return Group([self.rank], 0, None, self.health, self.stats)

    def second_lane(self, group: Group) -> Group:
        """Return a twin of a group that spans a network, to keep the link busy while the first adds up or waits.

        Any other group is its own second lane.
        """
        if group.overlaps and group not in self._second_lanes:
            self._second_lanes[group] = self._new_cpu_group("second lane", group.ranks)
        return self._second_lanes.get(group, group)

    def new_channel(self, purpose: str, ranks: Sequence[int], health: Health) -> Group:
        """Make a group with a few connections of its own, which are cut when `health` fails. Only members call it."""
        rank = ranks.index(self.rank)
        channel = None
        if len(ranks) > 1:
            channel = Channel(rank, ranks, self.new_sockets(purpose, ranks), self.timeout.total_seconds())
            health.on_failure(channel.abort)
        return Group(ranks, rank, channel, health, self.stats)

    def new_sockets(self, purpose: str, ranks: Sequence[int]) -> dict[int, socket.socket]:
        """Connect this rank to its neighbours among `ranks`, by their positions there. Only those ranks call this."""
        with not_inherited():
            store = self._new_namespace(purpose, ranks).store
            check = self.health.check if self.health.failure is None else None  # else they meet to start afresh
            return connect_neighbours(store, ranks.index(self.rank), ranks, self.timeout, check)

    def count_foreign_collectives(self) -> int:
        """Count the collectives that torch or the user made without us, on the process groups that we use too."""
        return sum(torch_compat.collectives_begun(n.process_group, n.device) - n.calls for n in self._natives)

    def leave(self) -> None:
        """Close the control channel, so that ranks which wait for this one learn that it will never come."""
        if isinstance(self.channel.transport, Channel):
            self.channel.transport.abort()

    def has_left(self, neighbour: int) -> bool:
        """Whether this neighbour has closed the control channel."""
        return isinstance(self.channel.transport, Channel) and self.channel.transport.was_closed_by(neighbour)

    def close(self) -> None:
        """Cut all connections. Ranks that still wait on them raise."""
        self.health.fail("The ranks have been set up anew.")
        self.end_threads()

    def end_threads(self) -> None:
        for group in (*self._groups.values(), *self._second_lanes.values()):
            group.end_thread()

    def _new_group(self, device: torch.device, process_group: dist.ProcessGroup) -> Group:
        ranks = dist.get_process_group_ranks(process_group)
        backends = str(dist.get_backend(process_group))
        backend = backend_for(backends, device)
        if len(ranks) == 1:
            return self.alone()
        if device.type == "cpu" and backend == "gloo":
            return self._new_cpu_group("tensors", ranks)
        if device.type == "cpu" and not carries(backends, device):
            return self.new_channel("tensors", ranks, self.health)
        native = Native(process_group, device, backend)
        self._natives.append(native)
        if device.type != "cpu":
            self.aborts.devices.add(device)
        return Group(ranks, process_group.rank(), native, self.health, self.stats)

    def _new_namespace(self, purpose: str, ranks: Sequence[int]) -> _Namespace:
        name = f"{self._token}/{purpose}/{list(ranks)}"
        self._connections[name] += 1
        key = hashlib.sha256(f"{name}/{self._connections[name]}".encode()).hexdigest()[:24]
        return _Namespace(key, dist.PrefixStore(f"lockstep/{key}", self._store))  # type: ignore[attr-defined]

    def _new_cpu_group(self, purpose: str, ranks: Sequence[int]) -> Group:
        try:
            transport = self._connect(purpose, ranks)
        except LinkError as cause:
            raise self.health.link_error(cause) from None
        overlaps = isinstance(transport, Network | TwoLevel)
        return Group(ranks, ranks.index(self.rank), transport, self.health, self.stats, overlaps)

    def _connect(self, purpose: str, ranks: Sequence[int]) -> CpuTransport:
        """Make the fastest transport for CPU tensors: shared memory, gloo, or both."""
        key, store = self._new_namespace(purpose, ranks)
        with not_inherited():
            gloo = dist.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), self.timeout)
        network = Network(gloo, range(len(ranks)), ranks)
        self.health.on_failure(partial(abort_gloo, gloo))
        if not (self._shared_memory and hasattr(socket, "AF_UNIX")):  # Windows has none
            return network

        def gather(value: int) -> list[int]:
            return [int.from_bytes(message, "little") for message in network.exchange(value.to_bytes(4, "little"))]

        with not_inherited():
            hosts, link = link_hosts(key, network.rank, ranks, gather, self.timeout.total_seconds())
        per_host = hosts.count(0)
        # Each host holds equally many consecutive ranks.
        is_regular = len(hosts) % per_host == 0 and hosts == [rank - rank % per_host for rank in range(len(hosts))]
        if link is None or not is_regular:
            if purpose == "tensors" and len(ranks) == self.size and self.rank == 0:
                are_all_apart = per_host == 1 and is_regular
                reason = "no two ranks share memory" if are_all_apart else "the hosts' ranks are irregular"
                log.info(f"CPU tensors travel over gloo, not through shared memory: {reason}.")
            return network
        self.health.on_failure(link.abort)
        if per_host == len(ranks):
            return SharedMemory(link)
        across = Network(gloo, range(link.rank, len(ranks), per_host), ranks)
        return TwoLevel(inside=SharedMemory(link), across=across, direct=network)

"""All ranks of the job: the groups between them, and the fastest transport for each."""

import hashlib
import logging
import secrets
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from lightning_lockstep.comm.backend import backend_for, carries
from lightning_lockstep.comm.forks import not_inherited
from lightning_lockstep.comm.group import Group
from lightning_lockstep.comm.health import Health, LinkError
from lightning_lockstep.comm.host_link import link_hosts
from lightning_lockstep.comm.native import Native, abort_if_stuck
from lightning_lockstep.comm.network import Gloo, Network, abort_gloo
from lightning_lockstep.comm.shared_memory import SharedMemory
from lightning_lockstep.comm.stats import CommStats
from lightning_lockstep.comm.transport import CpuTransport
from lightning_lockstep.comm.two_level import TwoLevel

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = timedelta(minutes=30)


class World:
    """Lives on torch's default process group. `control` carries CPU tensors and notes, whatever the backend.

    CPU traffic has connections of its own, so it cannot mix with the user's collectives, and a failure can cut it off.
    """

    def __init__(self, timeout: timedelta, shared_memory: bool, stats: CommStats) -> None:
        assert dist.group.WORLD is not None
        self.process_group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.timeout, self.stats = timeout, stats
        self.health = Health()
        # What will, or may, make collective calls in a backward pass. See Note [Late buckets].
        self.backward_traffic: weakref.WeakSet[object] = weakref.WeakSet()
        self._shared_memory = shared_memory
        self._groups: dict[tuple[str, str], Group] = {}
        self._second_lanes: dict[Group, Group] = {}
        self._own_groups: list[Group] = []
        self._accelerator: torch.device | None = None
        self._gloo_count: dict[str, int] = {}
        # Fresh names keep us clear of what an earlier world, or a restarted job, left in the store.
        tokens = [""] * self.size
        dist.all_gather_object(tokens, secrets.token_hex(8))
        self._token = tokens[0]
        self.control = self.new_cpu_group("control")

    def group(self, device: torch.device, process_group: dist.ProcessGroup | None = None) -> Group:
        """The group that carries tensors of `device`. Its members must all ask for it, the first time."""
        process_group = process_group or self.process_group
        key = (device.type, process_group.group_name)
        if key not in self._groups:
            ranks = dist.get_process_group_ranks(process_group)
            backends = str(dist.get_backend(process_group))
            backend = backend_for(backends, device)
            if device.type == "cpu" and (backend == "gloo" or not carries(backends, device)):
                self._groups[key] = self.new_cpu_group("tensors", ranks)
            else:
                if device.type != "cpu":
                    self._accelerator = device
                transport = Native(process_group, backend) if len(ranks) > 1 else None
                self._groups[key] = Group(ranks, process_group.rank(), transport, self.health, self.stats)
        return self._groups[key]

    def second_lane(self, group: Group) -> Group:
        """A twin of a group that spans a network, to keep the link busy while the first adds up or waits."""
        if group.overlaps and group not in self._second_lanes:
            self._second_lanes[group] = self.new_cpu_group("second lane", group.ranks)
        return self._second_lanes.get(group, group)

    def new_cpu_group(self, purpose: str, ranks: Sequence[int] | None = None) -> Group:
        """A group with connections of its own, such as a background thread needs. Only its members call this."""
        ranks = ranks or range(self.size)
        try:
            transport = self._connect(purpose, ranks) if len(ranks) > 1 else None
        except LinkError as cause:
            raise self.health.link_error(cause) from None
        overlaps = isinstance(transport, Network | TwoLevel)
        self._own_groups.append(Group(ranks, ranks.index(self.rank), transport, self.health, self.stats, overlaps))
        return self._own_groups[-1]

    def new_gloo(self, purpose: str, ranks: Sequence[int]) -> tuple[str, Gloo]:
        """Bare gloo connections between `ranks`, and a name that is theirs alone."""
        name = f"{self._token}/{purpose}/{list(ranks)}"
        self._gloo_count[name] = self._gloo_count.get(name, 0) + 1
        key = hashlib.sha256(f"{name}/{self._gloo_count[name]}".encode()).hexdigest()[:24]
        store = dist.PrefixStore(f"lockstep/{key}", self.process_group.get_group_store())  # type: ignore[attr-defined]
        with not_inherited():
            return key, dist.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), self.timeout)

    def note_exception(self) -> None:
        self.health.saw_exception = True
        if self._accelerator is not None and self.size > 1:
            abort_if_stuck(self._accelerator)

    def close(self) -> None:
        self.health.fail("The ranks have been set up anew.")
        for group in self._own_groups:
            group.close()

    def _connect(self, purpose: str, ranks: Sequence[int]) -> CpuTransport:
        key, gloo = self.new_gloo(purpose, ranks)
        network = Network(gloo, range(len(ranks)), ranks)
        self.health.on_failure(partial(abort_gloo, gloo))
        if not self._shared_memory:
            return network

        def gather(value: int) -> list[int]:
            return [int.from_bytes(note, "little") for note in network.exchange(value.to_bytes(4, "little"))]

        with not_inherited():
            hosts, link = link_hosts(key, network.rank, ranks, gather, self.timeout.total_seconds())
        per_host = hosts.count(0)
        regular = len(hosts) % per_host == 0 and hosts == [rank - rank % per_host for rank in range(len(hosts))]
        if link is None or not regular:
            if purpose == "control" and self.rank == 0:
                reason = "no two ranks share memory" if per_host == 1 and regular else "the hosts' ranks are irregular"
                log.info(f"CPU tensors travel over gloo, not through shared memory: {reason}.")
            return network
        self.health.on_failure(link.abort)
        if per_host == len(ranks):
            return SharedMemory(link)
        return TwoLevel(SharedMemory(link), Network(gloo, range(link.rank, len(ranks), per_host), ranks))


_world: World | None = None


def open_world(timeout: timedelta | None = None, shared_memory: bool = True, stats: CommStats | None = None) -> World:
    """Connect all ranks, in place of the last world. Every rank calls it."""
    global _world
    previous = _world
    _world = World(timeout or DEFAULT_TIMEOUT, shared_memory, stats or CommStats())
    if previous is not None:
        previous.close()
    return _world


def existing_world() -> World | None:
    """The world on today's default process group, if one has been opened."""
    return _world if _world is not None and _world.process_group is dist.group.WORLD else None


def current_world() -> World:
    """Look the world up at each use: a later run replaces it."""
    if not dist.is_initialized():
        raise RuntimeError("There is no process group. Call torch.distributed.init_process_group() first.")
    return existing_world() or open_world()

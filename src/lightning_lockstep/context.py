"""The `ParallelContext`: all that the parts of a run need to know about the ranks. It is made once and passed down."""

import contextlib
import enum
import itertools
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import CommStats, Group, World, name_ranks
from lightning_lockstep.comm.native import try_collective
from lightning_lockstep.control import Call, Control, Safeguards
from lightning_lockstep.control.call_log import ADVICE

_START_UP_SECONDS = 60.0


@dataclass(frozen=True)
class Mesh:
    """FSDP2 is shown `shards` alone. The mean over `replicas` is ours to take, so that it can be compressed."""

    shards: DeviceMesh
    replicas: dist.ProcessGroup | None
    whole: DeviceMesh
    # Whether units are resharded after their forward pass, and among whom: see Note [Secondary shards].
    reshards: bool = True
    secondary: dist.ProcessGroup | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.size() // self.shards.size(), self.shards.size()


class Shares(enum.Enum):
    """What the data that this rank is working on is like. See Note [Padding]."""

    EVEN = enum.auto()
    UNEVEN = enum.auto()  # from an evaluation that has lost its padding, until training goes on
    PADDING = enum.auto()  # in a spare batch
    ONLY_PADDING = enum.auto()  # at the end of an evaluation that had no other batch


class Gathers(Protocol):
    def wait_for_gathers(self) -> None: ...


@dataclass(eq=False)
class Job:
    """What lasts as long as torch's default process group. A model that one run sets up may be used in the next."""

    control: Control
    subgroups: dict[object, dist.ProcessGroup] = field(default_factory=dict)
    tried_devices: set[torch.device] = field(default_factory=set)
    # What will, or may, make collective calls in a backward pass. See Note [Late buckets].
    backward_traffic: "weakref.WeakSet[object]" = field(default_factory=weakref.WeakSet)
    # Counts the edits of shards, after which gathered copies are stale.
    edits: int = 0
    # Those of them that may have changed weights, and that every rank is sure to have counted.
    shared_edits: int = 0
    # For each model whose shards a stream may still be reading, for a gather that was begun ahead.
    being_gathered: "weakref.WeakSet[Gathers]" = field(default_factory=weakref.WeakSet)
    # Whether a shard was ever differentiated outside its unit. Such gradients reach `.grad` at any time.
    has_outside_gradients: bool = False
    # Whether `autograd.grad` was asked for a shard's gradient. It returns this rank's own.
    has_local_gradients: bool = False
    has_weighted_losses: bool = False
    shares: Shares = Shares.EVEN
    warned: set[str] = field(default_factory=set)
    is_running: bool = False
    loader_numbers: Iterator[int] = field(default_factory=itertools.count)

    @contextlib.contextmanager
    def showing(self, shares: Shares) -> Iterator[None]:
        before, self.shares = self.shares, shares
        try:
            yield
        finally:
            self.shares = before

    def note_edit(self, is_shared: bool = True) -> None:
        self.edits += 1
        self.shared_edits += is_shared
        self.control.note_edit()

    def before_edit(self, is_shared: bool = True) -> None:
        self.note_edit(is_shared)
        while self.being_gathered:
            self.being_gathered.pop().wait_for_gathers()


@dataclass(frozen=True)
class ParallelContext:
    """Calls are matched among all ranks. Gradients, samples and logged values are shared out among `data_ranks`.

    Today those are all ranks too, which None stands for. Ranks that split one layer would have the same data.
    """

    job: Job
    device: torch.device
    safeguards: Safeguards = field(default_factory=Safeguards)
    mesh: Mesh | None = None
    data_ranks: dist.ProcessGroup | None = None
    ranks_per_node: int | None = None  # None stands for one node

    # For code that is handed nothing but a module or a tensor: public functions, and torch's calls on a shard.
    latest: ClassVar["ParallelContext | None"] = None

    @classmethod
    def start(
        cls,
        device: torch.device,
        safeguards: Safeguards,
        timeout: timedelta | None = None,
        shared_memory: bool = True,
        stats: CommStats | None = None,
        ranks_per_node: int | None = None,
    ) -> "ParallelContext":
        """Connect all ranks anew. Every rank calls it."""
        torch_compat.require(torch_compat.Feature.EVERY_RUN)
        if cls.latest is None:
            torch_compat.warn_if_untested()
        connect = partial(World, timeout, shared_memory, stats)
        if (last := cls.existing()) is not None:
            last.control.reconnect(connect)
            last.job.shares, last.job.warned, last.job.loader_numbers = Shares.EVEN, set(), itertools.count()
        elif cls.latest is not None:
            cls.latest.control.stop_watchdog()
            cls.latest.world.close()
        cls.latest = cls(
            last.job if last else Job(Control(connect())), device, safeguards, ranks_per_node=ranks_per_node
        )
        return cls.latest

    @classmethod
    def existing(cls) -> "ParallelContext | None":
        """The latest, unless its process group has been destroyed since."""
        return cls.latest if cls.latest is not None and cls.latest.world.process_group is dist.group.WORLD else None

    @classmethod
    def current(cls) -> "ParallelContext":
        if not dist.is_initialized():
            raise RuntimeError("There is no process group. Call torch.distributed.init_process_group() first.")
        return cls.existing() or cls.start(torch.device("cpu"), Safeguards())

    def __deepcopy__(self, memo: object) -> "ParallelContext":
        return self

    @property
    def control(self) -> Control:
        return self.job.control

    @property
    def world(self) -> World:
        return self.job.control.world

    def group(self, device: torch.device | None = None, ranks: dist.ProcessGroup | None = None) -> Group:
        """Of all ranks and for this run's device, unless others are given."""
        return self.job.control.world.group(device or self.device, ranks)

    def data_group(self, device: torch.device | None = None) -> Group:
        return self.group(device, self.data_ranks)

    def subgroup(self, rows: torch.Tensor, purpose: str = "") -> dist.ProcessGroup:
        """The row of ranks that this one is in. Every rank calls it.

        Each `purpose` has groups of its own, so that its traffic need not take turns with another's.
        """
        world, made = self.world, self.job.subgroups
        if len(rows) == 1:
            return world.process_group
        key = (str(rows.tolist()), purpose, world.timeout)
        if key not in made:
            made[key], _ = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=world.timeout)
        return made[key]

    def own_node(self, purpose: str) -> dist.ProcessGroup | None:
        """None unless there are several nodes, of several ranks each. Every rank calls it."""
        size, per_node = self.world.size, self.ranks_per_node or 1
        if size % per_node or not 1 < per_node < size:
            return None
        return self.subgroup(torch.arange(size, device="cpu").view(-1, per_node), purpose)

    def gather_by_data(self, name: str, value: Any) -> list[Any]:
        """A sync point that returns one value for each share of the data."""
        values = self.control.sync(name, value)
        return [values[rank] for rank in self.data_group().ranks]

    def announce(self, call: Call | str, advice: str = ADVICE) -> None:
        if self.safeguards.match_calls:
            self.job.control.announce(call, advice)

    def warn_once(self, cause: str, message: str) -> None:
        """On rank 0, once a run."""
        if self.world.rank == 0 and cause not in self.job.warned:
            self.job.warned.add(cause)
            warnings.warn(message, stacklevel=3)

    def try_device(self) -> None:
        """Make sure that the device's backend works, before a run can hang in it. Every rank calls it."""
        if self.group().transport_is_ours or self.world.size == 1 or self.device in self.job.tried_devices:
            return
        self.control.sync("trying the backend")
        seconds = min(_START_UP_SECONDS * (1 + self.world.size / 500), self.world.timeout.total_seconds())
        trials = self.control.sync("having tried the backend", try_collective(self.device, seconds))
        if problems := {rank: trial.problem for rank, trial in enumerate(trials) if trial.problem}:
            raise self.world.health.error(
                f"The ranks reach each other, but a first collective on {dist.get_backend()} failed on "
                f"{name_ranks(problems)}: {problems[min(problems)]}. Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and "
                "CUDA_VISIBLE_DEVICES on those nodes. NCCL_DEBUG=INFO shows what nccl tries, and NCCL_IB_DISABLE=1 or "
                "NCCL_P2P_DISABLE=1 rules a transport out."
            )
        self.job.tried_devices.add(self.device)
        if unrecorded := [rank for rank, trial in enumerate(trials) if not trial.was_recorded]:
            self.warn_once(
                "flight recorder",
                f"torch's flight recorder does not list the collectives of {dist.get_backend()} on "
                f"{name_ranks(unrecorded)}. So deadlocks inside them will not be named, and end only at the timeout of "
                f"{self.world.timeout.total_seconds():g} s. If TORCH_FR_BUFFER_SIZE or TORCH_NCCL_TRACE_BUFFER_SIZE is "
                "0, unset it.",
            )

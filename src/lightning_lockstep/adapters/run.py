"""What all strategies share: their common arguments, and starting and ending a run of the ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from lightning_lockstep.adapters.lightning_compat.contract import Namespace, check_contract
from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.adapters.modules import averagers
from lightning_lockstep.adapters.processes import answer_for_children, share_cores
from lightning_lockstep.checkpoint import wait_for_saves
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import check_backend
from lightning_lockstep.comm.rendezvous import fresh_store, store_outlives_ranks
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Safeguards
from lightning_lockstep.replication.gradients import Averager

_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "state_dict_type": ("full", "sharded"),
    "start_method": ("popen", "spawn", "fork", "forkserver"),
    "shared_memory": (True, False),
    "async_save": (True, False),
}


@dataclass
class Settings:
    """The arguments that DDP and FSDP have in common."""

    process_group_backend: str | None
    timeout: timedelta | None
    start_method: str
    compression: Compressor | None
    shared_memory: bool
    state_dict_type: str
    async_save: bool
    safeguards: Safeguards

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name}={value!r} is unknown. Choose one of {', '.join(map(repr, choices))}.")
        if (timeout := self.timeout) is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(f"timeout must be a positive timedelta, such as timedelta(minutes=5), not {timeout!r}.")
        if not isinstance(given := self.safeguards, Safeguards | None):
            raise TypeError(f"safeguards must be a lockstep.Safeguards, such as Safeguards.off(), not {given!r}.")
        self.safeguards, self.compression = self.safeguards or Safeguards(), make_compressor(self.compression)


def take_common_arguments(arguments: dict[str, Any], namespace: Namespace) -> tuple[Settings, dict[str, Any]]:
    """Takes ours and Lightning's out of a constructor's arguments."""
    check_contract(namespace)
    ours, other = ("precision", "precision_plugin") if namespace.is_fabric else ("precision_plugin", "precision")
    if arguments.pop(other):
        raise TypeError(f"This strategy takes its precision plugin as {ours}=, not as {other}=.")
    lightnings = {name: arguments[name] for name in ("process_group_backend", "timeout", "start_method")}
    lightnings |= {name: arguments.pop(name) for name in (*_LIGHTNINGS, ours)}
    return Settings(**{field.name: arguments.pop(field.name) for field in fields(Settings)}), lightnings


class Strategy(Protocol):
    """What the Trainer's and Fabric's DDP strategies both have, and our counters."""

    comm_stats: CommStats

    @property
    def root_device(self) -> torch.device: ...
    @property
    def num_processes(self) -> int: ...
    @property
    def launcher(self) -> object: ...
    def _get_process_group_backend(self) -> str: ...


@dataclass
class Run:
    """A Trainer starts one for each `fit`, `validate`, `test` and `predict`, and Fabric one at its launch."""

    settings: Settings
    started: ParallelContext | None = field(default=None, repr=False)
    # The job is ending, and rank 0 saves without the others.
    is_alone: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"started": None}  # connections stay in their process

    @property
    def context(self) -> ParallelContext:
        return self.started or ParallelContext.current()

    @property
    def is_connected(self) -> bool:
        if self.started is not None and self.started.world.process_group is not dist.group.WORLD:
            self.started = None
        return not self.is_alone and (self.started or ParallelContext.existing()) is not None

    def start(self, strategy: Strategy, make_process_group: Callable[[], None]) -> ParallelContext:
        settings, safeguards = self.settings, self.settings.safeguards
        check_backend(backend := strategy._get_process_group_backend(), strategy.root_device)
        if dist.is_initialized() and settings.process_group_backend and dist.get_backend().lower() != backend.lower():
            raise ValueError(
                f"process_group_backend={backend!r}, but a process group on {dist.get_backend()} already exists. "
                "Leave the argument out, or call torch.distributed.destroy_process_group() first."
            )
        wait_for_saves()
        share_cores(strategy.num_processes)
        with Patches() as patches:
            if store_outlives_ranks():
                patches.wrap(dist, "init_process_group", _init_with_fresh_store)
            make_process_group()
        if safeguards.watch_ranks:
            answer_for_children(strategy.launcher)
        device, stats = strategy.root_device, strategy.comm_stats
        context = self.started = ParallelContext.start(
            device, safeguards, settings.timeout, settings.shared_memory, stats
        )
        context.group()
        context.control.start_watchdog(
            safeguards.warn_after if safeguards.watch_ranks else None, safeguards.match_calls
        )
        context.try_device()
        return context

    def averager_for(self, module: nn.Module, precision: Any) -> Averager:
        """Each module has a compressor of its own, for as long as it trains under this strategy."""
        if module not in averagers or averagers[module].template is not self.settings.compression:
            averagers[module] = Averager(self.settings.compression)
        averager, scaler, device = averagers[module], getattr(precision, "scaler", None), self.context.device
        averager.loss_scale = lambda: scaler and scaler.scale(torch.ones((), device=device))
        averager.begun = False
        return averager


def _init_with_fresh_store(init: Any, *args: Any, **kwargs: Any) -> None:
    store = fresh_store(kwargs["rank"], kwargs["world_size"], kwargs["timeout"] or DEFAULT_TIMEOUT)
    init(*args, store=store, **kwargs)

"""Starting and ending a run of the ranks."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lockstep.checkpoint import wait_for_saves
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import backend_for, check_backend
from lightning_lockstep.comm.rendezvous import fresh_store, store_outlives_ranks
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data import seeds
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.plateau import step_plateaus_together
from lightning_lockstep.numerics.step import Numerics
from lightning_lockstep.patches import Patches
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.sharding import global_hooks
from lightning_lockstep.strategies.models import averagers
from lightning_lockstep.strategies.options import Settings, as_timeout
from lightning_lockstep.strategies.processes import answer_for_children, ending_with_launcher, share_cores


class Strategy(Protocol):
    """What the Trainer's and Fabric's DDP strategies both have, and our counters."""

    comm_stats: CommStats
    _timeout: timedelta | None
    _process_group_backend: str | None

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
    needs_own_seed: bool = False
    reseeding: seeds.Reseeding | None = field(default=None, repr=False)
    numerics: Numerics | None = field(default=None, repr=False)
    # What the planner chose, for checkpoints.
    plan: dict[str, Any] | None = None
    # The last batch, to explain running out of memory.
    batch: Any = field(default=None, repr=False)
    has_explained_memory: bool = False
    # They are undone when the run ends.
    patches: Patches = field(default_factory=Patches, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "started": None,
            "numerics": None,
            "batch": None,
            "patches": Patches(),
        }  # they stay in their process

    @property
    def context(self) -> ParallelContext:
        return self.started or ParallelContext.current()

    @property
    def is_connected(self) -> bool:
        if self.started is not None and self.started.world.process_group is not dist.group.WORLD:
            self.started = None
        return not self.is_alone and (self.started or ParallelContext.existing()) is not None

    def start(
        self,
        strategy: Strategy,
        make_process_group: Callable[[], None],
        parts: Callable[[], list[Parallel]],
        optimizers: Callable[[], list[Optimizer]],
    ) -> ParallelContext:
        settings, safeguards = self.settings, self.settings.safeguards
        self.patches.close()
        if safeguards.watch_ranks:
            answer_for_children(strategy.launcher)
        device, timeout = strategy.root_device, as_timeout(strategy._timeout)
        strategy._timeout = timeout
        self._check_backend(strategy)
        wait_for_saves()
        share_cores(strategy.num_processes)
        self.reseeding = reseeding = seeds.Reseeding()
        with Patches() as patches, ending_with_launcher(safeguards.watch_ranks):
            if store_outlives_ranks():
                patches.wrap(dist, "init_process_group", _init_with_fresh_store)
            make_process_group()
            context = ParallelContext.start(
                device, safeguards, timeout, settings.shared_memory, strategy.comm_stats, strategy.num_processes
            )
        self.started, context.job.is_running = context, True
        context.group()
        context.control.start_watchdog(
            safeguards.warn_after if safeguards.watch_ranks else None, safeguards.match_calls
        )
        context.try_device()
        reseeding.has_happened()
        self.numerics = Numerics(context, parts, optimizers, self.patches)
        if safeguards.match_logs and context.world.size > 1:
            step_plateaus_together(context, parts, self.patches)
        return context

    def backward(self, loss: Tensor, args: Any, kwargs: Any, divided_by: int = 1) -> AbstractContextManager[None]:
        """`args` and `kwargs` are those for `loss.backward`."""
        is_scaled = (args[0] if args else kwargs.get("gradient")) is not None
        return nullcontext() if self.numerics is None else self.numerics.backward(loss, divided_by, is_scaled)

    def check_drift(self) -> None:
        if self.numerics is not None:
            self.numerics.check_drift()

    def before_update(self, optimizer: Optimizer) -> None:
        if self.numerics is not None:
            self.numerics.before_update(optimizer)

    def note_batch(self, batch: Any) -> None:
        self.batch = batch
        self.take_own_seed()
        if self.numerics is not None:
            self.numerics.audit.note_batch(batch)

    def compare_seeds(self) -> None:
        """Every rank calls it."""
        self.needs_own_seed = self.settings.seed_per_rank and seeds.draws_like_rank_0(self.context)

    def take_own_seed(self) -> None:
        """Only when training begins, so that data which is split after set-up is split alike."""
        if self.needs_own_seed:
            self.needs_own_seed = False
            seeds.take_own_seed(self.context)

    def undo_reseeding(self) -> None:
        reseeding, self.reseeding = self.reseeding, None
        if reseeding is not None and self.settings.safeguards.keep_order:
            reseeding.undo(self.context)

    def report(self, exception: BaseException) -> None:
        if self.started is not None:
            self.started.control.report_exception(exception)

    def end(self) -> None:
        """No thread is left. The connections stay, for a model that stays sharded."""
        self.patches.close()
        self.numerics = self.batch = None
        self.has_explained_memory = False
        if self.started is not None:
            self.started.job.is_running = False
            self.started.control.stop_watchdog()
            self.started.world.end_threads()
        global_hooks.remove_unless_needed()

    def _check_backend(self, strategy: Strategy) -> None:
        backend, device = strategy._get_process_group_backend(), strategy.root_device
        if not dist.is_initialized():
            check_backend(backend, device)
            return
        existing = str(dist.get_backend())
        if (
            self.started is None
            and strategy._process_group_backend
            and backend_for(backend, device) != backend_for(existing, device)
        ):
            warnings.warn(
                f"process_group_backend={backend!r} has no effect: a process group on {existing} already exists. "
                "Leave the argument out, or call torch.distributed.destroy_process_group() first.",
                stacklevel=2,
            )

    def averager_for(self, module: nn.Module, precision: Any, own: Averager | None = None) -> Averager:
        """Each module has a compressor of its own, for as long as it trains under this strategy.

        `own` is one that the module was given before. It serves unless the strategy compresses.
        """
        if own is not None and self.settings.compression is None:
            averagers[module] = own
        elif module not in averagers or averagers[module].template is not self.settings.compression:
            averagers[module] = Averager(self.settings.compression)
        averager, scaler, device = averagers[module], getattr(precision, "scaler", None), self.context.device
        averager.loss_scale = lambda: scaler and scaler.scale(torch.ones((), device=device))
        averager.begun = False
        return averager


def _init_with_fresh_store(init: Any, *args: Any, **kwargs: Any) -> None:
    store = fresh_store(kwargs["rank"], kwargs["world_size"], kwargs["timeout"] or DEFAULT_TIMEOUT)
    init(*args, store=store, **kwargs)

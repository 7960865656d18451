"""Keeps the link busy while the optimizer steps.

Note [Early gathers]
The optimizer steps the units that run first before all others, and their gathers begin at once. The messages lie beside
FSDP2, which knows nothing of them, and only the next forward pass with gradients reads them. All ranks must use them or
none, so the loop that asks for them must let the ranks compare `is_stale` after the last hook that could edit weights.
"""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch.optim import Optimizer

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.optimizers import Stage, stepping_first
from lightning_lockstep.sharding.unit import Unit

_LONGEST_REST = 128


class EarlyGathers:
    def __init__(self, context: ParallelContext) -> None:
        self._context, self._job = context, context.job
        self._writes: dict[Unit, int] = {}
        self._edits = 0
        # After wasted gathers some steps go without, and twice as many each time.
        self._rest = self._last_rest = 0

    def during_step(self, models: Iterable[ShardedModel], optimizer: Optimizer) -> AbstractContextManager[object]:
        """The gradients are final. Every rank calls it."""
        if self._writes:
            self.forget()
        self._rest = max(self._rest - 1, 0)
        units = [unit for model in models for unit in model.first_units()] if not self._rest else []
        if not units:
            return nullcontext()
        stepped = set(map(id, parameters_of(optimizer)))
        units = [unit for unit in units if all(id(p) in stepped or not p.requires_grad for p in unit.fsdp.parameters)]
        stages = [Stage(set(map(id, unit.fsdp.parameters)), functools.partial(self._start, unit)) for unit in units]
        return stepping_first(optimizer, stages)

    @property
    def is_stale(self) -> bool:
        """On this rank. An edit through a lent shard need leave no trace."""
        job, writes = self._job, self._writes
        return bool(writes) and (
            job.edits != self._edits
            or job.has_lent_shards
            or any(unit.fsdp.count_writes() != count for unit, count in writes.items())
        )

    def drop(self) -> None:
        """Every rank calls it."""
        if self._writes and self.forget():
            self._context.control.log.expect_nothing()

    def forget(self) -> bool:
        """Whether any was wasted."""
        unused = [unit for unit in self._writes if unit.all_gather.drop_early()]
        self._writes.clear()
        self._rest = self._last_rest = min(2 * self._last_rest or 1, _LONGEST_REST) if unused else 0
        return bool(unused)

    def _start(self, unit: Unit) -> None:
        self._context.announce(f"gathering {unit.label} for the next step")
        # The end of the optimizer's step counts as an edit.
        unit.all_gather.start_early(self._job.shared_edits + 1)
        self._edits, self._writes[unit] = self._job.edits + 1, unit.fsdp.count_writes()

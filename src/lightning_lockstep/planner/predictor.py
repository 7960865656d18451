"""Predicts the memory of one step under any options, from as few rehearsals as it can."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from lightning_lockstep import torch_compat
from lightning_lockstep.planner.layout import Cluster, Layout
from lightning_lockstep.planner.passes import activation_peak
from lightning_lockstep.planner.rehearsal import Rehearsal, Trace, Untraceable, Update, interpolated, spliced
from lightning_lockstep.planner.step import Step
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.plan import plan_units
from lightning_lockstep.sharding.setup.policies import apply_policy, repeated_blocks
from lightning_lockstep.sharding.setup.precision import Precision

# A prediction misses kernels' workspaces, and on a GPU the gaps in its allocator too.
_MARGIN_ON_DEVICES, _MARGIN_ON_CPU = 1.10, 1.05
_LARGEST_BATCH = 2**24


class Predictor:
    """`options` fix the units. In the methods, options of None stand for DDP."""

    def __init__(
        self,
        step: Step,
        options: ShardingOptions,
        precision: Precision,
        cluster: Cluster,
        device: torch.device,
        budget: int,
        accumulation: int = 1,
    ) -> None:
        torch_compat.require(torch_compat.Feature.PLANNER)
        self.step, self.options, self.cluster, self.accumulation = step, options, cluster, accumulation
        root, self._precision = step.module, precision
        self._plan = plan_units(root, options, precision, not getattr(root, "automatic_optimization", True))
        self.blocks = repeated_blocks(root)
        self._rehearsal = Rehearsal(step, device, cluster.is_accelerated, budget, {*self._plan.units, *self.blocks})
        self._paths = {module: path for path, module in root.named_modules()}
        self._traces: dict[object, Trace | Untraceable] = {}
        self._far_size = 0

    @property
    def has_example(self) -> bool:
        return self.step.example is not None

    @functools.cached_property
    def update(self) -> Update:
        return self._rehearsal.update()

    def room_in(self, limit: int) -> float:
        """The largest prediction that counts as fitting."""
        return limit / (_MARGIN_ON_DEVICES if self.cluster.is_accelerated else _MARGIN_ON_CPU)

    def layout(self, options: ShardingOptions | None, cluster: Cluster | None = None) -> Layout:
        plan, root = self._plan if options else None, self.step.module
        given = options or ShardingOptions(compression=self.options.compression)
        return Layout(root, plan, given, self._precision, cluster or self.cluster, self.accumulation)

    def peak(self, options: ShardingOptions | None, cluster: Cluster | None = None) -> int:
        return self.layout(options, cluster).peak(self.trace(options), self.update)

    def trace(self, options: ShardingOptions | None, size: int | None = None) -> Trace | None:
        if not self.has_example:
            return None
        policy = options.activation_checkpointing_policy if options else None
        is_cast = options is not None or self._precision.inner.param_dtype is None
        run = functools.partial(self._rehearse, size or self.step.batch_size, is_cast)
        if isinstance(policy, int) and 0 < policy < len(self.blocks):
            return spliced(run(()), run(tuple(self.blocks)), [self._paths[block] for block in self.blocks], policy)
        return run(
            () if policy is None else tuple(apply_policy("activation_checkpointing_policy", policy, self.step.module))
        )

    def largest_batch(self, options: ShardingOptions | None, limit: int) -> int | None:
        """None if the example's size cannot be varied."""
        layout, room, size = self.layout(options), self.room_in(limit), self.step.batch_size
        if layout.peak(None, self.update) > room:
            return 0
        if not size or (trace := self.trace(options)) is None:
            return None

        def fits(trace: Trace | None) -> bool:
            return layout.peak(trace, self.update) <= room

        try:
            if fits(trace):
                other = self._size_that_is_too_large(
                    lambda size: fits(self.trace(options, size)), size, room / activation_peak(trace)
                )
            elif not (other := min(size - 1, 2)):  # BatchNorm may refuse one row
                return 0
            others = self.trace(options, other)
            assert others is not None
            if activation_peak(others) == activation_peak(trace):
                return None

            def is_too_large(rows: int) -> bool:
                return not fits(interpolated(trace, others, (rows - size) / (other - size)))

            return bisect.bisect_left(range(1, _LARGEST_BATCH + 1), True, key=is_too_large)
        except Untraceable:
            return None

    def _size_that_is_too_large(self, fits: Callable[[int], bool], size: int, factor: float) -> int:
        """A peak is convex in the size, so between two traced sizes we err on the safe side. A real run stays small."""
        if self._rehearsal.is_real:
            return 2 * size
        self._far_size = self._far_size or min(round(size * (2 * factor + 1)), _LARGEST_BATCH)
        while self._far_size < _LARGEST_BATCH and fits(self._far_size):
            self._far_size *= 16
        return self._far_size

    def _rehearse(self, size: int | None, is_cast: bool, recomputed: tuple[nn.Module, ...]) -> Trace:
        if (key := (size, is_cast, recomputed)) not in self._traces:
            precision = self._precision if is_cast else Precision.resolve(None, None)
            gathered = [parameter for parameters in self._plan.units.values() for parameter in parameters]
            try:
                self._traces[key] = self._rehearsal.trace(size, recomputed, precision, gathered)
            except Untraceable as error:
                self._traces[key] = error
        if isinstance(found := self._traces[key], Untraceable):
            raise found
        return found

    def recomputing(self, options: ShardingOptions, count: int) -> ShardingOptions:
        return replace(options, activation_checkpointing_policy=count or None)

"""A unit's reduce-scatter: which gradients FSDP2 is to reduce, and the object that it calls to carry them.

Note [Reducing in the background]
FSDP2 hands the reduced buffer out as `.grad` without reading it, unless it must cast, divide, accumulate or call a
hook. So between CPU hosts the buffer can be filled while the backward pass goes on.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group, Pending
from lightning_lockstep.compression.compressor import Scattered
from lightning_lockstep.control import Phase
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.sharding.running.buffers import Buffers
from lightning_lockstep.sharding.running.held_back import HeldBack, set_gradient
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

_JOBS_AHEAD = 2


class BackgroundJobs:
    """The reductions of a model that are still under way."""

    def __init__(self) -> None:
        self._pending: list[Pending] = []

    def add(self, pending: Pending | None) -> None:
        if pending is not None:
            self._pending.append(pending)

    def wait(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            self._pending.pop(0).wait()


@dataclass
class _ComingReduction:
    """One reduction, from its preparation to its last collective."""

    layout: list[Scattered]
    dtype: torch.dtype | None  # of the shards' gradients
    in_background: bool
    scatter: Pending | None = None

    @property
    def length(self) -> int:
        return sum(each.padded for each in self.layout)


class Reduction:
    """Averages a unit's gradients: within the shard group, then across the replicas."""

    def __init__(self, unit: "Unit", held_back: HeldBack) -> None:
        self._unit = unit
        self._model = unit.model
        self._weights = unit.weights
        self._held_back = held_back
        self._names = [service.name for service in self._weights.services]
        self._layout = [
            Scattered(name, local_tensor(shard).shape, TensorLayout.of(shard).padded_numel, shard.shape)
            for name, shard in zip(self._names, self._weights.shards, strict=True)
        ]
        self._coming: _ComingReduction | None = None
        self._results = Buffers(self._model.buffers.keeps)
        self._stream: torch.Stream | None = None  # on which FSDP2 last wrote the shards' gradients

        mesh = unit.device_mesh
        self._has_replicas = self._model.dims.replicate.size > 1 and mesh.size() < self._model.dims.loss.size
        # Without a shard group FSDP2 scatters nothing, and on a mesh of the user's it goes on to all-reduce.
        self._ends_in_hook = self._has_replicas or mesh.size() == 1 or mesh.ndim > 1
        unit.fsdp.controls.set_custom_reduce_scatter(self)
        if self._ends_in_hook:
            unit.fsdp.controls.set_all_reduce_hook(self._after_scatter)

    def unreduced(self) -> list[str]:
        """The parameters whose gradients have not been reduced: so far in this pass, or under no-sync."""
        return [name for name, copy in zip(self._names, self._weights.copies, strict=False) if copy.grad is not None]

    def prepare(self, used: Collection[str] | None = None) -> None:
        """Give the copies the gradients that all ranks will reduce. Under no-sync, hold them back instead.

        FSDP2 reduces whatever gradients the copies have, and all ranks must reduce the same ones. `used` has those that
        any rank has, if the ranks have agreed on it already.
        """
        if not self._unit.fsdp.reduces.is_on:
            self._held_back.hold()
            return
        self._held_back.release(self._model.has_outside_gradients)
        present = [copy.grad is not None for copy in self._weights.copies] or [False] * len(self._names)
        with torch_compat.without_subclass_hooks():
            if not self._model.context.safeguards.match_calls:
                wanted = present
            elif used is not None:
                wanted = [name in used for name in self._names]
            else:
                wanted = self._choose(present)
            if any(wanted):
                self._unit.let_train(list(compress(self._weights.shards, wanted)))
                _fill_in_zeros(list(compress(self._weights.copies, wanted)))
                self._coming = self._begin_reduction(wanted)

    def wait(self) -> None:
        """Make the current stream wait for the last reduction, which writes the shards' gradients."""
        if self._stream is not None:
            torch.accelerator.current_stream(self._stream.device).wait_stream(self._stream)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Give FSDP2 a buffer. It asks for the whole gradients', and then for the smaller one that becomes `.grad`."""
        is_result = self._coming is not None and size[0] == self._coming.length
        return (self._results if is_result else self._model.buffers).take(size, dtype, device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        averager = self._model.averager
        shards = self._model.context.group(group, output_tensor.device)
        coming = self._take_coming(output_tensor)
        # With a sum FSDP2 divides by itself, before and after, and so reads the result at once.
        is_mean = op == dist.ReduceOp.AVG
        coming.in_background &= is_mean

        def job() -> None:
            if is_mean or op == dist.ReduceOp.SUM:
                averager.reduce_scatter(output_tensor, input_tensor, coming.layout, shards)
                if not is_mean:
                    output_tensor.mul_(shards.size)
            else:
                dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group)

        coming.scatter = self._start(shards, "reduce_scatter", job, coming.in_background)
        if self._ends_in_hook:
            self._coming = coming

    def _after_scatter(self, output: Tensor) -> None:
        """Take the mean over the replicas. FSDP2 does not know of them, so that we can compress this traffic."""
        coming = self._take_coming(output)
        if self._stream is not None:  # FSDP2 made it on another stream, and may let go of it while this one works
            output.record_stream(self._stream)
        if not self._has_replicas:
            return
        averager = self._model.averager
        replicas = self._model.context.group(self._model.dims.replicate)
        scatter = coming.scatter

        def job() -> None:
            if scatter is not None:
                scatter.future.result()
            parts = zip(coming.layout, output.split([each.padded for each in coming.layout]), strict=True)
            views = {each.name: part[: each.shape.numel()].view(each.shape) for each, part in parts}
            averager.all_reduce(output, views, replicas)

        # One compressor serves both groups, and is promised one call at a time.
        in_background = coming.in_background and not (averager.needs_turns and scatter is not None)
        if scatter is not None and not (in_background and replicas.overlaps):
            scatter.wait()
        self._start(replicas, "all_reduce", job, in_background)

    def _choose(self, present: list[bool]) -> list[bool]:
        """Choose the gradients to reduce before the ranks know which were used: all that train.

        See Note [Unused parameters].
        """
        model = self._model
        shards = self._weights.shards
        wanted = [has or shard.requires_grad for has, shard in zip(present, shards, strict=True)]
        if not any(wanted):
            return wanted
        model.announce_in_backward(f"reducing the {sum(wanted)} gradients of {self._unit.label}")
        used_here = model.backward.note_used(compress(self._names, present))
        if self._weights.has_accumulation_hooks():  # they would see zeros that are taken back later
            call = f"reducing {self._unit.label}"
            used, _ = model.usage.agree(model.context.control, call, compress(self._names, present))
            model.context.control.enter(Phase.BACKWARD)
            return [name in used for name in self._names]
        if wanted != present:
            model.usage.before_zeros(name for name in compress(self._names, wanted) if name not in used_here)
        return wanted

    def _begin_reduction(self, wanted: list[bool]) -> _ComingReduction:
        """Decide how the `wanted` gradients are reduced. See Note [Reducing in the background]."""
        shards = list(compress(self._weights.shards, wanted))
        fsdp_reads_result = (
            not self._model.reduces_over_network
            or not self._unit.is_ordinary
            or self._model.has_outside_gradients
            or torch_compat.has_accumulation_hooks(shards)
            or any(shard.grad is not None for shard in shards)
        )
        self._model.reductions.wait(keep=0 if fsdp_reads_result else _JOBS_AHEAD)  # each holds a whole gradient
        self._model.averager.begin()
        return _ComingReduction(list(compress(self._layout, wanted)), shards[0].grad_dtype, not fsdp_reads_result)

    def _take_coming(self, output: Tensor) -> _ComingReduction:
        coming, self._coming = self._coming, None
        if coming is None:  # a method that was given to `register_fsdp_forward_method` bypasses our hooks
            self._model.context.announce(f"reducing {len(output)} values of {self._unit.label}")
            with torch_compat.without_subclass_hooks():
                coming = self._begin_reduction([shard.requires_grad for shard in self._weights.shards])
            coming.in_background = False
        coming.in_background &= output.dtype == coming.dtype
        if not output.is_cpu:
            self._stream = torch.accelerator.current_stream(output.device)
        return coming

    def _start(self, group: Group, kind: str, job: Callable[[], None], in_background: bool) -> Pending | None:
        jobs = self._model.reductions
        if not in_background:
            jobs.wait()
            job()
            return None
        pending = group.start(kind, job)
        jobs.add(pending)
        return pending


def _fill_in_zeros(copies: Sequence[Tensor]) -> None:
    """Give each copy a gradient, all of one dtype. Those that no-sync has held back may be wider than new ones."""
    gradients = [copy.grad for copy in copies]
    dtypes = {None if gradient is None else gradient.dtype for gradient in gradients}
    if len(dtypes) == 1 and None not in dtypes:
        return
    dtype = functools.reduce(torch.promote_types, dtypes - {None} or {copies[0].dtype})  # type: ignore[arg-type]
    for copy, gradient in zip(copies, gradients, strict=True):
        set_gradient(copy, torch.zeros_like(copy, dtype=dtype) if gradient is None else gradient.to(dtype))

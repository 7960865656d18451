"""A unit's reduce-scatter, plugged into FSDP2 and carried by our groups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep.comm import Group, Pending
from lightning_lockstep.compression.int8 import Scattered
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.sharding.tensors.layout import like
from lightning_lockstep.torch_compat import has_other_users, local_tensor

_JOBS_AHEAD = 2


class Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Reducer:
    """Averages the gradients of a model's units: within the shard group, then across the replicas.

    FSDP2 hands the reduced buffer out as `.grad` without reading it, unless it must cast, divide or accumulate. So over
    a network the buffer can be filled while the backward pass goes on.
    """

    def __init__(self, averager: Averager, context: ParallelContext) -> None:
        self.averager, self._context = averager, context
        self._pending: list[Pending] = []
        self._scatter: Pending | None = None
        self._layout: list[Scattered] = []
        self._in_background = False
        self._outputs: dict[int, Tensor] = {}

    def prepare(self, layout: list[Scattered], in_background: bool) -> None:
        """`layout` has the gradients of the coming reduction."""
        self._layout, self._in_background, self._scatter = layout, in_background, None
        # Each waiting job holds a unit's whole gradient.
        self.wait(keep=_JOBS_AHEAD if in_background else 0)
        self.averager.begin()

    def wait(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            self._pending.pop(0).wait()

    def reduce_scatter(self, output: Tensor, input: Tensor, process_group: dist.ProcessGroup, op: Any) -> None:
        group, layout = self._context.group(output.device, process_group), self._layout
        # With a sum FSDP2 divides by itself, before and after, and so reads the result at once.
        is_mean = op == dist.ReduceOp.AVG
        self._in_background &= is_mean

        def job() -> None:
            if is_mean or op == dist.ReduceOp.SUM:
                self.averager.reduce_scatter(output, input, layout, group)
                if not is_mean:
                    output.mul_(group.size)
            else:
                dist.reduce_scatter_tensor(output, input, op, process_group)

        self._scatter = self._start(group, "reduce_scatter", job)

    def reduce_directly(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], group: Group, has_replicas: bool
    ) -> None:
        """Do FSDP2's whole reduction, from the gradients where they lie."""
        sizes = [each.padded for each in self._layout]
        output = self._output_for(parameters[0], sum(sizes))
        parts = output.split(sizes)
        group.reduce_scatter_each(parts, gradients, "mean")
        if has_replicas:
            self.all_reduce(output)
        for parameter, each, part in zip(parameters, self._layout, parts, strict=True):
            shard = part[: each.shape.numel()].view(each.shape)
            if parameter.grad is None:
                parameter.grad = like(parameter, shard)
            else:
                local_tensor(parameter.grad).add_(shard)

    def _output_for(self, first: Tensor, size: int) -> Tensor:
        """The unit's last one, if its gradients are gone. A new one each step would fragment the heap."""
        if first.grad is not None:
            return local_tensor(first).new_empty(size)
        output = self._outputs.get(id(first))
        if output is None or len(output) != size or has_other_users(output):
            output = self._outputs[id(first)] = local_tensor(first).new_empty(size)
        return output

    def all_reduce(self, output: Tensor) -> None:
        assert self._context.mesh is not None
        group, scatter, layout = self._context.group(ranks=self._context.mesh.replicas), self._scatter, self._layout
        if output.device.type != "cpu":  # FSDP2 made it on another stream, and may let go of it while this one works
            output.record_stream(torch.accelerator.current_stream(output.device))

        def job() -> None:
            if scatter is not None:
                scatter.future.result()
            parts = zip(layout, output.split([each.padded for each in layout]), strict=True)
            views = {each.name: part[: each.shape.numel()].view(each.shape) for each, part in parts}
            self.averager.all_reduce(output, views, group)

        # One compressor serves both groups, and is promised one call at a time.
        if self.averager.needs_turns and scatter is not None:
            self._in_background = False
        if scatter is not None and not (self._in_background and group.overlaps):
            scatter.wait()
        self._start(group, "all_reduce", job)

    def _start(self, group: Group, kind: str, job: Callable[[], None]) -> Pending | None:
        if not self._in_background:
            job()
            return None
        if (pending := group.start(kind, job)) is not None:
            self._pending.append(pending)
        return pending


class ReduceScatter(Collective):
    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._reducer.reduce_scatter(output_tensor, input_tensor, group, op)

"""The communication hooks that average DDP's buckets: by our transports and compressors, or by torch's collectives.

They leave a sparse bucket as it is. The wrapper averages it when the pass ends, and the ranks know each other's sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.backend import backend_for
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.replication.sparse import average_sparse
from lightning_lockstep.replication.torch_hooks import Bucket

BucketHook: TypeAlias = Callable[[Bucket], Future[Tensor]]


def natively(context: ParallelContext, process_group: dist.ProcessGroup, device: torch.device) -> BucketHook:
    """Return a hook that averages by torch's own all-reduce.

    Without any hook the reducer divides each gradient on its own, which costs the host more than a copy.
    """
    backend_averages = backend_for(str(dist.get_backend(process_group)), device) == "nccl"

    def average(bucket: Bucket) -> Future[Tensor]:
        context.world.health.check()  # after an abort, torch's error would not name the cause
        buffer = bucket.buffer()
        if buffer.is_sparse:
            untouched: Future[Tensor] = Future()
            untouched.set_result(buffer)
            return untouched
        if not backend_averages or buffer.is_complex():
            return allreduce_hook(process_group, cast(Any, bucket))
        work = dist.all_reduce(buffer, dist.ReduceOp.AVG, process_group, async_op=True)
        return cast(Future[Tensor], work.get_future().then(lambda done: done.value()[0]))

    return average


def views_in(buffer: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return a view of each gradient in a bucket's buffer.

    The bucket's own `gradients()` garble channels_last ones, and cover only half of a complex bucket.
    """
    parts = buffer.view(parameters[0].dtype).split([parameter.numel() for parameter in parameters])
    return [
        part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
        for p, part in zip(parameters, parts, strict=True)
    ]


class _StartedBucket(NamedTuple):
    complete: Callable[[], None]
    future: Future[Tensor]  # what the reducer was given for it
    buffer: Tensor


class Buckets:
    """Averages DDP's buckets by our transports and compressors.

    It must not refer to the wrapper: the reducer holds it where no collector can see.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        process_group: dist.ProcessGroup,
        averager: Averager,
        context: ParallelContext,
        static_graph: bool = False,
    ) -> None:
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._process_group = process_group
        self._averager = averager
        self._context = context
        self._unfinished: list[_StartedBucket] = []
        self._has_announced = False  # in this pass
        self._has_had_a_bucket = False  # in any pass
        # A static graph's first buckets come after the pass has ended. All have the index 0, so none is the last.
        self._is_delayed = static_graph
        self._stream: torch.Stream | None = None

    def average(self, bucket: Bucket) -> Future[Tensor]:
        """The hook: start on a bucket, and at the last one complete them all."""
        if self._is_delayed and not self._has_had_a_bucket:
            torch_compat.after_backward(self._end_delayed_pass)
        self._has_had_a_bucket = True
        future: Future[Tensor] = Future()
        self._unfinished.append(_StartedBucket(self._start(bucket), future, bucket.buffer()))
        if bucket.is_last() or self._is_delayed:
            self._complete()
        return future

    def average_alone(self, bucket: Bucket) -> Future[Tensor]:
        """The hook for a wrapper that is not ours, and so neither averages sparse buckets nor ends the pass."""
        buffer = bucket.buffer()
        if buffer.is_sparse:
            self._announced(partial(average_sparse, buffer, self._context.group(self._process_group, buffer.device)))
        future = self.average(bucket)
        if bucket.is_last():
            self._averager.end()
        return future

    def finish(self) -> None:
        """Complete the buckets, as the backward pass ends."""
        self._is_delayed = not self._has_had_a_bucket
        self._complete()

    def _end_delayed_pass(self) -> None:
        self._is_delayed = False
        self._averager.end()

    def _complete(self) -> None:
        unfinished = self._unfinished
        self._unfinished = []
        try:
            for complete, future, buffer in unfinished:
                complete()
                future.set_result(buffer)
        finally:
            self._has_announced = False

    def _start(self, bucket: Bucket) -> Callable[[], None]:
        """Begin to average the bucket where that can overlap the backward pass. Returns what completes it."""
        buffer = bucket.buffer()
        if buffer.is_sparse:
            return lambda: None
        group = self._context.group(self._process_group, buffer.device)
        views = {} if self._averager.compressor is None else self._gradients(buffer, bucket.parameters())
        self._averager.begin()
        job = partial(self._averager.all_reduce, buffer, views, group)
        if buffer.device.type != "cpu":
            return self._on_side_stream(job, buffer.device)
        if not group.overlaps:
            # On one host the cores do the moving, so nothing overlaps. At the end, ranks wait for each other once.
            return partial(self._announced, job)
        self._announce()
        pending = group.start("all_reduce", job)
        assert pending is not None
        return pending.wait

    def _gradients(self, buffer: Tensor, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
        return {self._names[id(p)]: view for p, view in zip(parameters, views_in(buffer, parameters), strict=True)}

    def _announced(self, job: Callable[[], None]) -> None:
        self._announce()
        job()

    def _announce(self) -> None:
        if not self._has_announced:
            self._context.announce("averaging gradients")
        self._has_announced = True

    def _on_side_stream(self, job: Callable[[], None], device: torch.device) -> Callable[[], None]:
        """Queue a job beside the backward pass. Returns what makes the current stream wait for it."""
        self._stream = self._stream or torch.Stream(device)
        stream = self._stream
        stream.wait_stream(torch.accelerator.current_stream(device))
        with stream:
            job()
        return lambda: torch.accelerator.current_stream(device).wait_stream(stream)

"""Lets DDP's buckets leave between the collectives of BatchNorm, in one order on all ranks.

Note [Slots]
Held until the last BatchNorm, buckets would lose their overlap with the backward pass. So each gets a *slot*: a number
of BatchNorm's collectives by which it has been ready on all ranks, in every earlier pass of the same kind. In that
slot every rank sends it. A rank whose bucket is late after all sends zeros in its place, and gives the reducer their
result. When the pass ends the ranks learn of that, and add the mean of what was left out.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from lightning_lockstep.replication.buckets import BucketHook, views_in
from lightning_lockstep.replication.torch_hooks import Bucket

_REMEMBERED_KINDS = 64


class Arrivals(NamedTuple):
    """What a rank says of its buckets at the end of a pass."""

    slots: tuple[float, ...] = ()  # the one in which each came
    late: tuple[int, ...] = ()  # the indices of those for which it has sent zeros


class _StandIn:
    """Zeros that a communication hook can take for a bucket."""

    def __init__(self, like: Bucket) -> None:
        self._like = like
        self._buffer = torch.zeros_like(like.buffer())

    def __getattr__(self, name: str) -> object:
        return getattr(self._like, name)

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return views_in(self._buffer, self._like.parameters())


class Slots:
    """The slots of one reducer's buckets. See Note [Slots]."""

    def __init__(self) -> None:
        self._plans: dict[int, tuple[float, ...]] = {}  # by the kind of pass
        self._buckets: dict[int, Bucket] = {}  # as they last came, by index
        # Of the current pass.
        self._came_in: list[float] = []
        self._sent = 0  # how many buckets have left in their slots
        self._stand_ins: dict[int, Future[Tensor]] = {}
        self._left_out: dict[int, Tensor] = {}

    def note_arrival(self, bucket: Bucket, slot: int) -> None:
        """The last bucket ends the pass for a hook, and zeros cannot stand in for a sparse one. They get no slot."""
        self._buckets[bucket.index()] = bucket
        self._came_in.append(math.inf if bucket.is_last() or bucket.buffer().is_sparse else slot)

    def due(self, kind: int, slot: int) -> range:
        """Return the indices of the buckets that must leave now."""
        plan = self._plans.get(kind, ())
        first = self._sent
        while self._sent < len(plan) and plan[self._sent] <= slot:
            self._sent += 1
        return range(first, self._sent)

    def send_stand_in(self, index: int, hook: BucketHook) -> None:
        self._stand_ins[index] = hook(_StandIn(self._buckets[index]))

    def result_of_stand_in(self, bucket: Bucket) -> Future[Tensor] | None:
        """If zeros have left in this bucket's place, keep its values for `make_up`, and return their result."""
        result = self._stand_ins.pop(bucket.index(), None)
        if result is not None:
            self._left_out[bucket.index()] = bucket.buffer().clone()
        return result

    def arrivals(self) -> Arrivals:
        return Arrivals(tuple(self._came_in), tuple(self._left_out))

    def end_pass(self, kind: int, everyones: Sequence[Arrivals]) -> list[int]:
        """Learn from all ranks' arrivals. Returns the indices of the buckets that any rank has left out."""
        self._came_in = []
        self._sent = 0
        slots = {arrivals.slots for arrivals in everyones}
        if kind in self._plans:
            slots.add(self._plans.pop(kind))
        self._plans[kind] = tuple(map(max, zip(*slots, strict=False)))
        if len(self._plans) > _REMEMBERED_KINDS:
            del self._plans[next(iter(self._plans))]
        return sorted({index for arrivals in everyones for index in arrivals.late})

    @torch.no_grad()
    def make_up(self, indices: Iterable[int], average: Callable[[Tensor], None]) -> None:
        """Add the mean of what was left out of these buckets to their gradients. Every rank calls it."""
        for index in indices:
            bucket = self._buckets[index]
            values = self._left_out.pop(index, None)
            if values is None:
                values = torch.zeros_like(bucket.buffer())
            elif not values.is_cpu:  # it was made on the stream on which the wrapper was built
                values.record_stream(torch.accelerator.current_stream(values.device))
            average(values)
            parameters = bucket.parameters()
            for parameter, part in zip(parameters, views_in(values, parameters), strict=True):
                if parameter.grad is not None:
                    parameter.grad.add_(part)

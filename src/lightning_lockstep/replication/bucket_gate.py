"""Keeps DDP's buckets in one order with the other collectives of a backward pass.

Note [Late buckets]
A bucket leaves when its last gradient arrives, so on a rank that did not use one of its parameters it leaves later than
on the others. Any collective in between, such as an all-gather's, would be paired with the bucket. So buckets wait for
as long as anything else has yet to communicate in the pass. Each rank decides that alone: waiting longer than the
others changes no order. A group of their own for the buckets would not do, as two of nccl's can deadlock.
Only BatchNorm lets them pass: see Note [Slots].
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from lightning_lockstep import torch_compat
from lightning_lockstep.replication.bucket_slots import Slots
from lightning_lockstep.replication.buckets import BucketHook
from lightning_lockstep.replication.torch_hooks import Bucket


class _HeldBucket(NamedTuple):
    start: Callable[[], Future[Tensor]]
    promised: Future[Tensor]  # what the reducer was given for it
    stream: torch.Stream | None  # on which the reducer has filled it

    def send(self) -> None:
        with self.stream or contextlib.nullcontext():
            self.start().add_done_callback(functools.partial(_pass_on, self.promised))


class BucketGate:
    """Passes DDP's buckets on to `hook`, or holds them while it is closed.

    `traffic` has all that has yet to communicate in the backward pass. The gate must not refer to the wrapper: the
    reducer holds it where no collector can see.
    """

    hook: BucketHook
    # Only while buckets may leave in slots. `slot` is the number of BatchNorm's collectives so far in this pass.
    slots: Slots | None = None
    slot = 0

    def __init__(self, traffic: "weakref.WeakSet[object]") -> None:
        self._traffic = traffic
        self._ahead: weakref.WeakSet[object] = weakref.WeakSet()
        self._held: list[_HeldBucket] = []

    @property
    def is_closed(self) -> bool:
        return bool(self._ahead) and not self._ahead.isdisjoint(self._traffic)

    def close(self) -> None:
        """Hold buckets until all that has yet to communicate has done so."""
        self._held = []  # a pass that raised may have left some
        self._ahead = weakref.WeakSet(other for other in self._traffic if other is not self)

    def open(self) -> None:
        """Send the buckets that are held, in their order."""
        self._ahead.clear()
        held, self._held = self._held, []
        for bucket in held:
            bucket.send()

    def end_slot(self, kind: int) -> None:
        """Send the buckets that are due before BatchNorm's next collective, or zeros in place of the late ones."""
        if self.slots is None:
            return
        for index in self.slots.due(kind, self.slot):
            if self._held:
                self._held.pop(0).send()
            else:
                self.slots.send_stand_in(index, self.hook)

    def pass_through(self, bucket: Bucket) -> Future[Tensor]:
        """Send or hold a bucket. This is the one hook that torch's reducer takes."""
        if self.slots is not None:
            self.slots.note_arrival(bucket, self.slot)
            result = self.slots.result_of_stand_in(bucket)
            if result is not None:
                return result
        if not self.is_closed:
            self.open()
            return self.hook(bucket)
        device = bucket.buffer().device
        promised: Future[Tensor] = Future(devices=[] if device.type == "cpu" else [device])
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self._held.append(_HeldBucket(functools.partial(self.hook, bucket), promised, stream))
        if bucket.is_last():
            # The reducer waits for its buckets when this pass ends, which may be a reentrant checkpoint's inner one.
            torch_compat.after_backward(self.open)
        return promised


class _Expected:
    """Stands in the traffic for one collective of the backward pass, for as long as its graph lives."""

    def __init__(self, traffic: "weakref.WeakSet[object]") -> None:
        self._traffic = traffic
        traffic.add(self)

    def arrive(self, *gradients: object) -> None:
        self._traffic.discard(self)
        if torch_compat.retains_graph():
            torch_compat.after_backward(lambda: self._traffic.add(self))


def communicates_in_backward(node: torch.autograd.graph.Node, traffic: "weakref.WeakSet[object]") -> None:
    """Have DDP's buckets wait until the backward pass has run `node`, which makes a collective call."""
    node.register_hook(_Expected(traffic).arrive)


def _pass_on(promised: Future[Tensor], done: "torch.futures.Future[Tensor]") -> None:
    try:
        promised.set_result(done.value())
    except Exception as error:
        promised.set_exception(error)  # type: ignore[arg-type]

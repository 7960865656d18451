"""Keeps DDP's buckets in one order with the other collectives of a backward pass.

Note [Late buckets]
A bucket leaves when its last gradient arrives, so on a rank that did not use one of its parameters it leaves later than
on the others. Any collective in between, such as SyncBatchNorm's, would be paired with the bucket. So buckets wait for
as long as anything else has yet to communicate in the pass. Each rank decides that alone: waiting longer than the
others changes no order. A group of their own for the buckets would not do, as two of nccl's can deadlock.
"""

import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.futures import Future

from lightning_lockstep.comm import current_world
from lightning_lockstep.replication.torch_hooks import Bucket, Hook


class BucketGate:
    """It must not refer to the wrapper: the reducer holds it where no collector can see."""

    def __init__(self) -> None:
        self._ahead: weakref.WeakSet[object] = weakref.WeakSet()
        self._held: list[tuple[Callable[[], Future[Tensor]], Future[Tensor]]] = []

    @property
    def is_closed(self) -> bool:
        return bool(self._ahead) and not self._ahead.isdisjoint(current_world().backward_traffic)

    def close_for(self, traffic: Iterable[object]) -> None:
        """Until these have left the world's `backward_traffic`."""
        self._held = []  # a pass that raised may have left some
        self._ahead = weakref.WeakSet(other for other in traffic if other is not self)

    def open(self) -> None:
        self._ahead.clear()
        held, self._held = self._held, []
        for start, promised in held:
            start().add_done_callback(functools.partial(_pass_on, promised))

    def around(self, hook: Hook) -> Hook:
        @functools.wraps(hook)
        def gated(state: object, bucket: Bucket) -> Future[Tensor]:
            if not self.is_closed:
                self.open()
                return hook(state, bucket)
            device = bucket.buffer().device
            promised: Future[Tensor] = Future(devices=[] if device.type == "cpu" else [device])
            self._held.append((functools.partial(hook, state, bucket), promised))
            return promised

        return gated


class _Expected:
    """Stands for one collective, for as long as its graph lives."""

    def arrive(self, *gradients: object) -> None:
        current_world().backward_traffic.discard(self)


def communicates_in_backward(node: torch.autograd.graph.Node) -> None:
    current_world().backward_traffic.add(expected := _Expected())
    node.register_hook(expected.arrive)


def _pass_on(promised: Future[Tensor], done: "torch.futures.Future[Tensor]") -> None:
    try:
        promised.set_result(done.value())
    except Exception as error:
        promised.set_exception(error)  # type: ignore[arg-type]

"""torch's own collectives: for tensors on a GPU, and for any backend but gloo."""

import contextlib
import threading

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.transport import Reduction, Transport

_OPS = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_DRAIN_SECONDS = 3.0
# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Native(Transport):
    def __init__(self, process_group: dist.ProcessGroup, backend: str | None) -> None:
        self._group = process_group
        self._averages = backend == "nccl"

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        dist.all_reduce(tensor, self._prepare(tensor, op), self._group)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        _all_gather(output, input, self._group)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Reduction) -> None:
        _reduce_scatter(output, input, self._prepare(input, op), self._group)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self._group, group_src=source)

    def _prepare(self, tensor: Tensor, op: Reduction) -> dist.ReduceOp.RedOpType:
        """A mean divides before it adds, as nccl's does, so that it cannot overflow."""
        if op == "mean" and self._averages:
            return dist.ReduceOp.AVG
        if op == "mean":
            tensor.div_(self._group.size())
        return _OPS[op]


def abort_if_stuck(device: torch.device) -> None:
    """After an exception, a collective that the others never join would hold up the teardown until the timeout."""
    drain = threading.Thread(target=_drain, args=(device,), name="lockstep-drain", daemon=True)
    drain.start()
    drain.join(_DRAIN_SECONDS)
    if drain.is_alive() and dist.is_initialized():
        torch_compat.abort_process_groups()


def _drain(device: torch.device) -> None:
    with contextlib.suppress(RuntimeError):  # the exception at hand may be the device's own
        torch.accelerator.synchronize(device)

"""The collectives that users and Lightning call on a strategy. `stock` is Lightning's own method."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep.context import Shares
from lightning_lockstep.evaluation.gathers import padded_alike
from lightning_lockstep.replication.bucket_gate import communicates_in_backward
from lightning_lockstep.strategies.run import Run

_REDUCTIONS: dict[Any, Any] = {None: "sum", "sum": "sum", "mean": "mean", "avg": "mean", "max": "max", "min": "min"}
_SHAPE_ADVICE = (
    "Every rank must make this call, with tensors of one shape and dtype. lockstep.all_gather_uneven joins tensors "
    "that differ in length."
)


def barrier(run: Run, name: str | None, stock: Callable[[], None]) -> None:
    if run.is_connected:
        run.context.control.sync("barrier", detail=f" {name!r}" if name else "")
        if run.context.device.type != "cpu":
            stock()  # waits for the device too


def broadcast(run: Run, value: Any, source: int) -> Any:
    if not run.is_connected:
        return value
    is_source = run.context.world.rank == source
    received = run.context.control.sync(f"broadcast from rank {source}", value if is_source else None)
    return value if is_source else received[source]


def decide(run: Run, decision: bool, unanimously: bool) -> bool:
    votes = run.context.control.sync("agreeing on a decision", bool(decision)) if run.is_connected else [decision]
    return all(votes) if unanimously else any(votes)


def all_gather(run: Run, tensor: Tensor, group: Any, sync_grads: bool, stock: Callable[..., Tensor]) -> Tensor:
    if not run.is_connected:
        return tensor
    if (among_all := group in (None, dist.group.WORLD)) and run.context.job.shares is not Shares.EVEN:
        tensor = padded_alike(run.context, "all_gather", tensor)
    elif among_all:
        run.context.announce(f"all_gather of {_describe(tensor)}", _SHAPE_ADVICE)
    if sync_grads or not among_all:
        stacked = stock(tensor, group, sync_grads)
        if stacked.grad_fn is not None and (gather := stacked.grad_fn.next_functions[0][0]) is not None:
            communicates_in_backward(gather, run.context.job.backward_traffic)
        return stacked
    ranks = run.context.group(tensor.device)
    gathered = tensor.new_empty((ranks.size, *tensor.shape))
    ranks.all_gather(gathered, tensor.contiguous())
    return gathered


def all_reduce(run: Run, tensor: Any, group: Any, reduce_op: Any, stock: Callable[..., Tensor]) -> Any:
    if not isinstance(tensor, Tensor) or not run.is_connected:
        return tensor
    if group not in (None, dist.group.WORLD):
        return stock(tensor, group, reduce_op)
    name = reduce_op.lower() if isinstance(reduce_op, str) else getattr(reduce_op, "name", str(reduce_op)).lower()
    op = _REDUCTIONS.get(None if reduce_op is None else name)
    if run.context.job.shares is not Shares.EVEN and tensor.ndim and not tensor.is_sparse:
        padded = padded_alike(run.context, "all_reduce", tensor)
        with run.context.job.showing(Shares.EVEN):
            reduced = all_reduce(run, padded, group, reduce_op, stock)
        return reduced[tuple(map(slice, tensor.shape))]
    run.context.announce(f"all_reduce ({op or name}) of {_describe(tensor)}", _SHAPE_ADVICE)
    if op is None or tensor.is_sparse:
        return stock(tensor, group, reduce_op)
    ranks, result = run.context.group(tensor.device), tensor.detach().contiguous()
    if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        # Lightning writes the mean back into the integers, and so rounds it down.
        total = result.to(torch.int64, copy=True)
        ranks.all_reduce(total)
        return total / ranks.size
    ranks.all_reduce(result, op)
    if not tensor.is_contiguous():
        tensor.detach().copy_(result)
    return tensor


def _describe(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"

"""The collectives that users and Lightning call on a strategy. `stock` is Lightning's own method.

Without a group of the user's, a tensor is gathered from the ranks that read other samples, and reduced over those that
sum a loss.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import parcels
from lightning_lockstep.comm.transport import Reduction
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.evaluation.gathers import Shapes
from lightning_lockstep.evaluation.spare import counts_for_nothing
from lightning_lockstep.replication.bucket_gate import communicates_in_backward
from lightning_lockstep.strategies.run import Run

T = TypeVar("T")

_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "mean", "avg": "mean", "max": "max", "min": "min"}
_SHAPE_ADVICE = (
    "Every rank must make this call, with tensors of one shape and dtype. lockstep.all_gather_uneven joins tensors "
    "that differ in length."
)


def barrier(run: Run, name: str | None, stock: Callable[[], None]) -> None:
    if run.is_connected:
        run.context.control.sync("barrier", detail=f" {name!r}" if name else "")
        if run.context.device.type != "cpu":
            stock()  # waits for the device too


def broadcast(run: Run, value: T, source: int) -> T:
    if not run.is_connected:
        return value
    return parcels.broadcast(run.context, f"broadcast from rank {source}", value, source, any_object=True)


def decide(run: Run, decision: bool, unanimously: bool) -> bool:
    votes = run.context.control.sync("agreeing on a decision", bool(decision)) if run.is_connected else [decision]
    return all(votes) if unanimously else any(votes)


def all_gather(
    run: Run, tensor: Tensor, group: dist.ProcessGroup | None, sync_grads: bool, stock: Callable[..., Tensor]
) -> Tensor:
    if not run.is_connected:
        return tensor
    context = run.context
    if _is_users_own(group):
        return _gather_by_lightning(context, tensor, group, sync_grads, stock)
    uneven = run.uneven_shapes
    if uneven is not None:
        uneven.note_gather(tensor, sync_grads)
    if uneven is None or not uneven.are_expected:
        context.announce(f"all_gather of {_describe(tensor)}", _SHAPE_ADVICE)
        return _gather(context, tensor, sync_grads, stock)
    shapes = Shapes.of(context, "all_gather", tensor, context.dims.batch)
    in_loss = sync_grads or uneven.is_in_training_step
    keeps_padding = shapes.are_alike or shapes.keep_padding(context, "all_gather", in_loss)
    table = _gather(context, shapes.padded(tensor), sync_grads, stock)
    if keeps_padding:
        return table
    uneven.note_joined_gather()
    return shapes.joined(table)


def _gather(context: ParallelContext, tensor: Tensor, sync_grads: bool, stock: Callable[..., Tensor]) -> Tensor:
    if sync_grads:
        # On gloo, torch's backward pass of a gather fails in any group but that of all ranks.
        everyones = _gather_by_lightning(context, tensor, None, sync_grads, stock)
        same_batch = context.dims.same_batch
        return everyones[same_batch.rank :: same_batch.size].contiguous() if same_batch.size > 1 else everyones
    ranks = context.dims.batch
    gathered = tensor.new_empty((ranks.size, *tensor.shape))
    parcels.all_gather(context, ranks, gathered, tensor.contiguous())
    return gathered


def all_reduce(
    run: Run, tensor: T, group: dist.ProcessGroup | None, reduce_op: object, stock: Callable[..., Tensor]
) -> T | Tensor:
    if not isinstance(tensor, Tensor) or not run.is_connected:
        return tensor
    if _is_users_own(group):
        return stock(tensor, group, reduce_op)
    if _expects_uneven_shapes(run) and not tensor.is_sparse:
        return _reduce_real_rows(run, tensor, reduce_op, stock)
    return _reduce(run.context, tensor, reduce_op, stock)


def _reduce_real_rows(run: Run, tensor: Tensor, reduce_op: object, stock: Callable[..., Tensor]) -> Tensor:
    """Leave the spare ranks out of a sum or a mean."""
    assert run.uneven_shapes is not None
    context = run.context
    shapes = Shapes.of(context, "all_reduce", tensor, context.dims.batch)
    if len(set(shapes.of_ranks)) > 1:
        shapes.stop(
            context, "all_reduce", "Reduce sums over the rows, or join the rows with lockstep.all_gather_uneven."
        )
        return _reduce(context, shapes.padded(tensor), reduce_op, stock)[tuple(map(slice, tensor.shape))]
    op = _REDUCTIONS.get(_name_of(reduce_op))
    real = sum(shapes.are_real)
    if op not in ("sum", "mean") or real in (0, len(shapes.are_real)):
        return _reduce(context, tensor, reduce_op, stock)
    if op == "sum":
        run.uneven_shapes.leave_out_of_sum(tensor)
    elif counts_for_nothing(context):
        tensor.data.zero_()
    reduced = _reduce(context, tensor, reduce_op, stock)
    if op == "mean":
        reduced.data.mul_(len(shapes.are_real) / real)
    return reduced


def _name_of(reduce_op: object) -> str:
    return "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()


def _gather_by_lightning(
    context: ParallelContext,
    tensor: Tensor,
    group: dist.ProcessGroup | None,
    sync_grads: bool,
    stock: Callable[..., Tensor],
) -> Tensor:
    stacked = stock(tensor, group, sync_grads)
    gather = None if stacked.grad_fn is None else stacked.grad_fn.next_functions[0][0]
    if gather is not None:
        communicates_in_backward(gather, context.control.backward_traffic)
    return stacked


def _reduce(context: ParallelContext, tensor: Tensor, reduce_op: object, stock: Callable[..., Tensor]) -> Tensor:
    name = _name_of(reduce_op)
    op = _REDUCTIONS.get(name)
    context.announce(f"all_reduce ({op or name}) of {_describe(tensor)}", _SHAPE_ADVICE)
    if op is None or tensor.is_sparse:
        return stock(tensor, context.dims.batch.process_group, reduce_op)
    ranks = context.group(context.dims.batch, tensor.device)
    result = tensor.detach().contiguous()
    if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        # Lightning writes the mean back into the integers, and so rounds it down.
        total = result.to(torch.int64, copy=True)
        ranks.all_reduce(total)
        return total / ranks.size
    ranks.all_reduce(result, op)
    if not tensor.is_contiguous():
        tensor.detach().copy_(result)
    return tensor


def _is_users_own(group: dist.ProcessGroup | None) -> bool:
    """Lightning passes the default group where the user has passed none."""
    return group not in (None, dist.group.WORLD)


def _expects_uneven_shapes(run: Run) -> bool:
    return run.uneven_shapes is not None and run.uneven_shapes.are_expected


def _describe(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"

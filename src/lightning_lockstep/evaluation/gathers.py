"""Gathers tensors whose shapes differ from rank to rank, as they do once an evaluation set has lost its padding."""

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Phase
from lightning_lockstep.evaluation.spare import Padding, current_padding


@torch_compat.never_compiled
def all_gather_uneven(tensor: Tensor) -> Tensor:
    """Join the ranks' tensors along their first dimension, in rank order. Every rank calls it, and gets the result.

    A tensor may have no rows, and then any other shape and dtype. No gradient flows through the result. A rank that is
    evaluating nothing but padding adds no rows.
    """
    if not dist.is_initialized():
        return tensor.detach()
    context = ParallelContext.current()
    is_padding = current_padding() is not Padding.NONE
    mine = tensor.detach()[: 0 if is_padding else None] if tensor.ndim else tensor
    layouts = context.gather(context.dims.batch, "all_gather_uneven", (tuple(mine.shape), mine.dtype, mine.device.type))
    context.control.enter(Phase.BETWEEN_STEPS)
    filled = [layout for layout in layouts if layout[0][:1] != (0,)] or layouts[:1]
    if not all(shape for shape, _, _ in filled) or len({(shape[1:], *rest) for shape, *rest in filled}) > 1:
        found = dict.fromkeys(f"{dtype} of shape {shape} on {device}" for shape, dtype, device in filled)
        raise LockstepError(
            f"all_gather_uneven needs tensors that have a first dimension and differ in nothing else. The ranks have "
            f"{' and '.join(found)}."
        )
    (_, *row), dtype, device_type = filled[0]
    counts = [shape[0] for shape, _, _ in layouts]
    device = mine.device if mine.device.type == device_type else torch.device(device_type)
    group = context.group(context.dims.batch, device)
    table = torch.empty((group.size, max(counts), *row), dtype=dtype, device=device)
    if len(mine):
        table[group.rank, : len(mine)] = mine
    group.all_gather(table.view(-1).view(torch.uint8), table[group.rank].view(-1).view(torch.uint8))
    return torch.cat([rows[:count] for rows, count in zip(table, counts, strict=True)])


def padded_alike(context: ParallelContext, call: str, tensor: Tensor) -> Tensor:
    """A sync point. The tensor in the largest shape that any rank has, by repeating its entries."""
    shapes = context.control.sync(f"{call} of a {tensor.ndim}-D {tensor.dtype} tensor", tensor.shape)
    context.control.enter(Phase.BETWEEN_STEPS)
    if len(set(shapes)) > 1:
        context.warn_once(
            "padded gather",
            f"{call} was given tensors of the shapes {' and '.join(str(tuple(s)) for s in dict.fromkeys(shapes))}, "
            "because an evaluation set does not divide among the ranks. The smaller ones are padded, as in Lightning, "
            "so a few rows count twice. lockstep.all_gather_uneven(tensor) joins them exactly. If your code finds its "
            "own rows at rank * len(tensor), pass Safeguards(exact_evaluation=False).",
        )
    largest = tuple(map(max, zip(*shapes, strict=True)))
    if tensor.shape != largest and not tensor.numel():
        return tensor.new_zeros(largest)
    for dim, size in enumerate(largest):
        if tensor.shape[dim] < size:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor

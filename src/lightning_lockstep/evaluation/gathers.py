"""Gathers tensors whose shapes differ from rank to rank, as they do once an evaluation set has lost its padding."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.evaluation.spare import Padding, current_padding


class _Offer(NamedTuple):
    """What a rank says of its tensor before the gather."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @property
    def is_empty(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def of_one_row(self) -> "_Offer":
        return self._replace(shape=self.shape[1:])


@torch_compat.never_compiled
def all_gather_uneven(tensor: Tensor) -> Tensor:
    """Join the ranks' tensors along their first dimension, in rank order. Every rank calls it, and gets the result.

    A tensor may have no rows, and then any other shape and dtype. No gradient flows through the result. A rank that is
    evaluating nothing but padding adds no rows.
    """
    if not dist.is_initialized():
        return tensor.detach()
    context = ParallelContext.current()
    mine = tensor.detach()
    if mine.ndim and current_padding() is not Padding.NONE:
        mine = mine[:0]
    offer = _Offer(tuple(mine.shape), mine.dtype, mine.device.type)
    offers = context.gather(context.dims.batch, "all_gather_uneven", offer)
    row = _common_row(offers)
    counts = [offer.shape[0] for offer in offers]
    device = mine.device if mine.device.type == row.device_type else torch.device(row.device_type)
    group = context.group(context.dims.batch, device)
    table = torch.empty((group.size, max(counts), *row.shape), dtype=row.dtype, device=device)
    if len(mine):
        table[group.rank, : len(mine)] = mine
    group.all_gather(table.view(-1).view(torch.uint8), table[group.rank].view(-1).view(torch.uint8))
    return torch.cat([rows[:count] for rows, count in zip(table, counts, strict=True)])


def _common_row(offers: list[_Offer]) -> _Offer:
    """Return what a row is like on all ranks that have any, or raise if they differ."""
    filled = [offer for offer in offers if not offer.is_empty] or offers[:1]
    if not all(offer.shape for offer in filled) or len({offer.of_one_row for offer in filled}) > 1:
        found = dict.fromkeys(f"{offer.dtype} of shape {offer.shape} on {offer.device_type}" for offer in filled)
        raise LockstepError(
            f"all_gather_uneven needs tensors that have a first dimension and differ in nothing else. The ranks have "
            f"{' and '.join(found)}."
        )
    return filled[0].of_one_row


def padded_alike(context: ParallelContext, call: str, tensor: Tensor) -> Tensor:
    """Pad the tensor to the largest shape that any rank has, by repeating its entries. It is a sync point."""
    shapes = context.control.sync(f"{call} of a {tensor.ndim}-D {tensor.dtype} tensor", tensor.shape)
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

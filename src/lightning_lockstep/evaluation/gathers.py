"""Gathers tensors whose shapes differ from rank to rank, as they do once a last batch has lost its padding."""

import itertools
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import parcels, torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import Ranks
from lightning_lockstep.evaluation.spare import counts_for_nothing

T = TypeVar("T")

PADDED_FOR_GATHER = (
    "the step gathers rows from all ranks, which needs equally many on each, and a loader's rows do not divide among "
    "them. So a few rows of its last batch count twice. Pass drop_last=True, or use a number of rows that divides."
)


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
    running nothing but a stand-in adds no rows.
    """
    if not dist.is_initialized():
        return tensor.detach()
    context = ParallelContext.current()
    mine = tensor.detach()
    if mine.ndim and counts_for_nothing(context):
        mine = mine[:0]
    offer = _Offer(tuple(mine.shape), mine.dtype, mine.device.type)
    offers = context.gather(context.dims.batch, "all_gather_uneven", offer)
    row = _common_row(offers)
    counts = [offer.shape[0] for offer in offers]
    device = mine.device if mine.device.type == row.device_type else torch.device(row.device_type)
    ranks = context.dims.batch
    table = torch.empty((ranks.size, max(counts), *row.shape), dtype=row.dtype, device=device)
    if len(mine):
        table[ranks.rank, : len(mine)] = mine
    parcels.all_gather(context, ranks, table.view(-1).view(torch.uint8), table[ranks.rank].view(-1).view(torch.uint8))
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


class Shapes(NamedTuple):
    """The shapes that the ranks give to a collective which needs one shape."""

    of_ranks: list[torch.Size]
    # Whether each rank's tensor is of real rows, and not of a stand-in.
    are_real: list[bool]

    @classmethod
    def of(cls, context: ParallelContext, call: str, tensor: Tensor, ranks: Ranks | None = None) -> "Shapes":
        """It is a sync point. Without `ranks`, the collective is one of all."""
        mine = (tensor.shape, not counts_for_nothing(context))
        everyones = context.control.sync(f"{call} of a {tensor.ndim}-D {tensor.dtype} tensor", mine)
        if ranks is not None:
            everyones = [everyones[member] for member in ranks.members]
        return cls([shape for shape, _ in everyones], [is_real for _, is_real in everyones])

    @property
    def are_alike(self) -> bool:
        return len(set(self.of_ranks)) == 1 and all(self.are_real)

    def keep_padding(self, context: ParallelContext, call: str, in_loss: bool) -> bool:
        """Whether a gather's result must have its padding. That gives a notice or stops the run."""
        if in_loss:
            if len(set(self.of_ranks)) > 1 or len(self.of_ranks[0]) > 1:  # a vector may be of statistics
                context.notice("repeated_rows", PADDED_FOR_GATHER)
            return True
        if len({shape[1:] for shape in self._real(self.of_ranks) if shape.numel()}) <= 1:
            return False
        self.stop(context, call, "Put the rows in the first dimension, and let the tensors differ in no other.")
        return True

    def stop(self, context: ParallelContext, call: str, fix: str) -> None:
        found = " and ".join(str(tuple(shape)) for shape in dict.fromkeys(self.of_ranks))
        context.stop(
            "repeated_rows",
            f"{call} was given tensors of the shapes {found}, because a loader's rows do not divide among the ranks, "
            f"and padding them would count rows twice. {fix}",
        )

    def padded(self, tensor: Tensor) -> Tensor:
        """Pad the tensor to the largest shape, by repeating its entries."""
        largest = tuple(map(max, zip(*self.of_ranks, strict=True)))
        if tensor.shape != largest and not tensor.numel():
            return tensor.new_zeros(largest)
        for dim, size in enumerate(largest):
            if tensor.shape[dim] < size:
                tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
        return tensor

    def parts(self, table: Tensor) -> list[Tensor]:
        """From the ranks' padded tensors, take the real rows of those that have any."""
        return self._real(
            [part[: shape[0]] if shape else part for part, shape in zip(table, self.of_ranks, strict=True)]
        )

    def joined(self, table: Tensor) -> Tensor:
        """The `parts` in one tensor. If they differ in length, it has them all as one rank's."""
        parts = self.parts(table)
        return torch.stack(parts) if len({part.shape for part in parts}) == 1 else torch.cat(parts)[None]

    def _real(self, values: list[T]) -> list[T]:
        return list(itertools.compress(values, self.are_real)) or values

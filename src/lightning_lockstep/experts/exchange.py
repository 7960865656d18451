"""The collectives between the ranks that divide a block's experts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.comm import Group


class Transfer(NamedTuple):
    """How rows travel: rank r of `group` is sent the next `sends[r]`, and has sent `receives[r]` here."""

    group: Group
    sends: list[int]
    receives: list[int]

    def back(self) -> "Transfer":
        return Transfer(self.group, self.receives, self.sends)


def exchange_counts(counts: Tensor, group: Group) -> Tensor:
    """Send rank r row r of `counts`. Row r of the result is what rank r has sent here."""
    lengths = [counts.shape[1]] * group.size
    return group.all_to_all(counts.view(-1), lengths, lengths).view_as(counts)


def send_rows(tensors: Sequence[Tensor], transfer: Transfer, before_backward: Callable[[], None]) -> tuple[Tensor, ...]:
    """Send the rows of some matrices in one all-to-all. The gradients of those with floats come back in another."""
    received: tuple[Tensor, ...] = _SendRows.apply(transfer, before_backward, *tensors)
    return received


class _SendRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, transfer: Transfer, before_backward: Callable[[], None], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        ctx.before_backward = before_backward
        ctx.has_floats = [tensor.is_floating_point() for tensor in tensors]
        if len(tensors) == 1:
            return (_all_to_all(tensors[0], transfer).detach(),)  # autograd forbids edits of a view that is made here
        # As bytes, so that each keeps its dtype. 16-bit floats could not hold the picks.
        columns = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
        parts = _all_to_all(torch.cat(columns, 1), transfer).split([each.shape[1] for each in columns], 1)
        return tuple(
            part.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
            for part, tensor in zip(parts, tensors, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.before_backward()
        of_floats = [gradient for gradient, has_floats in zip(gradients, ctx.has_floats, strict=True) if has_floats]
        returned = iter(send_rows(of_floats, ctx.transfer.back(), ctx.before_backward))
        return None, None, *(next(returned) if has_floats else None for has_floats in ctx.has_floats)


def _all_to_all(rows: Tensor, transfer: Transfer) -> Tensor:
    width = math.prod(rows.shape[1:])
    sends = [count * width for count in transfer.sends]
    receives = [count * width for count in transfer.receives]
    return transfer.group.all_to_all(rows.contiguous().view(-1), sends, receives).view(
        sum(transfer.receives), *rows.shape[1:]
    )

"""Runs one call of a block's experts on the ranks that hold them.

Note [Dispatch]
Rank r holds the r-th run of equally many experts. A token goes once to each rank that holds any of its picks, with its
picks and their weights. That rank runs the model's own code on each pick that it holds, adds up a token's results, and
sends one row back. The sizes of these messages depend on the routing, so the ranks first exchange counts. Reading
those is the call's only wait for the device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group
from lightning_lockstep.experts.exchange import Transfer, exchange_counts, send_rows
from lightning_lockstep.experts.finding import count_experts

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


def run_on_owners(
    experts: nn.Module,
    forward: Forward,
    own_rows: Mapping[str, Tensor],
    group: Group,
    announce: Callable[[str], None],
    tokens: Tensor,
    picks: Tensor,
    weights: Tensor,
) -> Tensor:
    """Return `forward(tokens, picks, weights)`, where each rank has only its `own_rows` of the experts' parameters.

    Every rank of `group` calls it. The gradient of `own_rows` is the sum over all their tokens. `announce` is told what
    travels next. See Note [Dispatch].
    """
    experts_per_rank = count_experts(experts) // group.size
    picks_by_rank = _count_picks(picks // experts_per_rank, group.size)
    is_sent = picks_by_rank > 0

    announce("sending tokens to")
    counts = torch.stack([is_sent.sum(1), picks_by_rank.sum(1)], 1)
    all_counts = torch.cat([counts, exchange_counts(counts, group)], 1)
    sends, _, receives, picks_received = group.read("all_to_all", all_counts.T)
    transfer = Transfer(group, sends, receives)
    sent = torch.nonzero_static(is_sent, size=sum(sends))[:, 1]
    rows = [_TakeRows.apply(tokens, sent), weights.index_select(0, sent), picks.index_select(0, sent).int()]
    their_tokens, their_weights, their_picks = send_rows(
        rows, transfer, functools.partial(announce, "returning the tokens' gradients from")
    )

    own_picks = their_picks - group.rank * experts_per_rank
    is_own = (own_picks >= 0) & (own_picks < experts_per_rank)
    places = torch.nonzero_static(is_own.view(-1), size=sum(picks_received)).view(-1)
    sources = places // picks.shape[1]
    with _holding(experts, own_rows, experts_per_rank):
        results = _run_each_pick(
            forward,
            _TakeRows.apply(their_tokens, sources),
            own_picks.view(-1, 1).index_select(0, places).to(picks.dtype),
            their_weights.view(-1, 1).index_select(0, places),
        )
    sums = _AddRows.apply(results, sources, len(their_tokens))

    (returned,) = send_rows([sums], transfer.back(), functools.partial(announce, "sending gradients to"))
    output: Tensor = _AddRows.apply(returned, sent, len(tokens))
    return output


def _count_picks(owners: Tensor, ranks: int) -> Tensor:
    """How many picks each rank holds of each token, as (ranks, tokens). A pick past the last expert means none."""
    places = owners.clamp(max=ranks).T.long()
    return places.new_zeros(ranks + 1, len(owners)).scatter_add_(0, places, torch.ones_like(places))[:ranks]


def _run_each_pick(forward: Forward, tokens: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """Without rows the experts would raise, and the backward pass must come through them on an idle rank too."""
    if len(tokens):
        return forward(tokens, picks, weights)
    return forward(*(pad(each, (0, 0, 0, 1)) for each in (tokens, picks, weights)))[:0]


@contextlib.contextmanager
def _holding(experts: nn.Module, parameters: Mapping[str, Any], count: int) -> Iterator[None]:
    """Inside, the module has only `count` experts, with these parameters."""
    table = torch_compat.own_parameters(experts)
    all_experts = count_experts(experts)
    torch_compat.set_parameter_table(experts, {**table, **parameters})
    vars(experts)["num_experts"] = count
    try:
        yield
    finally:
        torch_compat.set_parameter_table(experts, table)
        vars(experts)["num_experts"] = all_experts


class _TakeRows(torch.autograd.Function):
    """`rows[index]`, whose gradient adds up in at least 32 bits."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.length = len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AddRows.apply(gradient, ctx.index, ctx.length), None


class _AddRows(torch.autograd.Function):
    """Add each row to the place that `index` gives it among `length` rows, in at least 32 bits.

    Autograd's own would keep the rows for the backward pass. A checkpoint repeats its function up to the last tensor
    that was kept, so this one also spares it the all-to-all that returns the results.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, length: int) -> Tensor:
        ctx.index = index
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return wide.new_zeros(length, rows.shape[1]).index_add_(0, index, wide).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _TakeRows.apply(gradient, ctx.index), None, None

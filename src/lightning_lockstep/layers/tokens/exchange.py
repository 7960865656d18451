"""The collectives between the ranks that divide a sequence."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call

_ADVICE = (
    "With context_parallel_size, all ranks must run the same blocks with gradients, equally often, and read the same "
    "outputs of blocks. Run a pass that is not for training under torch.no_grad()."
)
_AFTER_THE_RUN = "A block's output is still divided between the ranks, and their run has ended. Use it within its step."


class Division(NamedTuple):
    """How a sequence is divided between some `ranks`, among which this one has the place `rank`."""

    length: int
    ranks: int
    rank: int

    @property
    def lengths(self) -> list[int]:
        return [(self.length + self.ranks - 1 - rank) // self.ranks for rank in range(self.ranks)]

    @property
    def own_length(self) -> int:
        return self.lengths[self.rank]

    @property
    def own_range(self) -> range:
        start = sum(self.lengths[: self.rank])
        return range(start, start + self.own_length)

    def own_part(self, whole: Tensor, axis: int) -> Tensor:
        return whole.narrow(axis, self.own_range.start, self.own_length)


class TokenRanks:
    """The ranks that divide each sequence. This class only imagines the others, as the planner does."""

    def __init__(self, size: int, rank: int = 0) -> None:
        self.size = size
        self.rank = rank

    def divide(self, length: int) -> Division:
        """A sequence stays whole if a rank would get a single token, which models take for a step of generation."""
        return Division(length, self.size, self.rank) if length >= 2 * self.size else Division(length, 1, 0)

    def all_to_all(self, name: str | None, flat: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        return flat.new_zeros(sum(receives))

    def average(self, name: str, tensor: Tensor) -> None:
        """Take the mean over the ranks, in place."""


class ConnectedRanks(TokenRanks):
    """The real ones. `is_sharded` says whether the ranks also gather and reduce shards."""

    def __init__(self, context: ParallelContext, is_sharded: bool) -> None:
        ranks = context.dims.tokens
        super().__init__(ranks.size, ranks.rank)
        self._context = context
        self._is_sharded = is_sharded
        self._group = context.group(ranks)
        context.control.backward_traffic.add(self)  # see Note [Late buckets]

    def all_to_all(self, name: str | None, flat: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        if name is not None:
            self.announce(name)  # also for a sequence that stays whole, because other batches may be longer
        return self._group.all_to_all(flat, sends, receives) if len(sends) > 1 else flat.clone()

    def average(self, name: str, tensor: Tensor) -> None:
        self.announce(name)
        self._group.all_reduce(tensor, "mean")

    def announce(self, name: str) -> None:
        context = self._context
        if self._is_sharded:
            context.announce(Call(name, is_in_pass=True), _ADVICE)
        elif context.safeguards.match_calls:
            context.control.announce_among_buckets(name, _ADVICE)


# An operator takes only tensors and numbers, so it goes by the last of these.
_in_use: list[TokenRanks] = []


@contextlib.contextmanager
def exchanging_between(ranks: TokenRanks) -> Iterator[None]:
    _in_use.append(ranks)
    try:
        yield
    finally:
        _in_use.remove(ranks)


def current_ranks() -> TokenRanks:
    if not _in_use:
        raise RuntimeError(_AFTER_THE_RUN)
    return _in_use[-1]


def division_of(length: int) -> Division:
    """How the ranks that share this rank's batch divide so many rows. Without such ranks it has them all."""
    return _in_use[-1].divide(length) if _in_use else Division(length, 1, 0)


def exchange_rows(rows: Tensor, sends: list[int], receives: list[int], name: str | None) -> Tensor:
    """Send rank r the next `sends[r]` rows, and return the `receives[r]` that each has sent here.

    Without a `name` it is not announced, so ranks with other batches need not make it.
    """
    # The compiler and the planner need an operator, which costs the host more than an autograd function.
    is_traced = torch.compiler.is_compiling() or not isinstance(current_ranks(), ConnectedRanks)
    received: Tensor = (_operator if is_traced else _Exchange.apply)(rows, sends, receives, name)
    return received


def _exchange(rows: Tensor, sends: list[int], receives: list[int], name: str | None) -> Tensor:
    width = math.prod(rows.shape[1:])
    counts = ([count * width for count in each] for each in (sends, receives))
    received = current_ranks().all_to_all(name, rows.contiguous().view(-1), *counts)
    return received.view(sum(receives), *rows.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _, ctx.sends, ctx.receives, ctx.call = inputs


def _backward(exchange: Callable[..., Tensor], ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return exchange(gradient, ctx.receives, ctx.sends, f"the backward pass of {ctx.call}"), None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, None)
        return _exchange(*inputs).detach()  # autograd forbids edits of a view that is made here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(_Exchange.apply, ctx, gradient)


_operator = torch.library.custom_op(
    "lockstep::exchange_rows", _exchange, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(lambda rows, sends, receives, name: rows.new_empty(sum(receives), *rows.shape[1:]))
_operator.register_autograd(functools.partial(_backward, _operator), setup_context=_save)


def gather_tokens(own: Tensor, axis: int, division: Division, name: str | None = "joining the ranks' tokens") -> Tensor:
    """Join the ranks' parts of a tensor. Autograd does not see it."""
    copies = own.detach().movedim(axis, 0).expand(division.ranks, *own.movedim(axis, 0).shape).flatten(0, 1)
    sends = [division.own_length] * division.ranks
    joined: Tensor = exchange_rows(copies, sends, division.lengths, name)
    return joined.movedim(0, axis).contiguous()

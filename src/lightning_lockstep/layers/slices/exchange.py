"""The collectives between the ranks that split a layer, with their gradients."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError, name_ranks
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.layout import own_rows, padded_rows

_ADVICE = (
    "With tensor_parallel_size, the ranks that split a layer must all run it, and all read the logits that it has "
    "deferred. Move that out of branches that depend on the rank, or run the model there under torch.no_grad()."
)

# An operator takes only tensors and numbers, so it finds the ranks by a key.
_by_key: weakref.WeakValueDictionary[int, "LayerRanks"] = weakref.WeakValueDictionary()
_keys = itertools.count()


class LayerRanks:
    """The ranks that split each layer. This class only imagines the others, as the planner does."""

    def __init__(self, size: int, rank: int = 0) -> None:
        self.size = size
        self.rank = rank
        self.key = next(_keys)
        _by_key[self.key] = self

    def own_range(self, length: int) -> range:
        return own_rows(length, self.size, self.rank)

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        own = self.own_range(whole.shape[dim])
        return whole.narrow(dim, own.start, len(own))

    def announce(self, name: str) -> None:
        """Say that collectives follow, so that a rank that makes them without the others is found and named."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Take the sum over the ranks, in place."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack the ranks' tensors."""
        return tensor.new_zeros(self.size, *tensor.shape)

    # What autograd can differentiate. A *whole* tensor is the same on all ranks, and so is its gradient.

    def sum(self, term: Tensor) -> Tensor:
        """The whole sum of the ranks' terms."""
        total: Tensor = _Sum.apply(term, self.key)
        return total

    def share(self, whole: Tensor) -> Tensor:
        """A whole tensor, for work of which each rank does a part. The backward pass sums the parts' gradients."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        shared: Tensor = _Share.apply(whole, self.key)
        return shared

    def join(self, own: Tensor, width: int) -> Tensor:
        """The whole tensor, from the ranks' parts of its last dimension."""
        whole: Tensor = _Join.apply(own, width, self.key, self.size, self.rank)
        return whole

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of the last dimension."""
        own: Tensor = _TakePart.apply(whole, self.key, self.size, self.rank)
        return own


class ConnectedLayerRanks(LayerRanks):
    """The real ones. Each run gives them its `context`.

    They are also a service: ranks with another batch may skip a block, and those with the same batch may not.
    """

    def __init__(self, context: ParallelContext) -> None:
        super().__init__(context.dims.layer.size, context.dims.layer.rank)
        self.context = context
        self.number = -1  # `Control` gives it one

    def all_reduce(self, tensor: Tensor) -> None:
        self.context.group(self.context.dims.layer).all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.context.group(self.context.dims.layer).all_gather(stacked, tensor.contiguous())
        return stacked

    def announce(self, name: str) -> None:
        if torch_compat.in_backward() or not self.context.safeguards.match_calls:
            return
        call = Call(name, self.number, replay=_send_nothing, is_in_pass=True)
        if not self.context.control.announce(call, _ADVICE):
            self.serve(name)

    def serve(self, name: str | None = None) -> None:
        """Raise on every rank if only some ranks of a group have come to a call. `name` is this rank's, if it has."""
        names = self.context.world.channel.gather_objects(name)
        for members in self.context.dims.layer.partition:
            present = [member for member in members if names[member] is not None]
            if 0 < len(present) < len(members):
                absent = [member for member in members if member not in present]
                raise LockstepError(
                    f"Of the ranks that share a batch, {name_ranks(present)} came to {names[present[0]]}, and "
                    f"{name_ranks(absent)} did not. {_ADVICE}"
                )


def _send_nothing() -> bool:
    return True


def _summed(term: Tensor, key: int) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    _by_key[key].all_reduce(total)
    return total


def _joined(own: Tensor, width: int, key: int) -> Tensor:
    ranks = _by_key[key]
    lacking = padded_rows(width, ranks.size) - own.shape[-1]
    stacked = ranks.all_gather(F.pad(own, (0, lacking)) if lacking else own)
    lengths = (len(own_rows(width, ranks.size, rank)) for rank in range(ranks.size))
    return torch.cat([part[..., :length] for part, length in zip(stacked, lengths, strict=True)], -1)


# The compiler needs operators. They cost the host more than the plain functions.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_sum_operator = torch.library.custom_op("lockstep::sum_slices", _summed, mutates_args=(), tags=_TAGS)
_sum_operator.register_fake(lambda term, key: term.new_empty(term.shape))
_join_operator = torch.library.custom_op("lockstep::join_slices", _joined, mutates_args=(), tags=_TAGS)
_join_operator.register_fake(lambda own, width, key: own.new_empty(*own.shape[:-1], width))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, key: int) -> Tensor:
        ctx.key = key
        total: Tensor = (_sum_operator if torch.compiler.is_compiling() else _summed)(term, key)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (_Share.apply(gradient, ctx.key) if torch.is_grad_enabled() else gradient), None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, key: int) -> Tensor:
        ctx.key = key
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.key), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, width: int, key: int, size: int, rank: int) -> Tensor:
        ctx.ranks = (key, size, rank)
        whole: Tensor = (_join_operator if torch.compiler.is_compiling() else _joined)(own, width, key)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _TakePart.apply(gradient, *ctx.ranks), None, None, None, None


class _TakePart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, key: int, size: int, rank: int) -> Tensor:
        ctx.ranks = (key, size, rank)
        ctx.width = int(whole.shape[-1])
        own = own_rows(ctx.width, size, rank)
        return whole[..., own.start : own.stop].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Join.apply(gradient, ctx.width, *ctx.ranks), None, None, None

"""The ways into a split block and out of it, and the tensor that passes from one such block to the next.

Note [Split gradients]
Outside the blocks, every rank has one device's tensors and one device's gradients. Inside, it has its own tokens, and
their gradients times the number of ranks. So the usual mean over all ranks gives each weight one device's gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.tokens.exchange import Division, current_ranks, gather_tokens
from lightning_lockstep.trees import map_type

_LEAK = (
    "The loss uses a tensor from inside {}, where each rank has only some of the tokens, so it would not be one "
    "device's. Have the block return that tensor with a row for each token, and reduce it outside. Or leave "
    "context_parallel_size out."
)


class Crossing(NamedTuple):
    """How one tensor passes a block's boundary."""

    division: Division
    axis: int
    # The block's name, and the nodes that have made its arguments.
    block: str = ""
    earlier_nodes: Sequence[Node] = ()
    # Whether the whole tensor may be left to be joined when it is needed.
    is_lazy: bool = False
    factor: float = 1.0

    def reversed(self, is_lazy: bool, factor: float) -> "Crossing":
        return Crossing(self.division, self.axis, is_lazy=is_lazy, factor=factor)


@dataclass
class _Parts:
    """This rank's part of a tensor. The whole is all parts, times the crossing's factor."""

    own: Tensor
    crossing: Crossing
    joined: Tensor | None = None

    def whole(self) -> Tensor:
        """Every rank of the group calls it. From then on the result counts, because it may be edited."""
        if self.joined is None:
            with torch.inference_mode(False):
                joined = gather_tokens(self.own, self.crossing.axis, self.crossing.division)
                self.joined = _scaled(joined, self.crossing.factor)
        return self.joined


class SplitTokens(Tensor):
    """A block's output, or its gradient. It has the whole shape, and holds only this rank's tokens.

    The next block takes those as they are. Any other operation joins the ranks' parts, and runs on the whole.
    """

    parts: _Parts
    __torch_function__: Any = torch_compat.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, parts: _Parts) -> "SplitTokens":
        shape = list(parts.own.shape)
        shape[parts.crossing.axis] = parts.crossing.division.length
        tensor = torch_compat.without_storage(cls, shape, None, parts.own.dtype, parts.own.device)
        tensor.parts = parts
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls) and first.parts.joined is None:
            # FSDP2 and checkpoints do these to a block's arguments.
            parts = first.parts
            is_same_view = func is torch.ops.aten.view.default and list(args[1]) == list(first.shape)
            if is_same_view or func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return cls.of(parts)
            is_cast = func is torch_compat.CAST and kwargs.get("device", first.device) == first.device
            if is_cast or func is torch.ops.aten.clone.default:
                return cls.of(replace(parts, own=func(parts.own, **kwargs)))
        args, kwargs = map_type((args, kwargs), cls, lambda each: each.parts.whole())
        return func(*args, **kwargs)

    # These read a tensor's memory without an operator.

    def data_ptr(self) -> int:
        return self.parts.whole().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.parts.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.parts.whole().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.parts.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.parts.whole().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It must not call the other ranks, because one rank may print it, or a debugger."""
        return f"SplitTokens(shape={tuple(self.shape)}, this rank's tokens={self.parts.own!r})"


def cut(whole: Tensor, crossing: Crossing) -> Tensor:
    """This rank's tokens of a tensor that enters a block."""
    own: Tensor = _CutTokens.apply(whole, crossing)
    return own


def join(own: Tensor, crossing: Crossing) -> Tensor:
    """The whole tensor, of which this rank's tokens leave a block."""
    whole: Tensor = _JoinTokens.apply(own, crossing)
    return whole


def for_all_tokens(tensor: Tensor) -> Tensor:
    """A tensor that enters a block whole. Each rank's tokens then make a part of its gradient."""
    entered: Tensor = _ForAllTokens.apply(tensor) if tensor.requires_grad else tensor
    return entered


class _CutTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, crossing: Crossing) -> Tensor:
        ctx.crossing = crossing
        ctx.was_split = False
        if isinstance(whole, SplitTokens):
            parts = whole.parts
            is_alike = (parts.crossing.division, parts.crossing.axis) == (crossing.division, crossing.axis)
            ctx.was_split = is_alike and parts.joined is None
            if ctx.was_split:
                return _scaled(parts.own.detach(), parts.crossing.factor * crossing.factor)
            whole = parts.whole()
        own = crossing.division.own_part(whole, crossing.axis)
        # A view would keep the other ranks' tokens alive.
        return _scaled(own.clone(memory_format=torch.contiguous_format), crossing.factor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        crossing = ctx.crossing
        return join(gradient, crossing.reversed(ctx.was_split, crossing.factor / crossing.division.ranks)), None


class _JoinTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, crossing: Crossing) -> Tensor:
        ctx.crossing = crossing
        parts = _Parts(own.detach(), crossing._replace(earlier_nodes=()))
        return SplitTokens.of(parts) if crossing.is_lazy else parts.whole().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        crossing = ctx.crossing
        return cut(gradient, crossing.reversed(False, crossing.factor * crossing.division.ranks)), None


class _ForAllTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return (tensor.parts.whole() if isinstance(tensor, SplitTokens) else tensor).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        mean = gradient.clone(memory_format=torch.contiguous_format)
        current_ranks().average("averaging the gradient of a block's argument", mean)
        return mean


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def refuse_leaks(loss: Tensor) -> None:
    """Raise if the loss depends on a split block in another way than through its outputs.

    A block may store a term of its own in an attribute, or a hook may keep one of its tensors.
    """
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.name() == "_CutTokensBackward" and node.crossing.block:
            raise ValueError(_LEAK.format(node.crossing.block))
        if node.name() == "_JoinTokensBackward":
            waiting += node.crossing.earlier_nodes
        else:
            waiting += [earlier for earlier, _ in node.next_functions]

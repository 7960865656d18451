"""Trades tokens for heads around `scaled_dot_product_attention`.

One all-to-all gives each rank all tokens of some heads, so the model's own mask applies as it is. A second trades back.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.tokens.exchange import Division, exchange_rows
from lightning_lockstep.patches import Patches

_stock = F.scaled_dot_product_attention
_OWN_HEADS = (
    "context_parallel_size={ranks} does not divide the {heads} attention heads that tensor_parallel_size leaves each "
    "rank. The product of the two sizes must divide the model's heads."
)


class SplitCall:
    """One call of a block on this rank's tokens."""

    def __init__(self, division: Division) -> None:
        self._ranks = division.ranks
        self._rank = division.rank
        # The compiler makes one graph for all sizes of a tensor, but one for each value of a number.
        self._ruler = torch.empty(division.length, 0, device="cpu")
        # The numbers of the autograd nodes that it has made.
        self.nodes = range(0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        ranks = self._ranks
        if query.shape[1] % ranks:  # the check saw all heads
            raise ValueError(_OWN_HEADS.format(ranks=ranks, heads=query.shape[1]))
        lengths = Division(self._ruler.shape[0], ranks, self._rank).lengths
        own = [query.shape[2]] * ranks
        inputs = [_as_autocast_would(query), *(_with_heads_for(ranks, _as_autocast_would(t)) for t in (key, value))]

        # From (batch, heads, own tokens, width) to a row for each rank and token, and from those to all tokens.
        by_rank = [each.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(3) for each in inputs]
        rows = exchange_rows(torch.cat(by_rank, 3).flatten(0, 1), own, lengths, "trading tokens for heads")
        parts = rows.split([each.shape[3] for each in by_rank], 2)
        query, key, value = (
            part.unflatten(2, (-1, each.shape[3])).permute(1, 2, 0, 3) for part, each in zip(parts, inputs, strict=True)
        )

        if attn_mask is not None:
            attn_mask = _as_addend(attn_mask, query.dtype)
            if attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
                attn_mask = attn_mask.chunk(ranks, -3)[self._rank]
        output = _stock(query, key, value, attn_mask, *args, **kwargs)

        rows = exchange_rows(output.permute(2, 0, 1, 3), lengths, own, "trading heads for tokens")
        by_token: Tensor = rows.unflatten(0, (ranks, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)
        return by_token.transpose(1, 2)


def _as_autocast_would(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor


def _with_heads_for(ranks: int, tensor: Tensor) -> Tensor:
    """Repeat grouped heads of keys or values, until each rank can have those that its queries use."""
    heads = tensor.shape[1]
    return tensor if heads % ranks == 0 else tensor.repeat_interleave(math.lcm(int(heads), ranks) // heads, 1)


_addends = WeakIdKeyDictionary()


def _as_addend(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask once for all blocks. torch would keep a copy for each, and masks are not divided."""
    if mask.dtype != torch.bool or torch.compiler.is_compiling():
        return mask
    stamp = (torch_compat.write_count(mask), dtype)
    if mask not in _addends or _addends[mask][0] != stamp:
        _addends[mask] = stamp, torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)
    addend: Tensor = _addends[mask][1]
    return addend


class _Interception:
    """Says what a call of attention is to do."""

    def __init__(self) -> None:
        self.attend: Callable[..., Tensor] | None = None
        # The latest call that a backward pass has entered. A checkpoint inside it runs attention again.
        self.in_backward: SplitCall | None = None


_interception = _Interception()


@contextlib.contextmanager
def attending_by(attend: Callable[..., Tensor]) -> Iterator[None]:
    before = _interception.attend
    _interception.attend = attend
    try:
        yield
    finally:
        _interception.attend = before


@contextlib.contextmanager
def running(call: SplitCall) -> Iterator[None]:
    """Surround a block's call. Attention is split inside."""
    first_node = torch_compat.next_node_number()
    with attending_by(call.attend):
        yield
    call.nodes = range(first_node, torch_compat.next_node_number())


def repeat_in_backward(call: SplitCall, output_node: Node) -> None:
    """Split attention also where a backward pass repeats a part of the call, without the block's own `forward`."""

    def enter(_: object) -> None:
        _interception.in_backward = call
        torch_compat.after_backward(leave_backward)

    output_node.register_prehook(enter)


def leave_backward() -> None:
    _interception.in_backward = None


@functools.wraps(_stock, assigned=("__name__", "__doc__"))
def _attention(*args: Any, **kwargs: Any) -> Tensor:
    attend = _interception.attend
    call = _interception.in_backward
    # The pass may have left that call. Compiled code cannot ask.
    if attend is None and call is not None and (torch.compiler.is_compiling() or _is_in(call)):
        attend = call.attend
    return (attend or _stock)(*args, **kwargs)


def _is_in(call: SplitCall) -> bool:
    node = torch_compat.running_node_number()
    return node is not None and node in call.nodes


def intercept_attention(blocks: Iterable[nn.Module], patches: Patches) -> None:
    """Replace the function in torch, and in the Python modules of the blocks' layers that have imported it by name."""
    classes = {cls for block in blocks for layer in block.modules() for cls in type(layer).__mro__}
    homes = {F, *filter(None, (sys.modules.get(cls.__module__) for cls in classes))}
    for home in homes:
        for name in [name for name, value in vars(home).items() if value is _stock]:
            patches.callback(setattr, home, name, _stock)
            setattr(home, name, _attention)

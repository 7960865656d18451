"""How a layer computes with a slice of its weight.

Note [Split layers]
All ranks have the same input. A *column* layer computes some of the outputs. The *row* layer after it takes just those
as its inputs, and the ranks sum its results. The backward pass mirrors that: it sums the gradients of the column
layer's input. Column layers that are given the same tensor share that sum, so a transformer's block makes four.

All of it is done on plain tensors. A layer that holds its whole weight computes as it always has.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.slices.exchange import LayerRanks
from lightning_lockstep.layers.slices.plans import Scope, SplitLayer, SplitPlan, Style
from lightning_lockstep.sharding.plain import add_method, arguments_of_wrapper, copy_as_plain
from lightning_lockstep.sharding.setup.policies import has_forward

Forward = Callable[..., Tensor]

_ROWS = (Style.ROW, Style.ROW_OF_WHOLE)
# On an input of a compiled module: what its column layers compute with.
_SHARED = "_lockstep_shared"


class DrawSwitch(Protocol):
    """Between `begin` and `end` this rank draws other random numbers than the others. Either may be repeated."""

    def begin(self) -> None: ...

    def end(self) -> None: ...


class Splitting:
    """What the split layers of one scope have in common."""

    def __init__(self, ranks: LayerRanks) -> None:
        self.ranks = ranks
        # None if the scope draws no random numbers.
        self.draws: DrawSwitch | None = None
        # The latest input of a column layer, its write count, and what the layer computed with.
        self._shared: tuple[Tensor, int, Tensor] | None = None

    def share(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            shared: Tensor | None = getattr(input, _SHARED, None)
            return self.ranks.share(input) if shared is None else shared
        if not torch.is_grad_enabled():
            return input
        latest = self._shared
        count = torch_compat.write_count(input)
        if latest is None or latest[0] is not input or latest[1] != count:
            latest = self._shared = (input, count, self.ranks.share(input))
        return latest[2]

    def begin_slices(self) -> None:
        """Each rank has other features from here on, so it needs other dropout masks."""
        if self.draws is not None:
            self.draws.begin()

    def end_slices(self) -> None:
        if self.draws is not None:
            self.draws.end()

    def forget_input(self) -> None:
        if not torch.compiler.is_compiling():
            self._shared = None


def split_layers(plan: SplitPlan, ranks: LayerRanks) -> list[Splitting]:
    """Make each layer of the plan compute its part whenever it holds a slice. The result has one entry a scope."""
    return [split_scope(scope, ranks) for scope in plan.scopes]


def split_scope(scope: Scope, ranks: LayerRanks) -> Splitting:
    splitting = Splitting(ranks)
    for split in scope.layers:
        if split.is_transposed or (split.style in _ROWS and split.base.bias is not None):
            _wrap(split.base, _product, split, splitting)
        if split.style is Style.LATENT:
            _wrap_latent(split, scope, splitting)
        elif split.cut is not None:
            _wrap(split.layer, _FORWARDS[split.style], split, splitting)
    columns = {split.layer: split for split in scope.layers if split.style in (Style.COLUMN, Style.COLUMN_JOINED)}
    for parent in filter(has_forward, scope.module.modules()):
        siblings = [columns[child] for child in parent.children() if child in columns]
        if len(siblings) > 1:
            add_method(parent, "forward", _sharing_inputs, parent.forward, siblings[0], ranks)
            copy_as_plain(parent)
    return splitting


def _sharing_inputs(
    parent: nn.Module, stock: Forward, column: SplitLayer, ranks: LayerRanks, /, *args: Any, **kwargs: Any
) -> object:
    """Compiled code in a checkpoint may not remember an input in `Splitting`. So each brings along what is shared."""
    if not (torch.compiler.is_compiling() and holds_slice(column)):
        return stock(*args, **kwargs)

    def with_shared(value: object) -> object:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        alias = value.view_as(value)
        setattr(alias, _SHARED, ranks.share(value))
        return alias

    return stock(*map(with_shared, args), **{name: with_shared(value) for name, value in kwargs.items()})


def holds_slice(split: SplitLayer) -> bool:
    weight: Any = split.base.weight
    return split.cut is not None and weight.shape[split.cut.dim] != split.cut.length


def ranks_of_classes(head: nn.Module) -> LayerRanks | None:
    """The ranks that divide a linear layer's outputs, if it holds a slice now and would join them itself."""
    for forward, split, splitting in arguments_of_wrapper(head, "forward", _forward):
        if forward is _column_joined and holds_slice(split):
            ranks: LayerRanks = splitting.ranks
            return ranks
    return None


def _wrap(layer: nn.Module, forward: Forward, split: SplitLayer, splitting: Splitting) -> None:
    add_method(layer, "forward", _forward, layer.forward, forward, split, splitting)
    copy_as_plain(layer)


def _forward(
    layer: nn.Module,
    stock: Forward,
    forward: Forward,
    split: SplitLayer,
    splitting: Splitting,
    /,
    input: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not holds_slice(split):
        return stock(input, *args, **kwargs)
    return forward(lambda own: stock(own, *args, **kwargs), split, splitting, input)


def _column(stock: Forward, split: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
    splitting.end_slices()  # LoRA drops parts of the whole input
    own = stock(splitting.share(input))
    splitting.begin_slices()
    return own


def _column_joined(stock: Forward, split: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
    assert split.cut is not None
    return splitting.ranks.join(stock(splitting.share(input)), split.cut.length)


def _row(stock: Forward, split: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
    splitting.forget_input()
    splitting.begin_slices()
    term = stock(input)
    splitting.end_slices()
    total = splitting.ranks.sum(term)
    bias: Any = split.base.bias
    return total if bias is None else total + bias.to(total.dtype)


def _row_of_whole(stock: Forward, split: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
    return _row(stock, split, splitting, splitting.ranks.cut(input))


def _product(stock: Forward, split: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
    """A row layer adds its bias once, after the sum. And GPT-2's layer would expect all of its outputs."""
    base: Any = split.base
    bias = None if split.style in _ROWS else base.bias
    return F.linear(input, base.weight.T if split.is_transposed else base.weight, bias)


def _words(stock: Forward, split: SplitLayer, splitting: Splitting, ids: Tensor) -> Tensor:
    """Look up this rank's words with the layer's own `forward`, which may scale them."""
    assert split.cut is not None
    layer: Any = split.base
    own = splitting.ranks.own_range(split.cut.length)
    # A word outside the vocabulary is left to raise on every rank.
    is_elsewhere = ((ids < own.start) | (ids >= own.stop)) & (ids >= 0) & (ids < split.cut.length)
    padding = layer.padding_idx
    vars(layer)["padding_idx"] = padding - own.start if padding is not None and padding in own else None
    try:
        found = stock((ids - own.start).masked_fill(is_elsewhere, 0))
    finally:
        vars(layer)["padding_idx"] = padding
    return splitting.ranks.sum(found.masked_fill(is_elsewhere.unsqueeze(-1), 0))


def _embedding_width(stock: Forward, split: SplitLayer, splitting: Splitting, ids: Tensor) -> Tensor:
    assert split.cut is not None
    return splitting.ranks.join(stock(ids), split.cut.length)


def _wrap_latent(split: SplitLayer, scope: Scope, splitting: Splitting) -> None:
    """DeepSeek's attention gives the last outputs of this whole layer straight to each rank's heads."""
    attention: Any = next(module for module in scope.module.modules() if split.layer in module.children())
    rotary = attention.qk_rope_head_dim

    def forward(stock: Forward, _: SplitLayer, splitting: Splitting, input: Tensor) -> Tensor:
        output = stock(input)
        return torch.cat([output[..., :-rotary], splitting.ranks.share(output[..., -rotary:])], -1)

    # It has no slice of its own, so it goes by another layer's.
    _wrap(split.layer, forward, next(other for other in scope.layers if other.style is Style.COLUMN), splitting)


_FORWARDS: dict[Style, Forward] = {
    Style.COLUMN: _column,
    Style.COLUMN_JOINED: _column_joined,
    Style.ROW: _row,
    Style.ROW_OF_WHOLE: _row_of_whole,
    Style.WORDS: _words,
    Style.EMBEDDING_WIDTH: _embedding_width,
}

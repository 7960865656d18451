"""Finds a model's heads, and makes them return deferred logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.logits import losses  # noqa: F401  # it registers its operations, and so all others
from lightning_lockstep.layers.logits.deferred import DeferredLogits, Logits, Values, may_defer
from lightning_lockstep.layers.logits.expression import Expression, Source
from lightning_lockstep.layers.logits.vocabulary import Vocabulary
from lightning_lockstep.layers.slices.styles import ranks_of_classes
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.plain import add_method_until
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.setup.policies import repeated_blocks

_NO_HEAD = (
    "defer_logits=True found no head in {}: no plain nn.Linear outside its repeated blocks has an output for each "
    "word. Pass the head's name, as in defer_logits='{}', or leave the option out."
)
_NOT_A_HEAD = (
    "defer_logits={!r} names no nn.Linear that computes with its own plain weight. Pass True, or a name such as '{}'."
)


def find_heads(root: nn.Module, wanted: bool | str) -> list[nn.Linear]:
    """The layers that the option `defer_logits` means. It raises a ValueError if there are none.

    A head that is wrapped, as LoRA does, has several.
    """
    in_blocks = {layer for block in repeated_blocks(root) for layer in block.modules()}
    linears = {name: layer for name, layer in root.named_modules() if isinstance(layer, nn.Linear)}
    outside = {name: layer for name, layer in linears.items() if layer not in in_blocks}
    if isinstance(wanted, str):
        named = (layer for name, layer in root.named_modules() if f".{name}".endswith(f".{wanted}"))
        inside = [inner for layer in named for inner in layer.modules() if isinstance(inner, nn.Linear)]
        widest = max((layer.out_features for layer in inside), default=0)
        heads = [layer for layer in inside if layer.out_features == widest]
    else:
        heads = _heads_among(list(outside.values()), root)
    heads = list(filter(_is_plain, dict.fromkeys(heads)))
    if heads:
        return heads
    likeliest = max(reversed(outside), key=lambda name: outside[name].out_features, default="model.head")
    if isinstance(wanted, str):
        raise ValueError(_NOT_A_HEAD.format(wanted, likeliest))
    raise ValueError(_NO_HEAD.format(type(root).__name__, likeliest))


def _heads_among(linears: list[nn.Linear], root: nn.Module) -> list[nn.Linear]:
    """Those that the model names as Transformers' do, or else those that are as wide as its vocabulary."""
    models: list[Any] = [module for module in root.modules() if hasattr(type(module), "get_output_embeddings")]
    named = [model.get_output_embeddings() for model in models]
    inside = {inner for head in named if isinstance(head, nn.Module) for inner in head.modules()}
    candidates = [layer for layer in linears if layer in inside]
    if candidates:
        words = max(layer.out_features for layer in candidates)
        return [layer for layer in candidates if layer.out_features == words]
    words = max((layer.num_embeddings for layer in root.modules() if isinstance(layer, nn.Embedding)), default=0)
    # A vocabulary may be padded, or lack some tokens that are only read.
    wide = [layer for layer in linears if words and 0.9 < layer.out_features / words < 1.1]
    return wide or [layer for layer in linears[-1:] if layer.out_features > layer.in_features]


def _is_plain(layer: nn.Linear) -> bool:
    """A subclass with a `forward` of its own, such as a quantised layer, computes something else."""
    return torch_compat.original_class(layer).forward is nn.Linear.forward


def defer_logits(heads: list[nn.Linear], on_whole: Callable[[str], None], patches: Patches) -> None:
    """Make the heads return deferred logits, until `patches` closes. See Note [Deferred logits].

    `on_whole` is told the name of each operation that computes whole logits after all.
    """
    for head in heads:
        add_method_until(patches, head, "forward", _forward, head.forward, on_whole)


@torch_compat.never_compiled
def _forward(
    head: nn.Linear, stock: Callable[[Tensor], Tensor], on_whole: Callable[[str], None], /, input: Tensor
) -> Tensor:
    if input.ndim < 2 or not input.numel() or not may_defer():
        return stock(input)
    # Without gradients, a step of generation gains nothing. Nor do logits that are smaller than the weight's copy.
    if not torch.is_grad_enabled() and (input.shape[-2] == 1 or input.shape[:-1].numel() < head.in_features):
        return stock(input)
    ranks = ranks_of_classes(head)
    if ranks is None and parameter_of(head.weight).shape != head.weight.shape:
        on_whole("a head that tensor parallelism splits, but not as a plain 'colwise_gather_output' layer")
        return stock(input)
    if is_sharded(head.weight):
        on_whole("a call of the head outside the model's forward pass")
        return stock(input)
    dtype = _computing_dtype(input, head.weight)
    if dtype is None or input.shape[-1] != head.weight.shape[1]:
        return stock(input)  # it raises

    has_graph = torch.is_grad_enabled()
    hidden = (input if has_graph else input.detach()).to(dtype)
    # The logits may be used after the weight has been resharded, updated or edited. So they get a copy.
    with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
        weight, bias = (each if each is None else each.to(dtype, copy=True) for each in (head.weight, head.bias))
    vocabulary = None
    if ranks is not None:
        vocabulary = Vocabulary(ranks, head.out_features)
        hidden = ranks.share(hidden)
    shape = torch.Size([*input.shape[:-1], head.out_features if vocabulary else len(weight)])
    source = Source.of(hidden, weight, bias, vocabulary)
    expression = Expression((source,), shape, input.ndim - 1, dtype, vocabulary=vocabulary)
    return DeferredLogits.of(Logits(expression, Values(expression, on_whole)))


def _computing_dtype(input: Tensor, weight: Tensor) -> torch.dtype | None:
    kind = input.device.type
    if torch.is_autocast_enabled(kind) and torch.float64 not in (input.dtype, weight.dtype):
        return torch.get_autocast_dtype(kind)
    return input.dtype if input.dtype == weight.dtype else None

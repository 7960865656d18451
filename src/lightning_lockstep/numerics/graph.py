"""Plain words for autograd's graph."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.weights import parameter_of

Node = Any  # of autograd's graph. Its attributes depend on its operation.
# A tensor in the graph: the node that made it, and which of its outputs it is.
Edge = tuple[Node, int]

# Operations that change no value. `_Exit` and `_DDPSink` are a sharded unit's and DDP's.
NEUTRAL = frozenset(
    ("Alias", "Clone", "ToCopy", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "_Exit", "_DDPSink")
)


def operation(node: Node) -> str:
    """The operation's name, such as "Mean" for MeanBackward0."""
    return _without_suffix(node.name())


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"Backward.*", "", name.rpartition(":")[2])


def inputs(node: Node) -> list[Edge]:
    """Those that have a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def shape(edge: Edge) -> tuple[int, ...]:
    return torch_compat.output_shape(*edge)


def size(edge: Edge) -> int:
    return math.prod(shape(edge))


def past_neutral(edge: Edge) -> Edge:
    """The tensor of which this one is only a view, a copy or a cast."""
    node, output = edge
    while operation(node) in NEUTRAL and node.next_functions[output][0] is not None:
        node, output = node.next_functions[output]
    return node, output


def constant_operand(node: Node) -> Tensor | float | None:
    """What a product's one differentiable input is multiplied by, or a quotient's numerator is divided by."""
    (first, _), *others = node.next_functions
    if first is None:
        name = "self" if operation(node) == "Mul" else None
    else:
        name = "other" if not others or others[0][0] is None else None
    return None if name is None else torch_compat.saved(node, name)


def reduced_dims(node: Node) -> set[int]:
    """The dimensions of its input that a reduction takes away."""
    ndim = len(shape(inputs(node)[0]))
    dims = torch_compat.saved(node, "dim")
    if dims is None or dims == ():
        return set(range(ndim))
    return {signed(dim) % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)}


def signed(number: int) -> int:
    """Nodes give negative arguments back as unsigned 64-bit numbers."""
    return number - 2**64 if number >= 2**63 else number


def upstream(edge: Edge, depth: int) -> Iterator[Node]:
    """Yield the nodes that a tensor was made by, up to `depth` operations back, the nearest first."""
    layer = [edge[0]]
    for _ in range(depth):
        yield from layer
        layer = list(dict.fromkeys(earlier for node in layer for earlier, _ in inputs(node)))


def parameters_before(loss: Tensor) -> Iterator[Tensor]:
    """Yield the leaves that a backward pass would reach, the nearest first. Reentrant checkpoints hide theirs."""
    for node in _nodes_before(loss):
        leaf = getattr(node, "variable", None)
        if leaf is not None:
            yield parameter_of(leaf)


def may_hide_parameters(loss: Tensor) -> bool:
    """Whether a backward pass would go through a reentrant checkpoint."""
    return any(operation(node) == "CheckpointFunction" for node in _nodes_before(loss))


def _nodes_before(loss: Tensor) -> Iterator[Node]:
    nodes: list[Node] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)

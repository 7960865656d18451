"""Reads from autograd's graph how a loss was put together."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.exits import EXIT_NODE
from lightning_lockstep.sharding.running.weights import parameter_of

Node = Any  # of autograd's graph. Its attributes depend on its operation.

# Terms may be stacked before they are summed.
_FEW = 16
# On a single number, these change nothing.
_NEUTRAL = ("CloneBackward", "ToCopyBackward", "ViewBackward", "SqueezeBackward", "UnsqueezeBackward", "AliasBackward")
_NEUTRAL_ON_ONE = ("MeanBackward", "SumBackward")


def last_operation(loss: Tensor) -> Node | None:
    """Return the last node that changes the loss's value. DDP, Fabric and sharded units add others after it."""
    node: Node = loss.grad_fn
    output = loss.output_nr
    while node is not None:
        if node.name() in ("_DDPSinkBackward", EXIT_NODE):
            node, output = node.next_functions[output]
        elif node.name().startswith(_NEUTRAL + _NEUTRAL_ON_ONE) and is_small(node.next_functions[0], most=1):
            node, output = node.next_functions[0]
        else:
            break
    return node


def is_small(edge: tuple[Node | None, int], most: int = _FEW) -> bool:
    """Whether the tensor on an edge of the graph has at most so many elements."""
    node, output = edge
    return node is not None and torch_compat.output_size(node, output) <= most


def arithmetic_before(last: Node | None, ends_at: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Yield `last`, and the operations on a few numbers that lead up to it, but none before one that `ends_at`."""
    waiting = [] if last is None else [last]
    seen = {last}
    while waiting:
        node = waiting.pop()
        yield node
        if ends_at(node):
            continue
        for earlier, output in node.next_functions:
            if earlier not in seen and is_small((earlier, output)):
                seen.add(earlier)
                waiting.append(earlier)


def parameters_before(loss: Tensor) -> Iterator[Tensor]:
    """Yield the leaves that a backward pass would reach, the nearest first. Reentrant checkpoints hide theirs."""
    nodes: list[Node] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        leaf = getattr(node, "variable", None)
        if leaf is not None:
            yield parameter_of(leaf)
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)

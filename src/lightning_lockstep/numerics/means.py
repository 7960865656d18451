"""Finds the means that a loss is a sum of, so that the audit can tell whether the ranks weigh their items alike."""

from typing import NamedTuple

from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.numerics.graph import Node, is_small
from lightning_lockstep.sharding.running.exits import EXIT_NODE

_MOST_NODES = 256
_LINEAR = tuple(f"{name}Backward" for name in ("Add", "Sub", "Neg", "Mul", "Div", "Clone", "ToCopy", "View", "Stack"))


class MeanNode(NamedTuple):
    """An operation that reduces many items to one number."""

    node: Node
    # The number of items that it is taken to be a mean of.
    denominator: float
    # What the node itself divides by. It is 1 for a sum that a later node divides.
    own_divisor: float


def means_in(last: Node | None) -> list[MeanNode]:
    """Walk back from a loss's last operation, through sums and factors, to the reductions."""
    found = []
    waiting = [(last, 1.0)]  # each node, with what the nodes after it divide by
    for _ in range(_MOST_NODES):
        if not waiting:
            break
        node, later_divisor = waiting.pop()
        if node is None:
            break
        mean = _as_mean(node, later_divisor)
        if mean is not None:
            found.append(mean)
        else:
            waiting += _summands(node, later_divisor)
    return found


def _as_mean(node: Node, later_divisor: float) -> MeanNode | None:
    targets = torch_compat.target_count(node)
    if targets is not None:
        return MeanNode(node, float(targets), float(targets))
    items = torch_compat.divisor_of_loss(node)
    if items is not None:
        return MeanNode(node, float(items if items != 1 else later_divisor), float(items))
    if not _is_reduction(node):
        return None
    edge = node.next_functions[0]
    source, _ = edge
    if is_small(edge, most=1) or source.name() == "StackBackward0":  # it combines terms, and not items
        return None
    divisor = torch_compat.divisor_of(node)
    return MeanNode(node, float(divisor or later_divisor), float(divisor or 1))


def _summands(node: Node, later_divisor: float) -> list[tuple[Node | None, float]]:
    """Return the nodes of which `node` is a linear function, each with what it is divided by."""
    if node.name() == "DivBackward0":
        (numerator, _), (denominator, _) = node.next_functions
        divisor = torch_compat.divisor_of(node)
        is_by_a_constant = denominator is None
        if is_by_a_constant and isinstance(divisor, Tensor) and divisor.numel() == 1:
            return [(numerator, later_divisor * float(divisor))]
    elif _is_reduction(node) or node.name().startswith((*_LINEAR, EXIT_NODE)):
        return [(source, later_divisor) for source, output in node.next_functions if is_small((source, output))]
    return []


def _is_reduction(node: Node) -> bool:
    return node.name() in ("SumBackward0", "MeanBackward0")

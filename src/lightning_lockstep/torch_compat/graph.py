"""The private names of autograd's nodes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils import _python_dispatch

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's `reduction`


def will_run(node: Any) -> bool:
    """Whether the current backward pass goes through this node, before or after now."""
    return bool(torch._C._will_engine_execute_node(node))


def will_reach_any(leaves: Iterable[Tensor]) -> bool:
    """Whether the current backward pass computes a gradient for any of these."""
    if in_function_transform():  # it differentiates tensors of its own
        return False
    with _python_dispatch._disable_current_modes():  # the pass may be one that a compiler is tracing
        return any(_will_reach(leaf) for leaf in leaves if leaf.requires_grad)


def _will_reach(leaf: Tensor) -> bool:
    node = get_gradient_edge(leaf).node
    try:
        return will_run(node)
    except RuntimeError:  # torch's answer for an input of `autograd.grad`
        return True


def is_newest_node(node: Any) -> bool:
    """Whether this thread has made no other since."""
    return bool(node._sequence_nr() + 1 == torch._C._autograd._get_sequence_nr())


def in_function_transform() -> bool:
    """Whether this is inside `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def output_size(node: Any, output: int) -> int:
    return math.prod(node._input_metadata[output].shape)


def target_count(node: Any) -> Tensor | None:
    """The denominator, if the node is the mean of `nll_loss` or `cross_entropy`."""
    is_mean = node.name() in ("NllLossBackward0", "NllLoss2DBackward0") and node._saved_reduction == _MEAN
    return node._saved_total_weight.detach() if is_mean else None


def divisor_of(node: Any) -> Tensor | int | None:
    """For a division or a mean."""
    if node.name() == "MeanBackward0":
        return int(node._saved_self_sym_numel)
    divisor: Tensor | None = node._saved_other if node.name() == "DivBackward0" else None
    return divisor


def divisor_of_loss(node: Any) -> int | None:
    """For one of torch's losses that reduces by itself, such as `mse_loss`."""
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _MEAN and node.next_functions[0][0] is not None:
        return output_size(*node.next_functions[0])
    return 1 if reduction == _SUM else None

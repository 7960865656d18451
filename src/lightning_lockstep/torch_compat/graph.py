"""The private names of autograd's nodes."""

import math
from typing import Any

from torch import Tensor

_MEAN = 1  # ATen's number for reduction="mean"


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

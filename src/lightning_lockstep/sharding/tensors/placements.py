"""Cheap questions about a DTensor's placements, for the dispatch of each operation."""

from torch import Tensor
from torch.distributed.tensor import DTensor


def is_partial(tensor: DTensor) -> bool:
    """Whether the ranks hold terms of a reduction that is not finished."""
    return any(placement.is_partial() for placement in tensor.placements)


def has_layout_of(first: DTensor, other: Tensor) -> bool:
    """Whether `other` is sharded in the same way as `first`, and has its shape."""
    layout = (first.shape, first.placements, first.device_mesh)
    return isinstance(other, DTensor) and (other.shape, other.placements, other.device_mesh) == layout

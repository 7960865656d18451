"""Many tensors in one message."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm import Group


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as a view of pairs of floats. Any other stays as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def average(tensors: Sequence[Tensor], group: Group, wire: torch.dtype | None = None) -> None:
    """Replace tensors by their means over `group`. They travel as `wire`, or else in one message for each dtype."""
    messages: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        messages.setdefault(wire or tensor.dtype, []).append(tensor)
    for dtype, contents in messages.items():
        sizes = [tensor.numel() for tensor in contents]
        message = contents[0].new_empty(sum(sizes), dtype=dtype)
        slots = [slot.view(tensor.shape) for slot, tensor in zip(message.split(sizes), contents, strict=True)]
        for slot, tensor in zip(slots, contents, strict=True):
            slot.copy_(tensor)
        group.all_reduce(message, "mean")
        for slot, tensor in zip(slots, contents, strict=True):
            tensor.copy_(slot)

"""Which part of a whole tensor a rank, or a file, holds."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import TypeGuard

import torch
from torch import Tensor

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.layout import Box, TensorLayout
from lightning_lockstep.torch_compat import local_tensor


class Piece:
    """This rank's part of a tensor of `shape`."""

    def __init__(self, local: Tensor, shape: Sequence[int], offsets: Sequence[int]) -> None:
        self.local = local
        self.shape = tuple(shape)
        self.box = Box(tuple(offsets), tuple(local.shape))


def piece_of(tensor: Tensor) -> Piece:
    """This rank's piece of a plain or sharded tensor. It is a view, and takes no collective call."""
    layout = TensorLayout.of(tensor)
    if not layout.is_made_of_boxes:
        raise CheckpointError(
            f"Checkpoints hold Shard and Replicate placements, not {layout.placements!r}: redistribute."
        )
    box = layout.box
    local = local_tensor(tensor).detach()
    return Piece(local if local.numel() else local.new_empty(box.sizes), tensor.shape, box.offsets)


def tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes, none of them empty, hold each element exactly once."""
    whole = Box.whole(shape)
    if any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
        return False
    if sum(box.numel for box in boxes) != whole.numel or any(whole.overlap(box) != box for box in boxes):
        return False
    if not all(box.is_one_run(shape) for box in boxes):
        return not any(one.overlap(other) for one, other in combinations(boxes, 2))
    # Runs need only follow each other, which spares comparing all pairs.
    position = 0
    for box in sorted(boxes):
        if position != sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(box.offsets)):
            return False
        position += box.numel
    return True


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is an ordinary tensor with data, which is nothing more than its type, shape and bytes."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def as_words(tensor: Tensor) -> Tensor:
    """The tensor's bits, as the widest integers that fit."""
    data = as_bytes(tensor.detach())
    if not data.numel() or data.numel() % 8 or data.storage_offset() % 8:
        return data
    return data.view(torch.int64)

"""Which part of a whole tensor a rank, or a file, holds."""

import ctypes
import hashlib
import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.torch_compat import local_tensor

# A block stays in a CPU's cache, and is worth a kernel on other devices.
_HASHED_AT_ONCE_ON_CPU, _HASHED_AT_ONCE = 2**16, 2**20


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        offsets = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(end - offset for offset, end in zip(offsets, map(min, self.ends, other.ends), strict=True))
        return Box(offsets, sizes) if all(size > 0 for size in sizes) else None

    def view(self, tensor: Tensor, held: "Box | None" = None) -> Tensor:
        """This box's part of `tensor`, which is the whole, or the part of it that `held` says."""
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(dim, offset - (held.offsets[dim] if held else 0), size)
        return tensor

    def is_one_run(self, shape: Sequence[int]) -> bool:
        """Whether its elements follow each other in a contiguous tensor of `shape`."""
        first = next((dim for dim, size in enumerate(self.sizes) if size > 1), len(shape))
        return self.sizes[first + 1 :] == tuple(shape[first + 1 :])


class Piece:
    """This rank's part of a tensor of `shape`."""

    def __init__(self, local: Tensor, shape: Sequence[int], offsets: Sequence[int]) -> None:
        self.local = local
        self.shape = tuple(shape)
        self.box = Box(tuple(offsets), tuple(local.shape))


def piece_of(tensor: Tensor) -> Piece:
    """Shares memory with the tensor, and makes no collective call."""
    if not isinstance(tensor, DTensor):
        return Piece(tensor.detach(), tensor.shape, (0,) * tensor.ndim)
    mesh, offsets, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            dim, step = placement.dim, -(-sizes[placement.dim] // mesh.size(axis))
            start = min(step * mesh.get_local_rank(axis), sizes[dim])
            offsets[dim] += start
            sizes[dim] = min(step, sizes[dim] - start)
        elif not isinstance(placement, Replicate):
            raise CheckpointError(f"Checkpoints hold Shard and Replicate placements, not {placement!r}: redistribute.")
    local = local_tensor(tensor).detach()
    return Piece(local if local.numel() else local.new_empty(sizes), tensor.shape, offsets)


def tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes, none of them empty, hold each element exactly once."""
    whole = Box.whole(shape)
    if any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
        return False
    if sum(box.numel for box in boxes) != whole.numel or any(whole.overlap(box) != box for box in boxes):
        return False
    if not all(box.is_one_run(shape) for box in boxes):
        return not any(one.overlap(other) for one, other in combinations(boxes, 2))
    position = 0
    for box in sorted(boxes):
        if position != sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(box.offsets)):
            return False
        position += box.numel
    return True


def is_dense(value: object) -> bool:
    """An ordinary tensor with data, which is nothing more than its type, shape and bytes."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor, and otherwise a copy."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def memory_of(data: Tensor) -> memoryview:
    """Of a contiguous CPU tensor, which must stay alive. `.numpy()` would forbid resizing the tensor for good."""
    return memoryview((ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr())).cast("B")


def as_words(tensor: Tensor) -> Tensor:
    """The tensor's bits, as the widest integers that fit."""
    data = as_bytes(tensor.detach())
    return data if data.numel() % 8 or data.storage_offset() % 8 or not data.numel() else data.view(torch.int64)


def hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    """A multilinear hash of each block, on the tensor's own device: 32-bit words times random 64-bit keys, summed.

    Two different blocks collide with a chance of at most 2^-32, whatever the difference.
    """
    keys: dict[torch.device, Tensor] = {}
    sums = []
    for tensor in tensors:
        if tensor.device not in keys:
            size = _HASHED_AT_ONCE_ON_CPU if tensor.is_cpu else _HASHED_AT_ONCE
            dice = torch.Generator().manual_seed(0)
            drawn = torch.empty(size, dtype=torch.int64, device="cpu").random_(-(2**63), None, generator=dice)
            keys[tensor.device] = drawn.to(tensor.device)
        data, key = as_bytes(tensor), keys[tensor.device]
        words = data if len(data) % 4 else (data.clone() if data.storage_offset() % 4 else data).view(torch.int32)
        sums.append(torch.stack([block.long().mul_(key[: len(block)]).sum() for block in words.split(len(key))]))
    return [hashlib.sha256(repr(each.tolist()).encode()).digest() for each in sums]

"""What a transport must do, and the arithmetic that the CPU transports share.

Note [Rank order]
Every element is reduced once, by adding the ranks' values in rank order. So all ranks get the same bits, run after run,
wherever the element lies in its buffer: a resumed run stays exact although DDP lays its buckets out anew.
"""

import ctypes
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["sum", "mean", "max", "min"]

_FOLDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_SMALL_BYTES = 1024
_AnyLength = ctypes.c_ubyte * (sys.maxsize // 2)


class Transport(ABC):
    """Blocking collectives on flat, contiguous tensors. `input` may be this rank's part of `output`."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: Reduction) -> None: ...

    @abstractmethod
    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    @abstractmethod
    def reduce_scatter(self, output: Tensor, input: Tensor, op: Reduction) -> None: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> None: ...

    @abstractmethod
    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None: ...


class CpuTransport(Transport):
    """Builds the collectives from an all-gather and a reduction of pieces, with one piece for each rank.

    Pieces may differ in length, and may be empty.
    """

    rank: int
    size: int

    @abstractmethod
    def all_gather_pieces(self, pieces: Sequence[Tensor]) -> None:
        """Fill `pieces[r]` with what rank r holds there."""

    @abstractmethod
    def reduce_pieces(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        """Reduce every rank's `pieces[self.rank]` into `output`, which may be that piece."""

    @abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's short message. All are of one length."""

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        if tensor.nbytes <= _SMALL_BYTES:
            messages = bytearray().join(self.exchange(bytes(tensor.view(torch.uint8).tolist())))
            reduce_parts(tensor, torch.frombuffer(messages, dtype=tensor.dtype).chunk(self.size), op)
            return
        pieces = tensor.tensor_split(self.size)
        self.reduce_pieces(pieces[self.rank], pieces, op)
        self.all_gather_pieces(pieces)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        pieces = output.tensor_split(self.size)
        if pieces[self.rank].data_ptr() != input.data_ptr():
            pieces[self.rank].copy_(input)
        self.all_gather_pieces(pieces)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Reduction) -> None:
        self.reduce_pieces(output, input.tensor_split(self.size), op)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self.all_gather_pieces([tensor if rank == source else tensor[:0] for rank in range(self.size)])


def reduce_parts(output: Tensor, parts: Sequence[Tensor], op: Reduction) -> None:
    """Reduce the ranks' `parts` into `output`, which may be one of them. See Note [Rank order].

    16-bit floats add up in 32 bits, so that a mean that fits cannot overflow.
    """
    fold = _FOLDS[op]
    if output.is_floating_point() and output.itemsize < 4:
        total = parts[0].float()
        fold(total, parts[1], out=total)
    elif len(parts) == 2:
        total = fold(parts[0], parts[1], out=output)
    else:
        total = fold(parts[0], parts[1])  # `output` may be a later part
    for part in parts[2:]:
        fold(total, part, out=total)
    if op == "mean":
        if len(parts).bit_count() == 1:  # multiplying is faster, and for a power of two gives the same bits
            total.mul_(1 / len(parts))
        else:
            total.div_(len(parts))
    if total is not output:
        output.copy_(total)


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a writable view of a CPU tensor's memory. It is valid while the tensor lives.

    `.numpy()` would forbid resizing the tensor for good.
    """
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    lacks_its_data = tensor.numel() and tensor.untyped_storage().nbytes() < end
    if not (tensor.is_cpu and tensor.is_contiguous()) or lacks_its_data:
        raise ValueError("Our transports carry contiguous CPU tensors that hold their data.")
    return memoryview(_AnyLength.from_address(tensor.data_ptr() or 1)).cast("B")[: tensor.nbytes]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spin_seconds(ranks: int) -> float:
    """How long to poll before sleeping. Waking is slower than most messages, unless the peer needs this core."""
    return 0.001 if ranks <= usable_cores() else 0.0

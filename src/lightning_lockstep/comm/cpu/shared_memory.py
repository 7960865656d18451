"""CPU collectives within a host, through a shared segment.

Note [Two halves]
Data moves in rounds: write, barrier, read. Rounds alternate between the halves of the segment. A rank that writes a
half again has passed the barrier of the round in between, which its peers enter only after reading that half.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.cpu.host_link import HostLink
from lightning_lockstep.comm.transport import CpuTransport, Reduction, bytes_of, reduce_parts

_CACHE_LINE = 64


class SharedMemory(CpuTransport):
    """Moves pieces through slots in the segment: one for each sender, or for each pair of receiver and sender.

    Copies go through memoryviews, which cost a twentieth of a tensor to slice.
    """

    def __init__(self, link: HostLink) -> None:
        self.rank = link.rank
        self.size = link.size
        self._link = link
        self._memory = memoryview(link.segment)
        self._half = 0  # where the half for the next round starts
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def exchange(self, message: bytes) -> list[bytes]:
        return self._link.exchange(message)

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        # A block at a time, so that a sum is passed on while it is still in the cache.
        for block in tensor.split(self.size * self._slot_bytes(self.size**2) // tensor.itemsize):
            super().all_reduce(block, op)

    def all_gather_pieces(self, pieces: Sequence[Tensor]) -> None:
        views = [bytes_of(piece) for piece in pieces]
        width = self._slot_bytes(self.size)
        for first in range(0, max(map(len, views)), width):
            base = self._half
            cut = slice(first, first + width)
            self._write(base + self.rank * width, views[self.rank][cut])
            self._end_writing()
            for rank in self._others:
                part = views[rank][cut]
                start = base + rank * width
                part[:] = self._memory[start : start + len(part)]

    def reduce_pieces(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        views = [bytes_of(piece) for piece in pieces]
        width = self._slot_bytes(self.size**2)
        for first in range(0, max(map(len, views)), width):
            base = self._half
            cut = slice(first, first + width)
            for rank in self._others:
                self._write(base + (rank * self.size + self.rank) * width, views[rank][cut])
            self._end_writing()
            values = slice(cut.start // output.itemsize, cut.stop // output.itemsize)
            own = pieces[self.rank][values]
            count = len(own)
            if count:
                start = base + self.rank * self.size * width
                parts = [
                    own
                    if rank == self.rank
                    else torch.frombuffer(self._memory, dtype=output.dtype, count=count, offset=start + rank * width)
                    for rank in range(self.size)
                ]
                reduce_parts(output[values], parts, op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        outgoing = list(map(bytes_of, input.split(sends)))
        incoming = list(map(bytes_of, output.split(receives)))
        messages = self.exchange(max(map(len, outgoing)).to_bytes(8, "little"))  # all must make the same rounds
        width = self._slot_bytes(self.size**2)
        for first in range(0, max(int.from_bytes(message, "little") for message in messages), width):
            base = self._half
            cut = slice(first, first + width)
            for rank, piece in enumerate(outgoing):
                self._write(base + (rank * self.size + self.rank) * width, piece[cut])
            self._end_writing()
            for rank, piece in enumerate(incoming):
                part = piece[cut]
                start = base + (self.rank * self.size + rank) * width
                part[:] = self._memory[start : start + len(part)]

    def _write(self, start: int, data: memoryview) -> None:
        self._memory[start : start + len(data)] = data

    def _end_writing(self) -> None:
        """Wait until all ranks have written, and turn to the other half. See Note [Two halves]."""
        self._half = len(self._memory) // 2 - self._half
        self._link.exchange(b"\0")

    def _slot_bytes(self, slots: int) -> int:
        """The size of each of so many slots in one half, in whole cache lines."""
        return len(self._memory) // 2 // slots // _CACHE_LINE * _CACHE_LINE

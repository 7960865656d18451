"""CPU collectives within a host, through a shared segment.

Note [Two halves]
Data moves in rounds: write, barrier, read. Rounds alternate between the halves of the segment. A rank that writes a
half again has passed the barrier of the round in between, which its peers enter only after reading that half.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.cpu.host_link import HostLink
from lightning_lockstep.comm.transport import CpuTransport, Reduction, bytes_of, reduce_parts

_CACHE_LINE = 64


class SharedMemory(CpuTransport):
    """Its two moves also take many tensors at once, wherever they lie, which spares the caller packing them.

    Copies go through memoryviews, which cost a twentieth of a tensor to slice.
    """

    def __init__(self, link: HostLink) -> None:
        self.rank, self.size = link.rank, link.size
        self._link = link
        self._memory = memoryview(link.segment)
        self._half = 0
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def exchange(self, note: bytes) -> list[bytes]:
        return self._link.exchange(note)

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        # A block at a time, so that a sum is passed on while it is still in the cache.
        for block in tensor.split(self.size * self._slot_bytes(self.size**2) // tensor.itemsize):
            super().all_reduce(block, op)

    def share(self, pieces: Sequence[Tensor]) -> None:
        views = [bytes_of(piece) for piece in pieces]
        self._share([views], [views[self.rank]])

    def collect(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        self._collect([output], [pieces[self.rank]], [[bytes_of(piece) for piece in pieces]], op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        outgoing, incoming = list(map(bytes_of, input.split(sends))), list(map(bytes_of, output.split(receives)))
        notes = self.exchange(max(map(len, outgoing)).to_bytes(8, "little"))  # all must make the same rounds
        width = self._slot_bytes(self.size**2)
        for first in range(0, max(int.from_bytes(note, "little") for note in notes), width):
            base, cut = self._half, slice(first, first + width)
            for rank, piece in enumerate(outgoing):
                self._write(base + (rank * self.size + self.rank) * width, piece[cut])
            self._end_writing()
            for rank, piece in enumerate(incoming):
                part, start = piece[cut], base + (self.rank * self.size + rank) * width
                part[:] = self._memory[start : start + len(part)]

    def all_gather_each(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        pieces = [self._cut(output, tensor.nbytes) for output, tensor in zip(outputs, inputs, strict=True)]
        self._share(pieces, [bytes_of(tensor) for tensor in inputs])

    def reduce_scatter_each(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Reduction) -> None:
        inputs = [tensor.to(outputs[0].dtype) for tensor in inputs]
        pairs = list(zip(outputs, inputs, strict=True))
        mine = [tensor[self.rank * output.numel() : (self.rank + 1) * output.numel()] for output, tensor in pairs]
        self._collect(outputs, mine, [self._cut(tensor, output.nbytes) for output, tensor in pairs], op)

    def _share(self, tensors: Sequence[Sequence[memoryview]], sources: Sequence[memoryview]) -> None:
        """Fill each tensor's pieces, this rank's own from its source."""
        width = self._slot_bytes(self.size)
        for cuts in _rounds(tensors, width):
            base = self._half
            for index, cut, offset in cuts:
                self._write(base + self.rank * width + offset, sources[index][cut])
            self._end_writing()
            for index, cut, offset in cuts:
                for rank, piece in enumerate(tensors[index]):
                    if piece is not sources[index]:
                        part, start = piece[cut], base + rank * width + offset
                        part[:] = self._memory[start : start + len(part)]

    def _collect(
        self, outputs: Sequence[Tensor], own: Sequence[Tensor], tensors: Sequence[Sequence[memoryview]], op: Reduction
    ) -> None:
        """`own` are this rank's pieces again, as tensors."""
        width, dtype = self._slot_bytes(self.size**2), outputs[0].dtype
        for cuts in _rounds(tensors, width):
            base = self._half
            for index, cut, offset in cuts:
                for rank in self._others:
                    self._write(base + (rank * self.size + self.rank) * width + offset, tensors[index][rank][cut])
            self._end_writing()
            for index, cut, offset in cuts:
                first, count = cut.start // dtype.itemsize, len(tensors[index][self.rank][cut]) // dtype.itemsize
                if count == 0:
                    continue
                start = base + self.rank * self.size * width + offset
                parts = [
                    own[index][first : first + count]
                    if rank == self.rank
                    else torch.frombuffer(self._memory, dtype=dtype, count=count, offset=start + rank * width)
                    for rank in range(self.size)
                ]
                reduce_parts(outputs[index][first : first + count], parts, op)

    def _write(self, start: int, data: memoryview) -> None:
        self._memory[start : start + len(data)] = data

    def _end_writing(self) -> None:
        """See Note [Two halves]."""
        self._half = len(self._memory) // 2 - self._half
        self._link.exchange(b"\0")

    def _slot_bytes(self, slots: int) -> int:
        return len(self._memory) // 2 // slots // _CACHE_LINE * _CACHE_LINE

    def _cut(self, tensor: Tensor, piece_bytes: int) -> list[memoryview]:
        whole = bytes_of(tensor)
        return [whole[rank * piece_bytes : (rank + 1) * piece_bytes] for rank in range(self.size)]


def _rounds(tensors: Iterable[Sequence[memoryview]], capacity: int) -> Iterator[list[tuple[int, slice, int]]]:
    """What fills a slot in each round: a tensor's index, the cut of its pieces, and the offset in the slot."""
    cuts, filled = [], 0
    for index, pieces in enumerate(tensors):
        start, length = 0, max(map(len, pieces))
        while start < length:
            count = min(length - start, capacity - filled)
            cuts.append((index, slice(start, start + count), filled))
            start, filled = start + count, filled + count
            if filled == capacity:
                yield cuts
                cuts, filled = [], 0
    if cuts:
        yield cuts

"""CPU collectives within a host, through a shared segment.

Note [Two halves]
Data moves in rounds: write, barrier, read. Rounds alternate between the halves of the segment. A rank that writes a
half again has passed the barrier of the round in between, which its peers enter only after reading that half.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.host_link import HostLink
from lightning_lockstep.comm.transport import CpuTransport, Reduction, reduce_parts

_CACHE_LINE = 64


class SharedMemory(CpuTransport):
    def __init__(self, link: HostLink) -> None:
        self.rank, self.size = link.rank, link.size
        self._link = link
        self._round = 0
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._slots: dict[tuple[torch.dtype, int], list[Sequence[Tensor]]] = {}

    def exchange(self, note: bytes) -> list[bytes]:
        return self._link.exchange(note)

    def share(self, pieces: Sequence[Tensor]) -> None:
        halves = self._halves(pieces[0].dtype, self.size)
        step = len(halves[0][0])
        for start in range(0, max(map(len, pieces)), step):
            slots = halves[self._round % 2]
            mine = pieces[self.rank][start : start + step]
            slots[self.rank][: len(mine)].copy_(mine)
            self._end_writing()
            for rank in self._others:
                theirs = pieces[rank][start : start + step]
                theirs.copy_(slots[rank][: len(theirs)])

    def collect(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        halves = self._halves(output.dtype, self.size * self.size)
        step = len(halves[0][0])
        for start in range(0, max(map(len, pieces)), step):
            slots = halves[self._round % 2]
            for rank in self._others:
                theirs = pieces[rank][start : start + step]
                slots[rank * self.size + self.rank][: len(theirs)].copy_(theirs)
            self._end_writing()
            mine = pieces[self.rank][start : start + step]
            parts = [
                mine if rank == self.rank else slots[self.rank * self.size + rank][: len(mine)]
                for rank in range(self.size)
            ]
            reduce_parts(output[start : start + step], parts, op)

    def _end_writing(self) -> None:
        """See Note [Two halves]."""
        self._round += 1
        self._link.exchange(b"\0")

    def _halves(self, dtype: torch.dtype, count: int) -> list[Sequence[Tensor]]:
        """Each half of the segment, cut into `count` slots."""
        if (dtype, count) not in self._slots:
            with torch.inference_mode(False):  # the views outlive the caller's mode
                halves = torch.frombuffer(self._link.segment, dtype=torch.uint8).view(2, -1)
                width = halves.shape[1] // count // _CACHE_LINE * _CACHE_LINE
                self._slots[dtype, count] = [half[: count * width].view(dtype).chunk(count) for half in halves]
        return self._slots[dtype, count]

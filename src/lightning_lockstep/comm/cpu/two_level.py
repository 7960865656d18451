"""CPU collectives for several ranks on each of several hosts: every byte crosses the network once a host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.transport import CpuTransport, Reduction


class TwoLevel(CpuTransport):
    """`inside` joins this host's ranks, `across` the ranks in the same place on every host, and `direct` all ranks.

    Hosts hold equally many consecutive ranks.
    """

    def __init__(self, inside: CpuTransport, across: CpuTransport, direct: CpuTransport) -> None:
        self._inside, self._across, self._direct = inside, across, direct
        self.rank, self.size = across.rank * inside.size + inside.rank, across.size * inside.size

    def share(self, pieces: Sequence[Tensor]) -> None:
        by_host = self._by_host(pieces)
        self._across.share([host[self._inside.rank] for host in by_host])
        for host in by_host:
            self._inside.share(host)

    def collect(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        partial = []
        for host in self._by_host(pieces):
            partial.append(torch.empty_like(host[self._inside.rank]))
            self._inside.collect(partial[-1], host, op)
        self._across.collect(output, partial, op)

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        # Small tensors too are reduced host by host, as Note [Rank order] needs one order for all sizes.
        pieces = tensor.tensor_split(self._inside.size)
        mine = pieces[self._inside.rank]
        self._inside.collect(mine, pieces, op)
        if len(mine):
            self._across.all_reduce(mine, op)
        self._inside.share(pieces)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        self._direct.all_to_all(output, input, receives, sends)

    def exchange(self, note: bytes) -> list[bytes]:
        notes = b"".join(self._across.exchange(b"".join(self._inside.exchange(note))))
        return [notes[start : start + len(note)] for start in range(0, len(notes), len(note))]

    def _by_host(self, pieces: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        return [pieces[start : start + self._inside.size] for start in range(0, self.size, self._inside.size)]

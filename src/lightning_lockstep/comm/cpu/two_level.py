"""CPU collectives for several ranks on each of several hosts: every byte crosses the network once a host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.transport import CpuTransport, Reduction


class TwoLevel(CpuTransport):
    """Makes each collective within the hosts and between them. Hosts hold equally many consecutive ranks.

    `inside` joins this host's ranks, `across` the ranks in the same place on every host, and `direct` all ranks.
    """

    def __init__(self, inside: CpuTransport, across: CpuTransport, direct: CpuTransport) -> None:
        self._inside = inside
        self._across = across
        self._direct = direct
        self.rank = across.rank * inside.size + inside.rank
        self.size = across.size * inside.size

    def all_gather_pieces(self, pieces: Sequence[Tensor]) -> None:
        by_host = self._by_host(pieces)
        self._across.all_gather_pieces([host[self._inside.rank] for host in by_host])
        for host in by_host:
            self._inside.all_gather_pieces(host)

    def reduce_pieces(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        partial = []
        for host in self._by_host(pieces):
            reduced = torch.empty_like(host[self._inside.rank])
            self._inside.reduce_pieces(reduced, host, op)
            partial.append(reduced)
        self._across.reduce_pieces(output, partial, op)

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        # Small tensors too are reduced host by host, as Note [Rank order] needs one order for all sizes.
        pieces = tensor.tensor_split(self._inside.size)
        mine = pieces[self._inside.rank]
        self._inside.reduce_pieces(mine, pieces, op)
        if len(mine):
            self._across.all_reduce(mine, op)
        self._inside.all_gather_pieces(pieces)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        self._direct.all_to_all(output, input, receives, sends)

    def exchange(self, message: bytes) -> list[bytes]:
        of_this_host = b"".join(self._inside.exchange(message))
        joined = b"".join(self._across.exchange(of_this_host))
        return [joined[start : start + len(message)] for start in range(0, len(joined), len(message))]

    def _by_host(self, pieces: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        return [pieces[start : start + self._inside.size] for start in range(0, self.size, self._inside.size)]

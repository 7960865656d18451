"""CPU collectives between hosts, over gloo's sends and receives.

gloo's own reduce-scatter sends twice the bytes that it must, and its rings take a step a rank for the shortest note.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.transport import CpuTransport, Reduction, reduce_parts

Gloo: TypeAlias = Any  # a ProcessGroupGloo, whose stubs lack send and recv

_UNANSWERED_TAG = 1


class Network(CpuTransport):
    """Talks to `peers`, which are ranks of `gloo`; `names` gives their global ranks, for messages."""

    def __init__(self, gloo: Gloo, peers: Sequence[int], names: Sequence[int]) -> None:
        self.rank, self.size = peers.index(gloo.rank()), len(peers)
        self._gloo, self._peers, self._names = gloo, peers, names
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        if self.size == 2:  # the same bytes, in one round trip instead of two
            self.collect(tensor, [tensor, tensor], op)
        else:
            super().all_reduce(tensor, op)

    def share(self, pieces: Sequence[Tensor]) -> None:
        self._swap(dict.fromkeys(self._others, pieces[self.rank]), {rank: pieces[rank] for rank in self._others})

    def collect(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        received = {rank: torch.empty_like(output) for rank in self._others}
        self._swap({rank: pieces[rank] for rank in self._others}, received)
        reduce_parts(output, [received.get(rank, pieces[self.rank]) for rank in range(self.size)], op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        outgoing, incoming = dict(enumerate(input.split(sends))), dict(enumerate(output.split(receives)))
        incoming.pop(self.rank).copy_(outgoing.pop(self.rank))
        self._swap(outgoing, incoming)

    def exchange(self, note: bytes) -> list[bytes]:
        """Bruck's all-gather: the notes that a rank holds double in each of log2(size) rounds."""
        width = len(note)
        notes = bytearray(note * self.size)
        rows = torch.frombuffer(notes, dtype=torch.uint8).view(self.size, width)
        held = 1
        while held < self.size:
            count = min(held, self.size - held)
            self._swap(
                {(self.rank - held) % self.size: rows[:count]},
                {(self.rank + held) % self.size: rows[held : held + count]},
            )
            held += count
        starts = ((rank - self.rank) % self.size * width for rank in range(self.size))
        return [bytes(notes[start : start + width]) for start in starts]

    def _swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        # Receives go first: their go-ahead must not queue behind our own data.
        transfers = []
        for post, tensors in ((self._gloo.recv, receives), (self._gloo.send, sends)):
            for rank, tensor in tensors.items():
                if tensor.numel():
                    with self._talking_to(rank):
                        transfers.append((rank, post([tensor], self._peers[rank], 0)))
        for rank, work in transfers:
            with self._talking_to(rank):
                work.wait()

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            name = self._names[self._peers[rank]]
            if "timed out" in str(error).lower():
                raise LinkError(f"The timeout ran out while waiting for rank {name}.", timed_out=True) from error
            raise LinkError(f"Rank {name} has exited, or its connection broke.") from error


def abort_gloo(gloo: Gloo) -> None:
    """Wake every thread that waits on `gloo`. It has no abort, but one timeout closes all its connections."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

"""CPU collectives between hosts, over gloo's sends and receives.

gloo's own reduce-scatter sends twice the bytes that it must, and its rings take N steps for the shortest message.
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
        self.rank = peers.index(gloo.rank())
        self.size = len(peers)
        self._gloo = gloo
        self._peers = peers
        self._names = names
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        if self.size == 2:  # the same bytes, in one round trip instead of two
            self.reduce_pieces(tensor, [tensor, tensor], op)
        else:
            super().all_reduce(tensor, op)

    def all_gather_pieces(self, pieces: Sequence[Tensor]) -> None:
        self._swap(dict.fromkeys(self._others, pieces[self.rank]), {rank: pieces[rank] for rank in self._others})

    def reduce_pieces(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        received = {rank: torch.empty_like(output) for rank in self._others}
        self._swap({rank: pieces[rank] for rank in self._others}, received)
        reduce_parts(output, [received.get(rank, pieces[self.rank]) for rank in range(self.size)], op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        outgoing = dict(enumerate(input.split(sends)))
        incoming = dict(enumerate(output.split(receives)))
        incoming.pop(self.rank).copy_(outgoing.pop(self.rank))
        self._swap(outgoing, incoming)

    def exchange(self, message: bytes) -> list[bytes]:
        """Bruck's all-gather: the messages that a rank holds double in each of log2(size) rounds."""
        width = len(message)
        messages = bytearray(message * self.size)
        rows = torch.frombuffer(messages, dtype=torch.uint8).view(self.size, width)
        held = 1
        while held < self.size:
            count = min(held, self.size - held)
            self._swap(
                {(self.rank - held) % self.size: rows[:count]},
                {(self.rank + held) % self.size: rows[held : held + count]},
            )
            held += count
        starts = ((rank - self.rank) % self.size * width for rank in range(self.size))
        return [bytes(messages[start : start + width]) for start in starts]

    def _swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send and receive a tensor for each of some ranks, all at once."""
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
        """Turn gloo's errors into ones that name the rank."""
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

"""The control channel: all-gathers of notes and CPU tensors in log N hops, over sockets to a few neighbours."""

import contextlib
import marshal
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.polling import READ, WRITE, wait_for
from lightning_lockstep.comm.sockets import hops
from lightning_lockstep.comm.transport import CpuTransport, Reduction, bytes_of, reduce_parts, spin_seconds


class Channel(CpuTransport):
    """Bruck's algorithm: at each hop a rank passes on all that it holds, so its share of the whole doubles."""

    def __init__(self, rank: int, names: Sequence[int], sockets: Mapping[int, socket.socket], timeout: float) -> None:
        self.rank, self.size = rank, len(names)
        self._names, self._sockets, self._timeout = names, sockets, timeout
        self._hops = [(hop, min(hop, self.size - hop)) for hop in hops(self.size)]
        self._spin_seconds = spin_seconds(self.size)

    def exchange(self, note: bytes) -> list[bytes]:
        """Here the notes may be of any lengths."""
        notes = [note]
        for hop, count in self._hops:
            packed, received = marshal.dumps(notes[:count]), [bytearray(8)]
            self._swap(hop, [len(packed).to_bytes(8, "little") + packed], _length_then_body(received))
            notes += marshal.loads(received[1])
        return notes[-self.rank :] + notes[: -self.rank]

    def share(self, pieces: Sequence[Tensor]) -> None:
        views = [bytes_of(piece) for piece in (*pieces[self.rank :], *pieces[: self.rank])]
        for hop, count in self._hops:
            self._swap(hop, views[:count], views[hop : hop + count])

    def collect(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        """Every rank gets all the data. Only small tensors are reduced on the CPU beside a GPU's backend."""
        mine, start = torch.cat(list(pieces)), sum(map(len, pieces[: self.rank]))
        table = mine.new_empty((self.size, len(mine)))
        self.all_gather(table.view(-1), mine)
        reduce_parts(output, table[:, start : start + len(output)].unbind(), op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        """Here too every rank gets all the data."""
        notes = self.exchange(marshal.dumps([bytes(bytes_of(piece)) for piece in input.split(sends)]))
        bytes_of(output)[:] = b"".join(marshal.loads(note)[self.rank] for note in notes)

    def abort(self) -> None:
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for connection in self._sockets.values():
            connection.close()

    def _swap(self, hop: int, sends: Iterable[bytes | memoryview], receives: Iterable[bytearray | memoryview]) -> None:
        """Both at once, or two ranks with full buffers would wait for each other."""
        target, source = (self.rank - hop) % self.size, (self.rank + hop) % self.size
        unsent, unfilled = (memoryview(part) for part in sends if part), (memoryview(part) for part in receives if part)
        outgoing, incoming, moved_at = next(unsent, None), next(unfilled, None), time.monotonic()
        while outgoing or incoming:
            if outgoing and (count := self._move(target, outgoing, is_send=True)):
                outgoing, moved_at = outgoing[count:] or next(unsent, None), time.monotonic()
            elif incoming and (count := self._move(source, incoming, is_send=False)):
                incoming, moved_at = incoming[count:] or next(unfilled, None), time.monotonic()
            elif (waited := time.monotonic() - moved_at) > self._timeout:
                late = self._names[source if incoming else target]
                raise LinkError(f"The timeout of {self._timeout:g} s ran out while waiting for rank {late}.", True)
            elif waited > self._spin_seconds:
                events = {self._sockets[target]: WRITE * bool(outgoing)}
                events[self._sockets[source]] = events.get(self._sockets[source], 0) | READ * bool(incoming)
                wait_for(events, self._timeout - waited)

    def _move(self, peer: int, view: memoryview, is_send: bool) -> int:
        try:
            count = self._sockets[peer].send(view) if is_send else self._sockets[peer].recv_into(view)
        except BlockingIOError:
            return 0
        except OSError:
            count = 0
        if count == 0:
            raise LinkError(f"Rank {self._names[peer]} has exited, or its connection broke.")
        return count


def _length_then_body(received: list[bytearray]) -> Iterator[bytearray]:
    yield received[0]
    received.append(bytearray(int.from_bytes(received[0], "little")))
    yield received[1]

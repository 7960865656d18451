"""The control channel: all-gathers of messages and CPU tensors in log N hops, over sockets to a few neighbours."""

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
    """Bruck's algorithm: at each hop a rank passes on all that it holds, so what each holds doubles."""

    def __init__(self, rank: int, names: Sequence[int], sockets: Mapping[int, socket.socket], timeout: float) -> None:
        self.rank = rank
        self.size = len(names)
        self._names = names
        self._sockets = sockets
        self._timeout = timeout
        self._hops = [(hop, min(hop, self.size - hop)) for hop in hops(self.size)]
        self._spin_seconds = spin_seconds(self.size)

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's message. Here they may be of any lengths."""
        messages = [message]
        for hop, count in self._hops:
            packed = marshal.dumps(messages[:count])
            incoming = _Incoming()
            self._swap(hop, [len(packed).to_bytes(8, "little") + packed], incoming.buffers())
            messages += marshal.loads(incoming.body)
        return messages[-self.rank :] + messages[: -self.rank]

    def all_gather_pieces(self, pieces: Sequence[Tensor]) -> None:
        views = [bytes_of(piece) for piece in (*pieces[self.rank :], *pieces[: self.rank])]
        for hop, count in self._hops:
            self._swap(hop, views[:count], views[hop : hop + count])

    def reduce_pieces(self, output: Tensor, pieces: Sequence[Tensor], op: Reduction) -> None:
        """Gather all the data, and reduce this rank's piece. Beside a GPU's backend, CPU tensors are small."""
        mine = torch.cat(list(pieces))
        start = sum(map(len, pieces[: self.rank]))
        table = mine.new_empty((self.size, len(mine)))
        self.all_gather(table.view(-1), mine)
        reduce_parts(output, table[:, start : start + len(output)].unbind(), op)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        """Gather all the data, and keep what is meant for this rank."""
        messages = self.exchange(marshal.dumps([bytes(bytes_of(piece)) for piece in input.split(sends)]))
        bytes_of(output)[:] = b"".join(marshal.loads(message)[self.rank] for message in messages)

    def abort(self) -> None:
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def was_closed_by(self, neighbour: int) -> bool:
        """Any thread may ask, because it takes no data."""
        try:
            return not self._sockets[neighbour].recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def __del__(self) -> None:
        for connection in self._sockets.values():
            connection.close()

    def _swap(self, hop: int, sends: Iterable[bytes | memoryview], receives: Iterable[bytearray | memoryview]) -> None:
        """Send to the rank `hop` places before, and receive from the one `hop` places after.

        Both go on at once, or two ranks with full buffers would wait for each other.
        """
        target = (self.rank - hop) % self.size
        source = (self.rank + hop) % self.size
        unsent = (memoryview(part) for part in sends if part)
        unfilled = (memoryview(part) for part in receives if part)
        outgoing = next(unsent, None)
        incoming = next(unfilled, None)
        moved_at = time.monotonic()
        while outgoing or incoming:
            if outgoing and (count := self._move(target, outgoing, is_send=True)):
                outgoing = outgoing[count:] or next(unsent, None)
                moved_at = time.monotonic()
            elif incoming and (count := self._move(source, incoming, is_send=False)):
                incoming = incoming[count:] or next(unfilled, None)
                moved_at = time.monotonic()
            elif (waited := time.monotonic() - moved_at) > self._timeout:
                late = self._names[source if incoming else target]
                raise LinkError(
                    f"The timeout of {self._timeout:g} s ran out while waiting for rank {late}.", timed_out=True
                )
            elif waited > self._spin_seconds:
                events = {self._sockets[target]: WRITE} if outgoing else {}
                if incoming:  # the source may be the target
                    events[self._sockets[source]] = events.get(self._sockets[source], 0) | READ
                wait_for(events, self._timeout - waited)

    def _move(self, peer: int, view: memoryview, is_send: bool) -> int:
        """Send or receive as much as the socket takes without blocking, and return how many bytes that was."""
        try:
            count = self._sockets[peer].send(view) if is_send else self._sockets[peer].recv_into(view)
        except BlockingIOError:
            return 0
        except OSError:
            count = 0
        if count == 0:
            raise LinkError(f"Rank {self._names[peer]} has exited, or its connection broke.")
        return count


class _Incoming:
    """A message that begins with its length."""

    body: bytearray

    def buffers(self) -> Iterator[bytearray]:
        """Yield the buffers to receive it into. Each must be filled before the next is asked for."""
        length = bytearray(8)
        yield length
        self.body = bytearray(int.from_bytes(length, "little"))
        yield self.body

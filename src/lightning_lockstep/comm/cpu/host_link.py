"""Unix sockets and one anonymous memory segment between the ranks of a host.

Ranks prove that they share memory by handing the segment's descriptor over a socket, which only one kernel can do.
The segment never has a name, so no other user can open it, it does not count against /dev/shm, and it is gone with the
last process, however that ends.

Note [Memory order]
A rank writes to the segment, then sends a message; its peers read the segment only after they have received it.
The kernel's socket locks order the two on every architecture, which flags in the segment would not do on ARM.
"""

import contextlib
import mmap
import os
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from lightning_lockstep.comm.health import LinkError, name_ranks
from lightning_lockstep.comm.polling import READ, wait_for
from lightning_lockstep.comm.transport import spin_seconds

SEGMENT_BYTES = 8 * 2**20
_SET_UP_SECONDS = 30.0
_ABSTRACT_ADDRESSES = sys.platform == "linux"
_RANK = struct.Struct("!i")


class HostLink:
    """This rank's sockets to the others on its host, and the segment that they all map.

    `names` are the global ranks on this host. `sockets` has the others by their positions among those.
    """

    def __init__(
        self, names: Sequence[int], sockets: Mapping[int, socket.socket], segment: mmap.mmap, timeout: float
    ) -> None:
        self.size = len(names)
        self.rank = next(rank for rank in range(self.size) if rank not in sockets)
        self.segment = segment
        self._names = names
        self._sockets = sockets
        self._timeout = timeout
        self._spin_seconds = spin_seconds(self.size)
        for peer in sockets.values():
            peer.setblocking(False)

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's message. All are of one length. It is also the barrier of Note [Memory order]."""
        for peer in self._sockets.values():
            with contextlib.suppress(OSError):  # a lost peer is named below
                peer.sendall(message)
        messages = [message if rank == self.rank else b"" for rank in range(self.size)]
        awaited = dict(self._sockets)
        start = time.monotonic()
        while True:
            lost = []
            for rank, peer in list(awaited.items()):
                try:
                    part = peer.recv(len(message) - len(messages[rank]))
                except BlockingIOError:
                    continue
                except OSError:
                    part = b""
                messages[rank] += part
                if not part:
                    lost.append(self._names[rank])
                elif len(messages[rank]) == len(message):
                    del awaited[rank]
            if lost:
                raise LinkError(f"{name_ranks(lost).capitalize()} exited or gave up.")
            if not awaited:
                return messages
            waited = time.monotonic() - start
            if waited > self._spin_seconds:
                self._sleep(awaited, self._timeout - waited)

    def _sleep(self, awaited: Mapping[int, socket.socket], seconds: float) -> None:
        if seconds <= 0:
            late = name_ranks(self._names[rank] for rank in awaited)
            raise LinkError(f"The timeout of {self._timeout:g} s ran out while waiting for {late}.", timed_out=True)
        wait_for(dict.fromkeys(awaited.values(), READ), seconds)

    def abort(self) -> None:
        for peer in self._sockets.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for peer in self._sockets.values():
            peer.close()


def link_hosts(
    key: str, rank: int, names: Sequence[int], gather: Callable[[int], list[int]], timeout: float
) -> tuple[list[int], HostLink | None]:
    """Find who shares memory with whom: the lowest rank on each rank's host, and the link to this rank's neighbours.

    `gather` collects one integer from every rank. If anything fails anywhere, every rank is a host of its own.
    """
    sockets: dict[int, socket.socket] = {}
    link = None
    with contextlib.ExitStack() as stack:
        listener = None
        with contextlib.suppress(OSError):
            listener = _listen(key, rank, len(names), stack)
        if not all(gather(listener is not None)):
            return list(range(len(names))), None
        assert listener is not None
        for lower in range(rank):
            with contextlib.suppress(OSError):  # on another host
                sockets[lower] = _connect(_address(key, lower), rank)
        hosts = gather(min(sockets, default=rank))
        members = [member for member, host in enumerate(hosts) if host == hosts[rank]]
        if len(members) > 1:
            with contextlib.suppress(OSError):
                _accept(listener, members[members.index(rank) + 1 :], sockets)
                segment = _share_segment(key, sockets, leader=members[0], rank=rank)
                by_position = {members.index(member): peer for member, peer in sockets.items()}
                link = HostLink([names[member] for member in members], by_position, segment, timeout)
    if link is None:
        for peer in sockets.values():
            peer.close()
    if not all(gather(link is not None or len(members) == 1)):
        return list(range(len(names))), None
    return hosts, link


def _address(key: str, rank: int) -> str:
    name = f"lockstep-{key}-{rank}"
    return f"\0{name}" if _ABSTRACT_ADDRESSES else os.path.join(tempfile.gettempdir(), name)


def _listen(key: str, rank: int, backlog: int, stack: contextlib.ExitStack) -> socket.socket:
    if not hasattr(socket, "send_fds"):
        raise OSError("this platform cannot pass descriptors")
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    address = _address(key, rank)
    listener.bind(address)
    if not _ABSTRACT_ADDRESSES:
        stack.callback(os.unlink, address)
        os.chmod(address, 0o600)
    listener.settimeout(_SET_UP_SECONDS)
    listener.listen(backlog)
    return listener


def _connect(address: str, rank: int) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_SET_UP_SECONDS)
        peer.connect(address)
        if not _is_same_user(peer):
            raise PermissionError(address)
        peer.sendall(_RANK.pack(rank))
        return peer.dup()


def _accept(listener: socket.socket, expected: Sequence[int], sockets: dict[int, socket.socket]) -> None:
    while not sockets.keys() >= set(expected):
        with listener.accept()[0] as peer:
            peer.settimeout(_SET_UP_SECONDS)
            if not _is_same_user(peer):
                continue
            greeting = peer.recv(_RANK.size)
            if len(greeting) == _RANK.size:
                sockets[_RANK.unpack(greeting)[0]] = peer.dup()


def _is_same_user(peer: socket.socket) -> bool:
    if not _ABSTRACT_ADDRESSES:
        return True  # the socket file's mode has seen to it
    credentials = struct.Struct("3i")
    _, uid, _ = credentials.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(uid == os.geteuid())


def _share_segment(key: str, sockets: Mapping[int, socket.socket], leader: int, rank: int) -> mmap.mmap:
    """Map one segment on all ranks of the host. The `leader` makes it, and sends its descriptor to the others."""
    proof = key.encode()
    with contextlib.ExitStack() as stack:
        if rank == leader:
            descriptor = _anonymous_file()
            stack.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, SEGMENT_BYTES)
            os.pwrite(descriptor, proof, 0)
            for peer in sockets.values():
                socket.send_fds(peer, [b"\0"], [descriptor])
        else:
            _, descriptors, _, _ = socket.recv_fds(sockets[leader], 1, 1)
            if not descriptors:
                raise OSError("the host's first rank sent no segment")
            descriptor = descriptors[0]
            stack.callback(os.close, descriptor)
        segment = mmap.mmap(descriptor, SEGMENT_BYTES)
    if segment[: len(proof)] != proof:
        raise OSError("the segment is not shared")
    return segment


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("lockstep")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

"""Keeps forked helpers, such as a data loader's workers, from hiding or outliving the death of their rank."""

import contextlib
import multiprocessing
import os
import stat
import threading
import time
from collections.abc import Iterator

_POLL_SECONDS = 1.0

# By descriptor, with the inode that tells whether the number still means that socket.
_sockets: dict[int, int] = {}


@contextlib.contextmanager
def not_inherited() -> Iterator[None]:
    """Have forked children drop the sockets that are opened in here. Their copies would keep connections alive."""
    before = _open_sockets()
    yield
    after = _open_sockets()
    for descriptor in [descriptor for descriptor, inode in _sockets.items() if after.get(descriptor) != inode]:
        del _sockets[descriptor]
    _sockets.update(after.items() - before.items())


def _open_sockets() -> dict[int, int]:
    """The inode of each of this process's sockets, by its descriptor."""
    if not os.path.isdir("/dev/fd"):
        return {}
    inodes = {descriptor: _socket_inode(descriptor) for descriptor in map(int, os.listdir("/dev/fd"))}
    return {descriptor: inode for descriptor, inode in inodes.items() if inode is not None}


def _socket_inode(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
    return None


def _in_child() -> None:
    """After a fork, drop the rank's sockets, and watch for the rank's end."""
    inherited = [descriptor for descriptor, inode in _sockets.items() if _socket_inode(descriptor) == inode]
    _sockets.clear()
    if not inherited:
        return
    with open(os.devnull) as nothing:
        for descriptor in inherited:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)  # its owner may still close the number
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), name="lockstep-orphan", daemon=True).start()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    if multiprocessing.current_process().daemon:  # it was meant to end with its parent
        os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)

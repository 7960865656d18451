"""Keeps a local checkpoint's files open, so that what is read is what was verified.

Note [Readers]
A save may replace a checkpoint at any moment, and its tensors are read long after it was verified. So a reader opens
each file once, and reads only through that descriptor: an open file outlives its name. A remote checkpoint is fetched
into a temporary file instead. If a save comes before all ranks have the same files, they start again.
"""

import contextlib
import dataclasses
import errno
import hashlib
import io
import os
import posixpath
import socket
import stat
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from lightning_lockstep.checkpoint.files.manifest import MANIFEST, METADATA, read_manifest
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.storage.location import Location, Revision

# A checkpoint takes at most half of the process's descriptors.
_DESCRIPTORS_FOR_EACH_FILE = 2


def held(source: Location) -> Location:
    """Open a local checkpoint, and give a location that reads it as it is now."""
    files = HeldFiles(source)
    nearby = dataclasses.replace(source, fs=files)
    if not nearby.exists():
        raise not_found(source)
    if not nearby.is_folder():
        files.hold([source.path])
    elif (nearby / MANIFEST).is_file():
        files.hold([(nearby / name).path for name in read_manifest(nearby).files])
    else:
        files.hold([(nearby / name).path for name in nearby.children() if name.endswith((".distcp", METADATA))])
    return nearby


class HeldFiles:
    """As much of a file system as a `Location` needs to read one checkpoint. A path leads to what it led to first."""

    protocol = "held"

    def __init__(self, source: Location) -> None:
        self._source = source
        self._is_folder = source.is_folder()
        self._statuses: dict[str, os.stat_result | None] = {}
        self._open: dict[str, io.FileIO] = {}
        self._most_open = _allow_open_files(1)
        self._digest = b""
        weakref.finalize(self, _close_all, self._open)

    def hold(self, paths: list[str]) -> None:
        """Open the files that make up the checkpoint."""
        self._most_open = _allow_open_files(len(self._statuses) + len(paths))
        statuses = [(path, self._status(path)) for path in sorted(paths)]
        revisions = [(path, status and Revision.of_local(status)) for path, status in statuses]
        self._digest = hashlib.sha256(repr(revisions).encode()).digest()

    def which_copy(self) -> object:
        """A value that is equal on the ranks that hold the very same files.

        Each host may have its own copy. A folder that hosts share has the same inodes, which spares each of them
        verifying all of it.
        """
        return self._digest if self._is_folder else (self._digest, socket.gethostname())

    def invalidate_cache(self) -> None:
        pass

    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        return [
            {"name": posixpath.join(path, name), "type": "directory" if is_folder else "file"}
            for name, is_folder in self._source.listing()
        ]

    def info(self, path: str) -> dict[str, Any]:
        if self._is_folder and path == self._source.path:
            return {"name": path, "type": "directory", "size": 0}
        status = self._status(path)
        if status is None:
            raise not_found(self._location(path))
        return {"name": path, "type": "file", "size": status.st_size}

    def open(self, path: str, mode: str, cache_type: str) -> IO[bytes]:
        return io.BufferedReader(FileSlice(partial(self._read_into, path), 0, self.info(path)["size"]))

    def cat_file(self, path: str, start: int, end: int | None) -> bytes:
        size = self.info(path)["size"]
        with self.open(path, "rb", "none") as stream:
            stream.seek(start)
            return stream.read(max(0, (size if end is None else min(end, size)) - start))

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[io.FileIO]:
        """Give the open file, and raise if it is not as it was. Another program may write to it in place."""
        first = self._status(path)
        try:
            with contextlib.nullcontext(self._open[path]) if path in self._open else io.FileIO(path) as file:
                yield file
                now = os.fstat(file.fileno())
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):  # on NFS, another host can delete an open file
                raise replaced(self._location(path)) from None
            raise
        if first is None or Revision.of_local(now) != Revision.of_local(first):
            raise replaced(self._location(path))

    def _read_into(self, path: str, buffer: memoryview, position: int) -> int:
        with self.reading(path) as file:
            return read_at(file, buffer, position)

    def _status(self, path: str) -> os.stat_result | None:
        """The file as it was when it was first asked for, or None if there was none."""
        if path not in self._statuses:
            try:
                self._statuses[path] = self._open_file(path)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._statuses[path] = None
        return self._statuses[path]

    def _open_file(self, path: str) -> os.stat_result | None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        if len(self._open) >= self._most_open:  # it is then opened for each read
            return status
        self._open[path] = io.FileIO(path)
        return os.fstat(self._open[path].fileno())

    def _location(self, path: str) -> Location:
        return self._source / posixpath.basename(path) if self._is_folder else self._source


@contextlib.contextmanager
def mappable_path(file: Location) -> Iterator[str | None]:
    """Give a path that leads to a held file whatever has become of its name, or None if the system has none."""
    with file.fs.reading(file.path) as opened:
        opened.seek(0)  # on macOS, all who open the path share this position
        paths = (f"{folder}/{opened.fileno()}" for folder in ("/proc/self/fd", "/dev/fd"))
        yield next(filter(os.path.isfile, paths), None)


class FileSlice(io.RawIOBase):
    """Reads `size` bytes from `start`, as a file of their own. `read_into` fills a buffer from a position."""

    def __init__(self, read_into: Callable[[memoryview, int], int], start: int, size: int) -> None:
        self._read_into = read_into
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(0, self._size - self._position)]
        count = self._read_into(room, self._start + self._position) if len(room) else 0
        self._position += count
        return count


def read_at(file: io.FileIO, buffer: memoryview, position: int) -> int:
    """Read without the file's own position where the system can, since threads and forked processes share it."""
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [buffer], position)
    file.seek(position)
    return file.readinto(buffer) or 0


def not_found(source: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"Checkpoint file not found: {source.name}")


def replaced(file: Location) -> CheckpointError:
    return CheckpointError(
        f"{file.name} was deleted or written over while the checkpoint was read. Load it again, or load one that no "
        "job is saving to."
    )


def _allow_open_files(count: int) -> int:
    """Raise the process's soft limit if `count` files need that, and return how many may stay open."""
    try:
        import resource
    except ImportError:
        return 0  # Windows could not replace a file that is open
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count * _DESCRIPTORS_FOR_EACH_FILE
    if soft == resource.RLIM_INFINITY:
        return wanted
    if wanted > soft:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            soft = allowed
    return soft // _DESCRIPTORS_FOR_EACH_FILE


def _close_all(files: dict[str, io.FileIO]) -> None:
    for file in files.values():
        file.close()

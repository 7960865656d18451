"""Brings a remote checkpoint to a temporary file that the ranks of a host share, so that no byte is fetched twice.

A single file is fetched at once, a stripe by each rank. A folder gets a sparse file with room for all its files, and
whichever rank first needs a file, or one chunk of a shard file, fetches that. The temporary file loses its name as soon
as the ranks have opened or mapped it, so it goes away with the last of them, however they end.
"""

import contextlib
import dataclasses
import errno
import io
import json
import os
import posixpath
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from lightning_lockstep.checkpoint.files.manifest import MANIFEST
from lightning_lockstep.checkpoint.format import Progress, damaged, no_progress
from lightning_lockstep.checkpoint.participants import gather_results, together
from lightning_lockstep.checkpoint.storage.folders import has_token
from lightning_lockstep.checkpoint.storage.holding import FileSlice, held, not_found, read_at, replaced
from lightning_lockstep.checkpoint.storage.location import Location, Revision
from lightning_lockstep.checkpoint.storage.owners import this_host
from lightning_lockstep.comm import Group

_REQUEST_BYTES = 16 << 20
_FETCHES_AT_ONCE = 10  # the host's other ranks need room too


@contextlib.contextmanager
def fetched(source: Location, group: Group, progress: Progress = no_progress) -> Iterator[Location]:
    """Give a location from which the checkpoint can be read without fetching any byte twice.

    Every rank calls it, perhaps with a path of its own. What is mapped or opened in the block outlives it. The location
    gives the same bytes each time, or raises. See Note [Readers].
    """
    doing = f"Loading {source.name}"
    places = group.gather_objects((this_host(), source.name))
    leader = places.index(places[group.rank])
    with contextlib.ExitStack() as stack:

        def begin() -> _Scratch | None:
            return _new_scratch(source, stack) if group.rank == leader and not source.is_local else None

        def join(offered: _Scratch | None) -> _Scratch | None:
            """Take the leader's file if this rank sees it. In containers, each may have its own temporary folder."""
            return offered if offered is None or os.path.exists(offered.path) else _new_scratch(source, stack)

        offered = gather_results(group, doing, begin)[leader]
        scratches = gather_results(group, doing, lambda: join(offered))
        scratch = scratches[group.rank]
        peers = [rank for rank, theirs in enumerate(scratches) if theirs == scratch and places[rank] == places[leader]]

        def fetch() -> Location:
            if scratch is None:
                return source
            if scratch.size is None:
                return dataclasses.replace(source, fs=FetchedFolder(source, scratch.path))
            stripe = peers.index(group.rank)
            start = scratch.size * stripe // len(peers)
            end = scratch.size * (stripe + 1) // len(peers)
            with open(scratch.path, "r+b") as copy:
                copy.seek(start)
                _download(source, start, end, copy, lambda done, _: progress(done, end - start))
            return dataclasses.replace(Location.of(scratch.path), name=source.name)

        nearby = together(group, doing, fetch)
        yield together(group, doing, lambda: held(nearby) if nearby.is_local else nearby)


@dataclasses.dataclass(frozen=True)
class _Scratch:
    """The temporary file. Only that of a single file has a `size`.

    A folder's has a line that lists its files, then a byte for each that says whether it is there, and then the files.
    """

    path: str
    size: int | None


def _new_scratch(source: Location, stack: contextlib.ExitStack) -> _Scratch:
    """Make a temporary file for `source`, which loses its name when `stack` closes."""
    revision = source.revision()
    size = None if revision is None else revision.size
    files = source.files() if size is None else {}
    if size is None and not files:
        raise not_found(source)
    if size is not None and not _has_room(size):
        advice = "Set TMPDIR to a folder that has"
        raise OSError(errno.ENOSPC, f"{tempfile.gettempdir()} has no room for a copy of {size} bytes. {advice}.")
    descriptor, path = tempfile.mkstemp(prefix="lockstep-")
    stack.callback(_unlink, path)
    with open(descriptor, "wb") as scratch:
        if size is None:
            scratch.write(json.dumps(files).encode() + b"\n" + bytes(len(files)))
    return _Scratch(path, size)


class _ScratchPlace(NamedTuple):
    """Where one file of a folder lies in the temporary file, and the flag that says whether all of it is there."""

    flag: int
    start: int


class FetchedFolder:
    """As much of a file system as a `Location` needs to read one folder. It fetches into a `_Scratch` on demand."""

    protocol = "fetched"

    def __init__(self, source: Location, scratch: str) -> None:
        self._source = source
        with open(scratch, "rb") as stream:
            self._revisions = {name: Revision(*each) for name, each in json.loads(stream.readline()).items()}
            first_flag = stream.tell()
        self._sizes = {name: revision.size for name, revision in self._revisions.items()}
        self._places = {}
        start = first_flag + len(self._sizes)
        for index, (name, size) in enumerate(self._sizes.items()):
            self._places[name] = _ScratchPlace(first_flag + index, start)
            start += size
        self._scratch = open(scratch, "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._scratch.close)

    def invalidate_cache(self) -> None:
        pass

    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        return [self.info(posixpath.join(path, name)) for name in self._sizes]

    def info(self, path: str) -> dict[str, Any]:
        if path == self._source.path:
            return {"name": path, "type": "directory", "size": 0}
        size = self._sizes.get(posixpath.basename(path))
        if size is None:
            raise not_found(self._source / posixpath.basename(path))
        return {"name": path, "type": "file", "size": size}

    def open(self, path: str, mode: str, cache_type: str) -> IO[bytes]:
        """Fetch a whole file unless it is there, and open it. Without room for it, it is read from its source."""
        size = self.info(path)["size"]
        file = self._source / posixpath.basename(path)
        flag, start = self._places[file.basename]
        with _locked(self._scratch, flag):
            if not self._is_set(flag):
                if not _has_room(_FETCHES_AT_ONCE * size):
                    return io.BufferedReader(FileSlice(partial(self._read_into, file), 0, size))
                self._scratch.seek(start)
                with self._fetching(file):
                    _download(file, 0, size, self._scratch, no_progress)
                self._write(flag, b"\1")
        return io.BufferedReader(FileSlice(partial(read_at, self._scratch), start, size))

    def cat_file(self, path: str, start: int, end: int | None) -> bytes:
        """Read a range of a file. In a shard file that is one chunk, and only it is fetched.

        A chunk is a zip archive, which never begins with a zero. So its first byte is its flag, and is written last.
        """
        file = self._source / posixpath.basename(path)
        size = self.info(path)["size"]
        length = max(0, (size if end is None else min(end, size)) - start)
        flag, base = self._places[file.basename]
        if not (length and path.endswith(".distcp")):
            with self.open(path, "rb", "none") as stream:
                stream.seek(start)
                return stream.read(length)
        position = base + start
        with _locked(self._scratch, position):
            if self._is_set(flag) or self._is_set(position):
                return io.BufferedReader(FileSlice(partial(read_at, self._scratch), position, length)).read(length)
            with self._fetching(file):
                chunk = file.read(start, length)
            if len(chunk) == length and _has_room(_FETCHES_AT_ONCE * length):
                self._write(position + 1, memoryview(chunk)[1:])
                self._write(position, chunk[:1])
            return chunk

    @contextlib.contextmanager
    def _fetching(self, file: Location) -> Iterator[None]:
        """Raise unless the block has read the file that was listed."""
        try:
            yield
        except FileNotFoundError:
            raise replaced(file) from None
        # A name with a token is never used again, and a manifest holds its own checksum.
        may_be_another = not has_token(file.basename) and file.basename != MANIFEST
        if may_be_another and file.revision() != self._revisions[file.basename]:
            raise replaced(file)

    def _read_into(self, file: Location, buffer: memoryview, position: int) -> int:
        with self._fetching(file):
            data = file.read(position, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _is_set(self, position: int) -> bool:
        self._scratch.seek(position)
        return self._scratch.read(1) not in (b"", b"\0")

    def _write(self, position: int, data: bytes | memoryview) -> None:
        self._scratch.seek(position)
        _write_all(self._scratch, data)


def _download(source: Location, start: int, end: int, copy: IO[bytes], progress: Progress) -> None:
    if start == end:
        return
    with source.open() as stream:
        stream.seek(start)
        for position in range(start, end, _REQUEST_BYTES):
            wanted = min(_REQUEST_BYTES, end - position)
            block = memoryview(stream.read(wanted))
            if len(block) != wanted:
                raise damaged(source.name, "it has become shorter while it was read")
            _write_all(copy, block)
            progress(wanted, end)


def _write_all(file: IO[bytes], data: bytes | memoryview) -> None:
    while data:
        data = data[file.write(data) :]


@contextlib.contextmanager
def _locked(file: IO[bytes], position: int) -> Iterator[None]:
    """Lock one byte against other processes. Windows cannot, so there two ranks may fetch and write the same."""
    if os.name != "posix":
        yield
        return
    import fcntl

    fcntl.lockf(file, fcntl.LOCK_EX, 1, position)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, position)


def _has_room(size: int) -> bool:
    return shutil.disk_usage(tempfile.gettempdir()).free > size


def _unlink(path: str) -> None:
    with contextlib.suppress(PermissionError):  # Windows deletes no open file
        os.unlink(path)

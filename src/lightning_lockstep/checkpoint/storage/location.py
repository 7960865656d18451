"""A local path or an fsspec URL. No call here takes a path for a pattern, or an error for a missing file."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_OBJECT_STORES = {"s3", "gs", "abfs", "oss"}
# S3 takes 10,000 parts of at least 5 MiB.
_MOST_PARTS = 9000
_MIB = 1 << 20
_SMALLEST_PART = 5 * _MIB


@dataclass(frozen=True)
class Location:
    """A file or a folder. `path` is absolute within the file system `fs`, and `name` is for messages."""

    fs: AbstractFileSystem
    path: str
    name: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Location":
        name = os.fspath(path)
        if "://" not in name:
            return cls(LocalFileSystem(), _resolved(os.path.expanduser(name)), name)
        fs, inner = url_to_fs(name)
        return cls(fs, _resolved(inner) if type(fs) is LocalFileSystem else inner.rstrip("/"), name)

    def __truediv__(self, child: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, child), posixpath.join(self.name, child))

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path), posixpath.dirname(self.name.rstrip("/")))

    @property
    def basename(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return type(self.fs) is LocalFileSystem

    @property
    def is_in_object_store(self) -> bool:
        """Whether it is in a store such as S3, where a file appears whole or not at all, and none can be renamed."""
        protocols = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    def exists(self) -> bool:
        """True for a link too, even if it leads nowhere."""
        return os.path.lexists(self.path) if self.is_local else self._kind() is not None

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self._kind() == "file"

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self._kind() == "directory"

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else int(self.fs.info(self.path)["size"])

    def children(self) -> list[str]:
        return os.listdir(self.path) if self.is_local else [name for name, _ in self.listing()]

    def listing(self) -> list[tuple[str, int | None]]:
        """The names in this folder, each with its size, or with None for a folder.

        In an object store, one name may be a file and a folder at once.
        """
        self.fs.invalidate_cache()  # others may have written since
        try:
            found = [(entry["name"].rstrip("/"), entry) for entry in self.fs.ls(self.path, detail=True)]
        except FileNotFoundError:
            return []
        inside = ((posixpath.basename(path), entry) for path, entry in found if path != self.path)
        return [(name, None if entry["type"] == "directory" else int(entry["size"])) for name, entry in inside]

    def files(self) -> dict[str, int]:
        """The size of each file in this folder, by name."""
        return {name: size for name, size in self.listing() if size is not None}

    def open(self) -> IO[bytes]:
        """Open it for reading. A remote file fetches just what is read, so read much at a time."""
        return open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb", cache_type="none")

    def read(self, offset: int = 0, length: int = -1) -> bytes:
        if not self.is_local:
            return bytes(self.fs.cat_file(self.path, start=offset, end=None if length < 0 else offset + length))
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(length)

    def part_size(self, size: int) -> int:
        """The size of the parts in which an object store uploads a file of `size` bytes."""
        return max(getattr(self.fs, "default_block_size", _SMALLEST_PART), (size // _MOST_PARTS // _MIB + 1) * _MIB)

    @contextlib.contextmanager
    def create(self, size: int = 0) -> Iterator[IO[bytes]]:
        """Open a new file of about `size` bytes, which is on the disk when the block ends."""
        if self.is_in_object_store:
            upload = self.fs.open(self.path, "wb", block_size=self.part_size(size))
            try:
                yield upload
                upload.close()
            except BaseException:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    upload.discard()
                upload.closed = True  # or collecting it would publish what was written so far
                raise
            return
        with open(self.path, "xb") if self.is_local else self.fs.open(self.path, "wb") as stream:
            yield stream
            if self.is_local:
                stream.flush()
                os.fsync(stream.fileno())

    def write(self, data: bytes) -> None:
        with self.create(len(data)) as stream:
            stream.write(data)

    def delete(self, names: Sequence[str]) -> None:
        """Delete files in this remote folder. fsspec's call for several at once takes their paths for patterns."""
        paths = [posixpath.join(self.path, name) for name in names]
        if len(paths) > 1 and not any(map(glob.has_magic, paths)):
            self.fs.rm(paths)
            return
        for name in names:
            (self / name).unlink()

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def _kind(self) -> str | None:
        self.fs.invalidate_cache()
        try:
            return str(self.fs.info(self.path)["type"])
        except FileNotFoundError:
            return None


def _resolved(path: str) -> str:
    """Make a path absolute as the system would, `link/..` included. A link at its end is not followed."""
    folder, name = os.path.split(path.rstrip("/") or path)
    whole = os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)
    return whole.replace(os.sep, "/")

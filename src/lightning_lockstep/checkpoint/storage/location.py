"""A local path or an fsspec URL."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    """`path` is absolute within the file system `fs`. `name` is for messages."""

    fs: Any
    path: str
    name: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Location":
        name = os.fspath(path)
        if "://" not in name:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(name)).replace(os.sep, "/"), name)
        fs, inner = url_to_fs(name)
        fs.invalidate_cache()  # other ranks may have written since
        return cls(fs, inner.rstrip("/"), name)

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

    def exists(self) -> bool:
        """True for a link too, even if it leads nowhere."""
        return os.path.lexists(self.path) if self.is_local else bool(self.fs.exists(self.path))

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.path))

    def is_folder(self) -> bool:
        return not self.is_file() and bool(self.fs.isdir(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else int(self.fs.size(self.path))

    def children(self) -> list[str]:
        if self.is_local:
            return os.listdir(self.path)
        return [posixpath.basename(child.rstrip("/")) for child in self.fs.ls(self.path, detail=False)]

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb")

    def read(self, offset: int = 0, length: int = -1) -> bytes:
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(length)

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """A new file, which is on the disk when the block ends."""
        with open(self.path, "xb") if self.is_local else self.fs.open(self.path, "wb") as stream:
            yield stream
            if self.is_local:
                stream.flush()
                os.fsync(stream.fileno())

"""A local path or an fsspec URL. No call here takes a path for a pattern, or an error for a missing file."""

import contextlib
import errno
import glob
import os
import posixpath
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_OBJECT_STORES = {"s3", "gs", "abfs", "oss"}
# S3 takes 10,000 parts of at least 5 MiB.
_MOST_PARTS = 9000
_MIB = 1 << 20
_SMALLEST_PART = 5 * _MIB
# What fsspec's file systems call the value that changes when a file is written anew, from the most exact.
_REVISION_KEYS = ("generation", "ETag", "etag", "mtime", "created")


class Revision(NamedTuple):
    """Tells a file from an earlier or a later one of the same name."""

    size: int
    mark: str

    @classmethod
    def of_local(cls, status: os.stat_result) -> "Revision":
        return cls(status.st_size, f"{status.st_ino} {status.st_mtime_ns}")

    @classmethod
    def of_remote(cls, info: Mapping[str, Any]) -> "Revision":
        mark = next((info[key] for key in _REVISION_KEYS if info.get(key)), "")
        return cls(int(info["size"]), str(mark))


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
        """Whether it is in a store such as S3, where a folder is no more than a part of its files' names."""
        return not _OBJECT_STORES.isdisjoint(self._protocols)

    @property
    def _protocols(self) -> Sequence[str]:
        protocols = self.fs.protocol
        return [protocols] if isinstance(protocols, str) else protocols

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

    def revision(self) -> Revision | None:
        """None unless it is a file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return Revision.of_local(os.stat(self.path)) if self.is_file() else None
            self.fs.invalidate_cache()
            info = self.fs.info(self.path)
            return Revision.of_remote(info) if info["type"] == "file" else None
        return None

    def children(self) -> list[str]:
        return [name for name, _ in self.listing()]

    def listing(self) -> list[tuple[str, bool]]:
        """The names in this folder, and whether each is a folder. In an object store, one name may be both."""
        if not self.is_local:
            return [(name, info["type"] == "directory") for name, info in self._details()]
        try:
            with os.scandir(self.path) as entries:
                return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> dict[str, Revision]:
        """The files in this remote folder, by name."""
        return {name: Revision.of_remote(info) for name, info in self._details() if info["type"] != "directory"}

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
            with _completed(self._start_upload(size)) as upload:
                yield upload
            return
        with open(self.path, "xb") if self.is_local else self.fs.open(self.path, "wb") as stream:
            yield stream
            if self.is_local:
                stream.flush()
                os.fsync(stream.fileno())

    @contextlib.contextmanager
    def replacing(self, temporary: "Location", size: int) -> Iterator[IO[bytes]]:
        """Open a file that takes this one's place in one step, when the block ends without an error.

        Unless the store does that by itself, the file is written to `temporary`, which an error leaves behind.
        """
        is_written_aside = not self.is_in_object_store or temporary._is_in_zonal_bucket()
        with (temporary if is_written_aside else self).create(size) as stream:
            yield stream
        if is_written_aside:
            temporary.rename(self)

    def rename(self, target: "Location") -> None:
        """Move a file, or a local folder. It replaces a file at `target`."""
        if self.is_local:
            os.replace(self.path, target.path)
        elif self.is_in_object_store:
            self.fs.mv_file(self.path, target.path)  # gcsfs' `mv` may copy, which a zonal bucket cannot
        elif glob.has_magic(self.path + target.path):
            self.fs.cp_file(self.path, target.path)
            self.unlink()
        else:
            self.fs.mv(self.path, target.path)

    def copy_over(self, target: "Location", temporary: "Location") -> None:
        """Replace `target` in one step by this file's content. On a disk that takes a hard link, and no data moves."""
        temporary.unlink()
        if self.is_local:
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(self.path, temporary.path)
                temporary.rename(target)
                temporary.unlink()  # it stays if `target` was this very file
                return
        with self.open() as source, target.replacing(temporary, self.size()) as copy:
            shutil.copyfileobj(source, copy, _SMALLEST_PART)

    def sync(self) -> None:
        """Write a local folder's list of names to the disk."""
        if not (self.is_local and os.name == "posix"):
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)

    def write(self, data: bytes) -> None:
        with self.create(len(data)) as stream:
            stream.write(data)

    def delete(self, names: Sequence[str]) -> None:
        """Delete files in this folder. fsspec's call for several at once takes their paths for patterns."""
        paths = [posixpath.join(self.path, name) for name in names]
        if self.is_in_object_store and len(paths) > 1 and not any(map(glob.has_magic, paths)):
            self.fs.rm(paths)
            return
        for name in names:
            (self / name).unlink()

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def _details(self) -> list[tuple[str, dict[str, Any]]]:
        self.fs.invalidate_cache()  # others may have written since
        try:
            found = [(info["name"].rstrip("/"), info) for info in self.fs.ls(self.path, detail=True)]
        except FileNotFoundError:
            return []
        return [(posixpath.basename(path), info) for path, info in found if path != self.path]

    def _start_upload(self, size: int) -> Any:
        # A zonal bucket would leave the object open for appending, and list it with a size that may lag.
        options = {"finalize_on_close": True} if "gs" in self._protocols else {}
        return self.fs.open(self.path, "wb", block_size=self.part_size(size), **options)

    def _is_in_zonal_bucket(self) -> bool:
        """Whether an upload would replace an object as it begins. gcsfs shows that only by the file that it opens."""
        if "gs" not in self._protocols:
            return False
        upload = self._start_upload(0)
        upload.closed = True  # nothing has been sent, and closing it would make an empty object
        return _is_zonal(upload)

    def _kind(self) -> str | None:
        self.fs.invalidate_cache()
        try:
            return str(self.fs.info(self.path)["type"])
        except FileNotFoundError:
            return None


def _is_zonal(upload: object) -> bool:
    return any(kind.__name__ == "ZonalFile" for kind in type(upload).__mro__)


@contextlib.contextmanager
def _completed(upload: Any) -> Iterator[IO[bytes]]:
    """Complete an upload when the block ends, or give it up if the block raises."""
    if _is_zonal(upload):  # it cannot be discarded, and only its own `__exit__` ends it without completing it
        with upload:
            yield upload
        return
    try:
        yield upload
        upload.close()
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one to report
            upload.discard()
        upload.closed = True  # or collecting it would publish what was written so far
        raise


def _resolved(path: str) -> str:
    """Make a path absolute as the system would, `link/..` included. A link at its end is not followed."""
    folder, name = os.path.split(path.rstrip("/") or path)
    whole = os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)
    return whole.replace(os.sep, "/")

"""A checkpoint is written beside its path, and takes the old one's place in one step.

Note [Staging]
`.lockstep-<token>/` holds `lock`, `new/<name>` and at times `old/<name>`. Its writer holds the lock, so an unlocked
folder is a leftover. No rename replaces a folder, so we ask the kernel to exchange the two. Where it cannot, the old
checkpoint moves to `old/<name>` first, and whoever finds it there with nothing at its path puts it back.
"""

import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from typing import IO

from lightning_lockstep.checkpoint.storage.location import Location

_PREFIX = ".lockstep-"
_INDEX_FILES = {"manifest.json", ".metadata", "meta.pt", "layout.pt"}


class Staging:
    """One rank makes it, commits and closes it. Any rank may write to `staged(target, token)` in between."""

    def __init__(self, target: Location) -> None:
        self.target = target
        self.token = secrets.token_hex(8)
        self._folder = target.parent / f"{_PREFIX}{self.token}"
        self._lock: IO[bytes] | None = None

    def open(self) -> None:
        fs = self.target.fs
        fs.makedirs(self._folder.path, exist_ok=True)
        if self.target.is_local:
            self._lock = open((self._folder / "lock").path, "wb")  # noqa: SIM115
            with contextlib.suppress(OSError):  # a file system without locks
                _lock(self._lock, wait=True)
        fs.makedirs((self._folder / "new").path, exist_ok=True)

    def commit(self) -> None:
        new, target = staged(self.target, self.token), self.target
        target.fs.invalidate_cache()
        is_folder = new.is_folder() and not new.is_link()
        if is_folder:
            _sync(new)
        in_the_way = target.exists() and (is_folder or (target.is_folder() and not target.is_link()))
        if not in_the_way:
            _move(new, target)
        elif not (target.is_local and _exchange(new.path, target.path)):
            target.fs.makedirs((self._folder / "old").path, exist_ok=True)
            _move(target, self._folder / "old" / target.basename)
            _move(new, target)
        _sync(target.parent)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()  # first, as Windows deletes no open file
        with contextlib.suppress(OSError):  # the next save tries again
            _clear(self._folder)


def staged(target: Location, token: str) -> Location:
    return target.parent / f"{_PREFIX}{token}" / "new" / target.basename


@contextlib.contextmanager
def replacing(target: Location) -> Iterator[Location]:
    """For one process: what the block puts at the yielded place replaces `target`, unless the block raises."""
    staging = Staging(target)
    try:
        prepare(staging)
        yield staged(target, staging.token)
        staging.commit()
    finally:
        staging.close()


def prepare(staging: Staging) -> str:
    target = staging.target
    clear_leftovers(target)
    if target.is_folder() and not target.is_link():
        # Other folders have a manifest.json too. Only shards tell a checkpoint.
        others = set(target.children()) - _INDEX_FILES
        if others and not any(name.endswith(".distcp") for name in others):
            raise IsADirectoryError(
                errno.EISDIR,
                f"{target.name} is a folder but no checkpoint, and would be lost. Choose a path inside it.",
            )
    staging.open()
    return staging.token


def remove(target: Location) -> None:
    """A folder leaves its path before it is deleted, so that half of one is never found there."""
    if target.is_link() or target.is_file():
        target.fs.rm_file(target.path)
    elif target.exists() and not target.is_local:
        target.fs.rm(target.path, recursive=True)
    elif target.exists():
        with contextlib.closing(Staging(target)) as staging:
            staging.open()
            _move(target, staged(target, staging.token))


def clear_leftovers(target: Location) -> None:
    """Undo and delete what killed writers left beside `target`. See Note [Staging]."""
    for folder in _staging_folders(target):
        with contextlib.suppress(OSError):
            if _is_abandoned(folder, target):
                _clear(folder)


def recover(target: Location) -> None:
    """Put back what a killed writer had moved aside. A reader deletes nothing: without locks, the writer may live."""
    for folder in () if target.exists() else _staging_folders(target):
        old = folder / "old" / target.basename
        with contextlib.suppress(OSError):
            if old.exists() and _is_abandoned(folder, target):
                return _move(old, target)
    return None


def _staging_folders(target: Location) -> list[Location]:
    names = target.parent.children() if target.parent.is_folder() else []
    return [target.parent / name for name in names if re.fullmatch(re.escape(_PREFIX) + "[0-9a-f]{16}", name)]


def _is_abandoned(folder: Location, target: Location) -> bool:
    if folder.is_local:
        try:
            with open((folder / "lock").path, "r+b") as lock:
                _lock(lock, wait=False)
            return True
        except BlockingIOError:
            return False
        except FileNotFoundError:
            return True
        except OSError:
            pass
    # Without locks, it may belong to another job in the same folder, unless it is for the very same path.
    return any((folder / stage / target.basename).exists() for stage in ("new", "old"))


def _lock(file: IO[bytes], wait: bool) -> None:
    if os.name != "posix":
        raise OSError(errno.ENOLCK, "This system has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _clear(folder: Location) -> None:
    old = folder / "old"
    for name in old.children() if old.is_folder() else ():
        if not (folder.parent / name).exists():
            _move(old / name, folder.parent / name)
    if folder.is_local:
        shutil.rmtree(folder.path)
    elif folder.exists():
        folder.fs.rm(folder.path, recursive=True)


def _move(source: Location, target: Location) -> None:
    if source.is_local:
        os.replace(source.path, target.path)
    elif source.is_file():
        source.fs.mv(source.path, target.path)
    else:
        # An object store moves file by file anyway. This way the manifest arrives last.
        target.fs.makedirs(target.path, exist_ok=True)
        for name in sorted(source.children(), key=lambda name: name == "manifest.json"):
            _move(source / name, target / name)
        if source.exists():
            source.fs.rm(source.path, recursive=True)


def _exchange(one: str, other: str) -> bool:
    """Swap two paths atomically. False if this system or file system cannot."""
    if os.name != "posix":
        return False
    libc = ctypes.CDLL(None)
    paths = os.fsencode(one), os.fsencode(other)
    swap, working_directory = 2, -100
    if sys.platform == "linux" and hasattr(libc, "renameat2"):
        return bool(libc.renameat2(working_directory, paths[0], working_directory, paths[1], swap) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(*paths, swap) == 0)


def _sync(folder: Location) -> None:
    if folder.is_local and os.name == "posix":
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)

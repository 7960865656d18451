"""On a file system, a checkpoint is written beside its path, and takes the old one's place in one step.

Note [Staging]
`.lockstep-<token>/` holds `new/<name>` and at times `old/<name>`. No rename replaces a folder, so we ask the kernel to
exchange the two. Where it cannot, the old checkpoint moves to `old/<name>` first, and whoever finds it there with
nothing at its path puts it back. See also Note [Leftovers].
"""

import contextlib
import ctypes
import errno
import glob
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import IO

from lightning_lockstep.checkpoint.files.manifest import MANIFEST, FolderIndex, refuse_other_folders
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.storage import owners
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, Owner, owner_of

_SECONDS_BETWEEN_RENAMES = 2.0
# Constants of the C library. macOS calls the first RENAME_SWAP.
_RENAME_EXCHANGE = 2
_AT_FDCWD = -100


class StagedSave:
    """One save to a file system. See Note [Staging].

    One rank opens, commits and closes it. Any rank may write to `place_of(target, token)` in between.
    """

    def __init__(self, target: Location) -> None:
        self.target = target
        self.token = owners.new_token()
        self._folder = target.parent / f"{PREFIX}{self.token}"
        self.new = self._folder / "new" / target.basename

    def open(self) -> None:
        """Clear what dead writers have left, and make the staging folder."""
        for folder in _staging_folders(self.target):
            with contextlib.suppress(OSError):
                if owner_of(folder.basename) is Owner.GONE:
                    _clear(folder)
        if self.target.is_folder() and not self.target.is_link():
            refuse_other_folders(self.target)
        self.target.fs.makedirs(self.new.parent.path, exist_ok=True)

    def commit(self, index: FolderIndex | None = None) -> None:
        """Put the new file or folder in the target's place."""
        new = self.new
        target = self.target
        if index is not None:
            (new / MANIFEST).write(index.manifest)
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
        """Delete the staging folder. If the commit stopped halfway, the old checkpoint goes back first."""
        try:
            with contextlib.suppress(OSError):  # the next save tries again
                _clear(self._folder)
        finally:
            owners.release(self.token)


def new_save(target: Location) -> StagedSave:
    return StagedSave(target)


def place_of(target: Location, token: str) -> tuple[Location, str]:
    """The folder for the new files, and what their names begin with."""
    stage = target.parent / f"{PREFIX}{token}" / "new"
    if stage.is_local and not stage.exists():
        raise CheckpointError(
            'The ranks do not share the folder. state_dict_type="sharded" needs a file system that all of them see; '
            'without one, use "full".'
        )
    target.fs.makedirs((stage / target.basename).path, exist_ok=True)
    return stage / target.basename, ""


@contextlib.contextmanager
def _replacing(target: Location) -> Iterator[Location]:
    with contextlib.closing(StagedSave(target)) as save:
        save.open()
        yield save.new
        save.commit()


@contextlib.contextmanager
def new_file(target: Location, size: int) -> Iterator[IO[bytes]]:
    """Open a file that replaces `target` when the block ends, unless the block raises."""
    with _replacing(target) as new, new.create() as stream:
        yield stream


def link(place: Location, target: Location) -> None:
    """Replace `place` by a relative link to `target`, or else by a copy. Lightning links local paths only."""
    with _replacing(place) as new:
        try:
            os.symlink(os.path.relpath(target.path, place.parent.path), new.path)
        except OSError:
            _copy(target, new)


def remove(target: Location) -> None:
    """Delete a checkpoint. A folder leaves its path first, so that half of one is never found there."""
    if target.is_link() or target.is_file():
        target.fs.rm_file(target.path)
    elif target.exists():
        with contextlib.closing(StagedSave(target)) as save:
            target.fs.makedirs(save.new.parent.path, exist_ok=True)
            _move(target, save.new)


def try_saving(folder: Location, sharded: bool) -> None:
    """Make the moves of a save, and leave nothing. A folder that is yet to be made is tried where it would be."""
    while not folder.exists() and folder.parent.path not in ("", folder.path):
        folder = folder.parent
    with contextlib.closing(StagedSave(folder / "trial")) as save:
        folder.fs.makedirs(save.new.path, exist_ok=True)
        (save.new / "file").write(b"?")
        try:
            _move(save.new / "file", save.new / "renamed")
            if sharded:
                _move(save.new, save.new.parent / "renamed")
        except OSError as error:
            advice = "Choose another folder. For a bucket that is mounted, give its URL, such as s3://bucket/folder"
            raise OSError(error.errno, f"Its file system cannot rename ({error.strerror}). {advice}") from error


def recover(target: Location) -> None:
    """Put back what a killed writer had moved aside. A reader deletes nothing."""
    if target.exists():
        return
    for folder in _staging_folders(target):
        old = folder / "old" / target.basename
        owner = owner_of(folder.basename)
        with contextlib.suppress(OSError):
            if owner is not Owner.ALIVE and old.exists():
                # A writer on another host may be between its two renames.
                time.sleep(_SECONDS_BETWEEN_RENAMES if owner is Owner.UNKNOWN else 0)
                if not target.exists():
                    _move(old, target)
                return


def _staging_folders(target: Location) -> list[Location]:
    names = target.parent.children() if target.parent.is_folder() else []
    return [target.parent / name for name in names if name.startswith(PREFIX)]


def _clear(folder: Location) -> None:
    """Delete a staging folder, after putting back an old checkpoint whose path is empty."""
    old = folder / "old"
    if old.is_folder():
        for name in old.children():
            if not (folder.parent / name).exists():
                _move(old / name, folder.parent / name)
    _delete(folder)


def _delete(place: Location) -> None:
    if place.is_local:
        shutil.rmtree(place.path)
    elif place.is_file():
        place.fs.rm_file(place.path)
    elif place.exists():
        for name in place.children():
            _delete(place / name)
        with contextlib.suppress(FileNotFoundError):  # on some systems it goes with its last file
            place.fs.rmdir(place.path)


def _copy(source: Location, target: Location) -> None:
    """Copy a file or a folder. The manifest goes last, so that half a copy is no checkpoint."""
    if source.is_file():
        source.fs.cp_file(source.path, target.path)
        return
    target.fs.makedirs(target.path, exist_ok=True)
    for name in sorted(source.children(), key=lambda name: name == MANIFEST):
        _copy(source / name, target / name)


def _move(source: Location, target: Location) -> None:
    if source.is_local:
        os.replace(source.path, target.path)
    elif source.is_file() and not glob.has_magic(source.path + target.path):
        source.fs.mv(source.path, target.path)
    else:
        _copy(source, target)
        _delete(source)


def _exchange(one: str, other: str) -> bool:
    """Swap two paths atomically. False if this system or file system cannot."""
    if os.name != "posix":
        return False
    libc = ctypes.CDLL(None)
    first = os.fsencode(one)
    second = os.fsencode(other)
    if sys.platform == "linux" and hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(first, second, _RENAME_EXCHANGE) == 0)


def _sync(folder: Location) -> None:
    """Write a local folder's list of names to the disk."""
    if folder.is_local and os.name == "posix":
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)

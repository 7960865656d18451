"""One save from its start to its end, on any storage. Whatever happens, its path holds the old checkpoint or the new.

A folder is committed by its manifest (Note [Commit]). A single file is renamed into place (Note [Staging]), or in an
object store appears when its upload completes. There it hides a folder of the same name.
"""

import contextlib
import enum
import logging
import os
from collections.abc import Collection, Iterator
from functools import partial
from typing import IO, NamedTuple

from lightning_lockstep.checkpoint.files.manifest import MANIFEST, FolderIndex, read_manifest
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.storage import folders, owners, staging
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, STAGE_SUFFIX, Owner, owner_of
from lightning_lockstep.checkpoint.storage.uploads import abort_uploads

log = logging.getLogger(__name__)

_LONGEST_MARKER = 1 << 20

# Markers that this process is not allowed to clear.
_forbidden: set[str] = set()


class Place(NamedTuple):
    """Tells every rank where a folder's new files go."""

    token: str
    is_staged: bool

    @property
    def prefix(self) -> str:
        return f"{self.token}-"

    def folder(self, target: Location) -> Location:
        if target.is_local and not _marker_of(target, self.token).exists():
            raise CheckpointError(
                'The ranks do not share the folder. state_dict_type="sharded" needs a file system that all of them '
                'see; without one, use "full".'
            )
        return staging.new_in(staging.stage_of(target, self.token), target) if self.is_staged else target


class _Marker(NamedTuple):
    """What a marker holds, so that a later save can finish the work of a killed one."""

    name: str
    # What `folders.plain_files` gave before the save.
    plain: Collection[str]

    def encode(self) -> bytes:
        return os.fsencode("/".join([self.name, *sorted(self.plain)]))

    @classmethod
    def read(cls, marker: Location) -> "_Marker":
        data = b""
        with contextlib.suppress(FileNotFoundError):
            data = marker.read(length=_LONGEST_MARKER) if marker.size() else b""
        name, *plain = os.fsdecode(data).split("/")
        return cls(name, plain)


class _MarkerState(enum.Enum):
    """What closing a save has to do about its marker."""

    # Nothing: the save has no marker, or has been closed.
    UNMARKED = enum.auto()
    # Abort its uploads, and delete its files.
    WRITING = enum.auto()
    # Nothing: a commit that seemed to fail may yet arrive, so the marker leaves the tidying to a later save.
    COMMITTING = enum.auto()
    # Delete the files that it has replaced.
    DONE = enum.auto()


class Save:
    """One change to a path. One rank makes it and closes it. Any rank may write to a folder's `Place` in between."""

    def __init__(self, target: Location) -> None:
        self.target = target
        self.token = owners.new_token()
        self._marker = _marker_of(target, self.token)
        self._stage = staging.stage_of(target, self.token)
        self._new = staging.new_in(self._stage, target)
        self._state = _MarkerState.UNMARKED
        self._is_staged = False
        self._replaces_file = False
        self._plain: Collection[str] = ()

    def open_folder(self) -> Place:
        """Begin to save a folder."""
        target = self.target
        self._replaces_file, replaces_folder = self._look()
        names = target.children() if replaces_folder else []
        self._plain = folders.plain_files(target, names)
        folders.refuse_to_overwrite(target, names, self._plain)
        self._mark()
        if not (replaces_folder or target.is_in_object_store):
            # Only a local folder is renamed in one step, which keeps a first save from its path until it is whole.
            if target.is_local or self._replaces_file:
                self._open_stage()
            target.fs.makedirs((self._new if self._is_staged else target).path, exist_ok=True)
        return Place(self.token, self._is_staged)

    def commit(self, index: FolderIndex) -> None:
        """Make the files that the ranks have written the checkpoint."""
        target = self.target
        if self._is_staged and not staging.is_real_folder(target):
            folders.make_copies(self._new, index.prefix, self.token, index.for_other_readers)
            (self._new / MANIFEST).write(index.manifest)
            self._new.sync()
            staging.put_in_place(self._stage, target)
            self._state = _MarkerState.DONE
            return
        if self._is_staged:  # a folder has come to the path in the meantime
            names = target.children()
            folders.refuse_to_overwrite(target, names, folders.plain_files(target, names))
            for name in self._new.children():
                (self._new / name).rename(target / name)
        self._state = _MarkerState.COMMITTING
        folders.commit(target, index, self.token)
        if self._replaces_file and target.is_in_object_store:
            target.unlink()
        with _tidying(self._marker):
            folders.make_copies(target, index.prefix, self.token, index.for_other_readers)
            self._state = _MarkerState.DONE

    @contextlib.contextmanager
    def staged_file(self) -> Iterator[Location]:
        """On a file system, give a path for a file or a link. It replaces the target unless the block raises."""
        target = self.target
        if self._look()[1]:
            folders.refuse_to_delete(target)
        self._open_stage()
        yield self._new
        if staging.is_real_folder(target):
            folders.refuse_to_delete(target)  # the user has had time to add a file
        staging.put_in_place(self._stage, target)

    @contextlib.contextmanager
    def uploaded_file(self, size: int) -> Iterator[IO[bytes]]:
        """In an object store, open a file that replaces the target unless the block raises."""
        target = self.target
        replaces_folder = self._look()[1]
        if replaces_folder:
            self._plain = folders.plain_files(target, target.children())
        is_one_request = size < 0.9 * target.part_size(size)
        if replaces_folder or not is_one_request:
            self._mark()
        self._is_staged = True
        with target.replacing(self._stage, size) as stream:
            yield stream
        self._is_staged = False
        if self._state is _MarkerState.WRITING:
            self._state = _MarkerState.DONE

    def remove_folder(self, names: Collection[str]) -> None:
        """Delete the checkpoint in a folder that holds `names`, and the folder unless the user has files in it."""
        target = self.target
        self._plain = folders.plain_files(target, names)
        if target.is_local and not folders.users_files(names, self._plain):
            self._open_stage()
            target.rename(self._new)  # so that half of a checkpoint is never found at its path
            return
        self._mark()
        self._state = _MarkerState.DONE
        folders.withdraw(target, self._plain)

    def try_renaming(self, sharded: bool) -> None:
        """On a file system, make the moves of a save."""
        self._open_stage()
        self._new.fs.makedirs(self._new.path, exist_ok=True)
        (self._new / "file").write(b"?")
        try:
            (self._new / "file").rename(self._new / "renamed")
            if sharded:
                staging.move(self._new, self._new.parent / "renamed")
        except OSError as error:
            advice = "Choose another folder. For a bucket that is mounted, give its URL, such as s3://bucket/folder"
            raise OSError(error.errno, f"Its file system cannot rename ({error.strerror}). {advice}") from error

    def close(self) -> None:
        """Delete what is no part of the checkpoint. A second call does nothing."""
        try:
            if self._is_staged:
                self._is_staged = False
                _clear_stage(self._stage)
        finally:
            owners.release(self.token)
        state = self._state
        self._state = _MarkerState.UNMARKED
        if state in (_MarkerState.WRITING, _MarkerState.DONE):
            with _tidying(self._marker):
                if state is _MarkerState.WRITING:
                    abort_uploads(self.target, self.token, partial(_is_being_saved, self.target))
                _tidy(self.target, self._plain)
                self._marker.unlink()

    def _look(self) -> tuple[bool, bool]:
        """Clear what dead writers have left. Return whether the path holds a file or a link, and whether a folder."""
        target = self.target
        if target.is_in_object_store and "/" not in target.path:
            raise ValueError(f"{target.name} is a whole bucket. Name a path in it, such as {(target / 'a.ckpt').name}.")
        beside = None
        with contextlib.suppress(PermissionError):  # a job may not be allowed to list
            beside = target.parent.listing()
        for name, is_folder in beside or ():
            if name.startswith(PREFIX) and owner_of(name) is Owner.GONE:
                is_stage = is_folder or name.endswith(STAGE_SUFFIX)
                (_clear_stage if is_stage else _clear_marker)(target.parent / name)
        if not target.is_in_object_store:
            is_folder = staging.is_real_folder(target)
            return target.exists() and not is_folder, is_folder
        if beside is not None and (target.parent / target.basename).path == target.path:  # a key may hold "//"
            return (target.basename, False) in beside, (target.basename, True) in beside
        is_file = False
        with contextlib.suppress(PermissionError):  # it is then the answer for a missing file
            is_file = target.is_file()
        return is_file, beside is not None and bool(target.children())

    def _mark(self) -> None:
        if not self.target.is_in_object_store:
            self.target.fs.makedirs(self.target.parent.path, exist_ok=True)
        self._state = _MarkerState.WRITING
        self._marker.write(_Marker(self.target.basename, self._plain).encode())

    def _open_stage(self) -> None:
        self._is_staged = True
        self.target.fs.makedirs(self._new.parent.path, exist_ok=True)


@contextlib.contextmanager
def new_file(target: Location, size: int) -> Iterator[IO[bytes]]:
    """Open a file of about `size` bytes that replaces `target` when the block ends, unless the block raises."""
    with contextlib.closing(Save(target)) as save:
        if target.is_in_object_store:
            with save.uploaded_file(size) as stream:
                yield stream
        else:
            with save.staged_file() as new, new.create() as stream:
                yield stream


def link(place: Location, target: Location) -> None:
    """Replace `place` by a relative link to `target`, or else by a copy. Lightning links local paths only."""
    with contextlib.suppress(OSError):  # there are no links here, or a folder with the user's files is in the way
        with contextlib.closing(Save(place)) as save, save.staged_file() as new:
            os.symlink(os.path.relpath(target.path, place.parent.path), new.path)
        return
    with contextlib.closing(Save(place)) as save:
        if target.is_file():
            with save.staged_file() as new:
                target.fs.cp_file(target.path, new.path)
            return
        manifest = read_manifest(target)
        folder = save.open_folder().folder(place)
        for name in manifest.files:
            (target / name).copy_over(folder / name, folders.temporary_in(folder, save.token))
        save.commit(FolderIndex((target / MANIFEST).read(), manifest.prefix, {}))


def remove(target: Location) -> None:
    """Delete a checkpoint, or a link to one. Files that the user has put in a folder stay there."""
    if not target.is_in_object_store and not staging.is_real_folder(target):
        target.unlink()
        return
    names = []
    with contextlib.suppress(PermissionError):
        names = target.children()
    if names or target.is_local:
        with contextlib.closing(Save(target)) as save:
            save.remove_folder(names)
    if target.is_in_object_store:
        target.unlink()
    elif not target.is_local:
        with contextlib.suppress(OSError):  # it is not empty, or has gone with its last file
            target.fs.rmdir(target.path)


def try_saving(folder: Location, sharded: bool) -> None:
    """Raise if a save could not write here. A folder that is yet to be made is tried where it would be."""
    if folder.is_in_object_store:
        token = owners.new_token()
        owners.release(token)  # so that a later save deletes what stays behind
        trial = _marker_of(folder / "trial", token)
        with new_file(trial, 1) as stream:
            stream.write(b".")
        with _tidying(trial):
            trial.unlink()
        return
    while not folder.exists() and folder.parent.path not in ("", folder.path):
        folder = folder.parent
    with contextlib.closing(Save(folder / "trial")) as save:
        save.try_renaming(sharded)


def _marker_of(target: Location, token: str) -> Location:
    return target.parent / f"{PREFIX}{token}"


@contextlib.contextmanager
def _tidying(marker: Location) -> Iterator[None]:
    """Turn an error in the block into a warning. The `marker` stays, so that a later save tries again."""
    try:
        yield
    except Exception as error:  # no checkpoint is at stake
        if isinstance(error, PermissionError):
            _forbidden.add(marker.path)
        log.warning(f"Could not tidy the checkpoint folder {marker.parent.name}, and leave it to a later save: {error}")


def _tidy(target: Location, plain: Collection[str]) -> None:
    if target.is_in_object_store or staging.is_real_folder(target):  # never through a link
        folders.tidy(target, plain)


def _clear_stage(stage: Location) -> None:
    """Delete a stage. In a zonal bucket it is one file."""
    with contextlib.suppress(Exception):  # the next save tries again
        if stage.is_in_object_store:
            stage.unlink()
        else:
            staging.clear(stage)


def _clear_marker(marker: Location) -> None:
    """Finish what an abandoned save has left undone."""
    if marker.path in _forbidden:
        return
    token = marker.basename.removeprefix(PREFIX)
    with _tidying(marker):
        name, plain = _Marker.read(marker)
        if name not in ("", ".", ".."):
            target = marker.parent / name
            if target.is_in_object_store or staging.is_real_folder(target):
                with contextlib.suppress(FileNotFoundError):
                    prefix = read_manifest(target).prefix
                    if prefix:
                        folders.make_copies(target, prefix, token, {})
            _tidy(target, plain)
            abort_uploads(target, token, partial(_is_being_saved, target))
        marker.unlink()


def _is_being_saved(target: Location) -> bool:
    markers = (_marker_of(target, token) for token in folders.live_tokens(target.parent.children()))
    return any(_Marker.read(marker).name == target.basename for marker in markers)

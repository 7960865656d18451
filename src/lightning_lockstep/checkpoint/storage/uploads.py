"""In an object store, a checkpoint is written once, to its final place, and one object commits it.

Note [Uploads]
A single file appears when its upload completes. A folder's files have the save's token in front of their names, and lie
beside the old ones until the manifest, which names one set, is replaced. A file hides a folder of the same name.

While it works, a save keeps a marker `.lockstep-<token>` beside its path, which holds its name. `_tidy` lists the
files, then the markers, and then reads the manifest. So it finds the marker of any file that is still to be committed,
or else its manifest. See also Note [Leftovers].
"""

import contextlib
import enum
import logging
from collections.abc import Iterator
from typing import IO

from lightning_lockstep.checkpoint.files.manifest import (
    FOR_OTHER_READERS,
    INDEX_FILES,
    MANIFEST,
    FolderIndex,
    read_manifest,
    refuse_other_folders,
)
from lightning_lockstep.checkpoint.storage import owners
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, TOKEN, Owner, owner_of

log = logging.getLogger(__name__)

_LONGEST_NAME = 1024

# Markers that this process is not allowed to clear.
_forbidden: set[str] = set()


class _SaveState(enum.Enum):
    """What closing a save has to do."""

    # Nothing: the save has no marker, or has been closed.
    NOTHING_TO_TIDY = enum.auto()
    # Abort its uploads, and delete its files.
    WRITING = enum.auto()
    # Nothing: a commit that seemed to fail may yet arrive, so the marker leaves the tidying to a later save.
    COMMITTING = enum.auto()
    # Delete the files that it has replaced.
    DONE = enum.auto()


class UploadedSave:
    """One save to an object store. See Note [Uploads].

    One rank opens, commits and closes it. Any rank may write to `place_of(target, token)` in between.
    """

    def __init__(self, target: Location) -> None:
        self.target = target
        self.token = owners.new_token()
        self._marker = target.parent / f"{PREFIX}{self.token}"
        self._replaces_file = False
        self._state = _SaveState.NOTHING_TO_TIDY

    def open(self, is_one_request: bool = False) -> None:
        """Clear what dead writers have left, and write the marker.

        A save that `is_one_request` can leave nothing behind, so it needs no marker unless it replaces a folder.
        """
        target = self.target
        name = target.basename
        if "/" not in target.path:
            raise ValueError(f"{target.name} is a whole bucket. Name a path in it, such as {(target / 'a.ckpt').name}.")
        beside = None
        with contextlib.suppress(PermissionError):  # a job may not be allowed to list
            beside = target.parent.listing()
        for found, size in beside or ():
            if size is not None and found.startswith(PREFIX) and owner_of(found) is Owner.GONE:
                _clear(target.parent / found)
        if beside is not None and (target.parent / name).path == target.path:  # a key may hold "//"
            self._replaces_file = any(found == name and size is not None for found, size in beside)
            replaces_folder = (name, None) in beside
        else:
            replaces_folder = beside is not None and bool(target.children())
            with contextlib.suppress(PermissionError):  # it is then the answer for a missing file
                self._replaces_file = target.is_file()
        if replaces_folder and not INDEX_FILES.isdisjoint(target.children()):  # no other file would be lost
            refuse_other_folders(target)
        if replaces_folder or not is_one_request:
            self._state = _SaveState.WRITING
            self._marker.write(name.encode())

    def commit(self, index: FolderIndex) -> None:
        """Make the new files the checkpoint, by writing the manifest that names them."""
        self._state = _SaveState.COMMITTING
        (self.target / MANIFEST).write(index.manifest)
        if self._replaces_file:
            self.target.unlink()
        with _tidying(self._marker):
            for name, content in index.for_other_readers.items():
                (self.target / name).write(content)
            self._state = _SaveState.DONE

    def mark_done(self) -> None:
        """Note that work which needs no `commit`, such as the upload of a single file, has succeeded."""
        if self._state is _SaveState.WRITING:
            self._state = _SaveState.DONE

    def close(self) -> None:
        """Delete what is no part of the checkpoint, and the marker. A second call does nothing."""
        owners.release(self.token)
        state = self._state
        self._state = _SaveState.NOTHING_TO_TIDY
        if state in (_SaveState.WRITING, _SaveState.DONE):
            with _tidying(self._marker):
                if state is _SaveState.WRITING:
                    _abort_uploads(self.target, self.token)
                _tidy(self.target)
                self._marker.unlink()


def new_save(target: Location) -> UploadedSave:
    return UploadedSave(target)


def place_of(target: Location, token: str) -> tuple[Location, str]:
    """The folder for the new files, and what their names begin with."""
    return target, f"{token}-"


@contextlib.contextmanager
def new_file(target: Location, size: int) -> Iterator[IO[bytes]]:
    """Open a file that replaces `target` when the block ends, unless the block raises."""
    with contextlib.closing(UploadedSave(target)) as save:
        save.open(is_one_request=size < 0.9 * target.part_size(size))
        with target.create(size) as stream:
            yield stream
        save.mark_done()


def remove(target: Location) -> None:
    """Delete a checkpoint. A folder stays whole until its manifest goes."""
    names = []
    with contextlib.suppress(PermissionError):
        names = target.children()
    if names:
        with contextlib.closing(UploadedSave(target)) as save:
            save.open()
            for name in (*FOR_OTHER_READERS, MANIFEST):
                if name in names:
                    (target / name).unlink()
            target.delete([name for name in names if _is_ours(name) and not TOKEN.match(name)])
            save.mark_done()
    target.unlink()


def try_saving(folder: Location, sharded: bool) -> None:
    """Write and delete a marker, which raises if a save could not write here."""
    with contextlib.closing(UploadedSave(folder / f"{PREFIX}trial")) as save:
        save.open()
        save.mark_done()


def is_unfinished(target: Location) -> bool:
    """Whether all that is there comes from first saves that were never committed."""
    names = [] if target.is_file() else target.children()
    return bool(names) and all(map(TOKEN.match, names))


@contextlib.contextmanager
def _tidying(marker: Location) -> Iterator[None]:
    """Turn an error in the block into a warning. The `marker` stays, so that a later save tries again."""
    try:
        yield
    except Exception as error:  # no checkpoint is at stake
        if isinstance(error, PermissionError):
            _forbidden.add(marker.path)
        log.warning(f"Could not tidy the checkpoint folder {marker.parent.name}, and leave it to a later save: {error}")


def _clear(marker: Location) -> None:
    """Finish what an abandoned save has left undone."""
    if marker.path in _forbidden:
        return
    with _tidying(marker):
        name = marker.read(length=_LONGEST_NAME).decode()
        if name and "/" not in name and name not in (".", ".."):
            target = marker.parent / name
            with contextlib.suppress(FileNotFoundError):
                prefix = read_manifest(target).prefix
                if prefix:
                    for copy in FOR_OTHER_READERS:
                        (target / copy).write((target / (prefix + copy)).read())
            _tidy(target)
            _abort_uploads(target, marker.basename.removeprefix(PREFIX))
        marker.unlink()


def _tidy(target: Location) -> None:
    """Delete the files that neither belong to the checkpoint at `target`, nor to a save that may be under way."""
    names = list(filter(_is_ours, target.files()))
    if not names:
        return
    live = _live_tokens(target.parent.files())
    if target.is_file():
        kept = {MANIFEST, *FOR_OTHER_READERS} if live else set()
    else:
        try:
            kept = {MANIFEST, *FOR_OTHER_READERS, *read_manifest(target).files}
        except FileNotFoundError:
            kept = {name for name in names if not TOKEN.match(name)}
    target.delete([name for name in names if name not in kept and not name.startswith(live)])


def _live_tokens(names: dict[str, int]) -> tuple[str, ...]:
    """The tokens of the markers among these files whose saves may still be under way."""
    markers = (name for name in names if name.startswith(PREFIX) and owner_of(name) is not Owner.GONE)
    tokens = (marker.removeprefix(PREFIX) for marker in markers)
    return tuple(filter(TOKEN.fullmatch, tokens))


def _is_ours(name: str) -> bool:
    return name in INDEX_FILES or name.endswith(".distcp") or TOKEN.match(name) is not None


def _abort_uploads(target: Location, token: str) -> None:
    """Abort the unfinished uploads of one save to S3, which would keep their parts for ever, and charge for them.

    GCS and Azure drop them in a week.
    """
    if not hasattr(target.fs, "call_s3"):
        return
    bucket, _, key = target.path.partition("/")
    markers = (target.parent / f"{PREFIX}{live}" for live in _live_tokens(target.parent.files()))
    is_being_saved = any(marker.read(length=_LONGEST_NAME) == target.basename.encode() for marker in markers)
    with contextlib.suppress(PermissionError):  # these two take permissions of their own
        for upload in target.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", ()):
            own = upload["Key"]
            if own.startswith(f"{key}/{token}") or (own == key and not is_being_saved):
                target.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=own, UploadId=upload["UploadId"])

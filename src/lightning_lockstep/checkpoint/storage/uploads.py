"""In an object store, a checkpoint is written once, to its final place, and one object commits it.

Note [Uploads]
A single file appears when its upload completes. A folder's files have the save's token in front of their names, and lie
beside the old ones until the manifest, which names one set, is replaced. A file hides a folder of the same name.

While it works, a save keeps a marker `.lockstep-<token>` beside its path, which holds its name. `_tidy` lists the
files, then the markers, and then reads the manifest. So it finds the marker of any file that is still to be committed,
or else its manifest. See also Note [Leftovers].
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import IO

from lightning_lockstep.checkpoint.files.manifest import (
    FOR_OTHER_READERS,
    INDEX_FILES,
    MANIFEST,
    Index,
    read_manifest,
    refuse_other_folders,
)
from lightning_lockstep.checkpoint.storage import owners
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, TOKEN, Owner, owner_of

log = logging.getLogger(__name__)

_LONGEST_NAME = 1024


class Save:
    """One rank makes it, commits and closes it. Any rank may write to `place_of(target, token)` in between."""

    def __init__(self, target: Location) -> None:
        self.target, self.token = target, owners.new_token()
        self._replaces_file = self._is_marked = False
        # A commit that seemed to fail may yet arrive, so its files must stay.
        self._is_in_doubt = False

    def open(self, is_one_request: bool = False) -> None:
        """A save that `is_one_request` can leave nothing behind, unless it replaces a folder."""
        beside = []
        with contextlib.suppress(PermissionError):  # a job may be allowed only to write
            beside = self.target.parent.listing()
        for name, size in beside:
            if name.startswith(PREFIX) and size is not None and owner_of(name) is Owner.GONE:
                with _tidying(self.target):
                    _clear(self.target.parent / name)
        self._replaces_file = any(name == self.target.basename and size is not None for name, size in beside)
        if replaces_folder := (self.target.basename, None) in beside:
            refuse_other_folders(self.target)
        if replaces_folder or not is_one_request:
            self._is_marked = True
            self._marker.write(self.target.basename.encode())

    def commit(self, index: Index) -> None:
        self._is_in_doubt = True
        (self.target / MANIFEST).write(index.manifest)
        if self._replaces_file:
            self.target.parent.delete([self.target.basename])
        self._is_in_doubt = False
        for name, content in index.for_other_readers.items():
            (self.target / name).write(content)

    def close(self) -> None:
        owners.release(self.token)
        if self._is_marked and not self._is_in_doubt:
            self._is_marked = False
            with _tidying(self.target):
                _tidy(self.target)
                self.target.parent.delete([self._marker.basename])

    @property
    def _marker(self) -> Location:
        return self.target.parent / f"{PREFIX}{self.token}"


def place_of(target: Location, token: str) -> tuple[Location, str]:
    """The folder for the new files, and what their names begin with."""
    return target, f"{token}-"


@contextlib.contextmanager
def new_file(target: Location, size: int) -> Iterator[IO[bytes]]:
    """What the block writes replaces `target`, unless the block raises."""
    with contextlib.closing(Save(target)) as save:
        save.open(is_one_request=size < 0.9 * target.part_size(size))
        with target.create(size) as stream:
            yield stream


def remove(target: Location) -> None:
    """A folder stays whole until its manifest goes."""
    if names := target.children():
        with contextlib.closing(Save(target)) as save:
            save.open()
            for name in (name for name in (*FOR_OTHER_READERS, MANIFEST) if name in names):
                target.delete([name])
            target.delete([name for name in names if _is_ours(name) and not TOKEN.match(name)])
    target.parent.delete([target.basename])


def try_saving(folder: Location, sharded: bool) -> None:
    with contextlib.closing(Save(folder / f"{PREFIX}trial")) as save:
        save.open()


@contextlib.contextmanager
def _tidying(target: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # no checkpoint is at stake, and the next save tries again
        log.warning(f"Could not delete what is left over beside {target.name}: {error}")


def _clear(marker: Location) -> None:
    name = marker.read(length=_LONGEST_NAME).decode()
    if name and "/" not in name and name not in (".", ".."):
        _tidy(marker.parent / name)
        _abort_uploads(marker.parent / name, marker.basename.removeprefix(PREFIX))
    marker.parent.delete([marker.basename])


def _tidy(target: Location) -> None:
    """Delete the files that neither belong to the checkpoint at `target`, nor to a save that may be under way."""
    if not (names := list(filter(_is_ours, target.files()))):
        return
    beside = target.parent.files()
    live = _live_tokens(beside)
    if target.basename in beside:
        kept = {MANIFEST, *FOR_OTHER_READERS} if live else set()
    else:
        try:
            kept = {MANIFEST, *FOR_OTHER_READERS, *read_manifest(target).files}
        except FileNotFoundError:
            kept = {name for name in names if not TOKEN.match(name)}
    target.delete([name for name in names if name not in kept and not name.startswith(live)])


def _live_tokens(names: dict[str, int]) -> tuple[str, ...]:
    markers = (name for name in names if name.startswith(PREFIX) and owner_of(name) is not Owner.GONE)
    return tuple(token for name in markers if TOKEN.fullmatch(token := name.removeprefix(PREFIX)))


def _is_ours(name: str) -> bool:
    return name in INDEX_FILES or name.endswith(".distcp") or TOKEN.match(name) is not None


def _abort_uploads(target: Location, token: str) -> None:
    """S3 keeps the parts of an unfinished upload for ever, and charges for them. GCS and Azure drop them in a week."""
    if not hasattr(target.fs, "call_s3"):
        return
    bucket, _, key = target.path.partition("/")
    markers = (target.parent / f"{PREFIX}{live}" for live in _live_tokens(target.parent.files()))
    is_being_saved = any(marker.read(length=_LONGEST_NAME) == target.basename.encode() for marker in markers)
    for upload in target.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", ()):
        if upload["Key"].startswith(f"{key}/{token}") or (upload["Key"] == key and not is_being_saved):
            target.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

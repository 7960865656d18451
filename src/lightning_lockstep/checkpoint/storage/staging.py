"""On a file system, what cannot be committed inside a folder is written beside its path, and renamed into place.

Note [Staging]
That is a single file, a link, and a folder at a path that holds none yet. A stage `.lockstep-<token>-stage/` holds it
as `new/<name>`. No rename puts a folder in the place of a file or a link, nor the reverse. For such a change, the old
checkpoint first moves to `old/<name>`, and whoever finds it there with nothing at its path puts it back. Earlier
versions did that for every folder on NFS, in a stage without the suffix.
"""

import contextlib
import shutil
import time

from lightning_lockstep.checkpoint.files.manifest import MANIFEST
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, STAGE_SUFFIX, Owner, owner_of

_SECONDS_BETWEEN_RENAMES = 2.0
_POLL_SECONDS = 0.01


def stage_of(target: Location, token: str) -> Location:
    return target.parent / f"{PREFIX}{token}{STAGE_SUFFIX}"


def new_in(stage: Location, target: Location) -> Location:
    """Where the successor of `target` waits."""
    return stage / "new" / target.basename


def is_real_folder(place: Location) -> bool:
    return place.is_folder() and not place.is_link()


def put_in_place(stage: Location, target: Location) -> None:
    """Replace `target` by what waits in the stage. A folder that is there goes as a whole."""
    new = new_in(stage, target)
    if target.exists() and (is_real_folder(new) or is_real_folder(target)):
        target.fs.makedirs((stage / "old").path, exist_ok=True)
        move(target, stage / "old" / target.basename)
    move(new, target)
    target.parent.sync()


def recover(folder: Location, name: str | None = None) -> None:
    """Put back the checkpoint of this name, or all, that killed writers had set aside. A reader deletes nothing."""
    for found, is_folder in folder.listing():
        if not (is_folder and found.startswith(PREFIX)):
            continue
        with contextlib.suppress(OSError):  # another reader has been quicker, or we may not write here
            old = folder / found / "old"
            for child in old.children():
                if name in (None, child):
                    _put_back(old / child, folder / child, owner_of(found))


def clear(stage: Location) -> None:
    """Delete a stage, after putting back an old checkpoint whose path is empty."""
    old = stage / "old"
    for name in old.children():
        _put_back(old / name, stage.parent / name, Owner.GONE)
    if old.is_local and old.exists():
        old.rename(stage / "deleted")  # half of it must never be put back
    _delete(stage)


def move(source: Location, target: Location) -> None:
    """Rename a file or a folder. A remote folder moves file by file, and its manifest last."""
    if source.is_local or source.is_file():
        source.rename(target)
        return
    target.fs.makedirs(target.path, exist_ok=True)
    for name in sorted(source.children(), key=lambda name: name == MANIFEST):
        move(source / name, target / name)
    _delete(source)


def _put_back(old: Location, target: Location, owner: Owner) -> None:
    # A writer that is not known to be gone may be between its two renames.
    end = time.monotonic() + (0 if owner is Owner.GONE else _SECONDS_BETWEEN_RENAMES)
    while not target.exists() and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
    if owner is not Owner.ALIVE and not target.exists():
        move(old, target)


def _delete(place: Location) -> None:
    if place.is_local:
        shutil.rmtree(place.path)
    elif place.is_file():
        place.unlink()
    elif place.exists():
        for name in place.children():
            _delete(place / name)
        with contextlib.suppress(FileNotFoundError):  # on some systems it goes with its last file
            place.fs.rmdir(place.path)

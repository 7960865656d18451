"""Which files in a folder are a checkpoint's, and how new ones take their place. It is the same on every storage.

Note [Commit]
A save gives its files new names, which begin with its token. They lie beside the old ones until the manifest, which
names one set, is replaced in one step. That is the commit. The old files are deleted after it, and no other file is
ever touched.

While it works, a save keeps a marker `.lockstep-<token>` beside the folder. `tidy` lists the files, then the markers,
and then reads the manifest. So it finds the marker of any file that is still to be committed, or else its manifest.
See also Note [Leftovers].
"""

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Collection, Mapping

from lightning_lockstep.checkpoint.files.manifest import (
    FOR_OTHER_READERS,
    LAYOUT,
    MANIFEST,
    META,
    METADATA,
    VALUES,
    FolderIndex,
    Manifest,
    read_manifest,
)
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.owners import PREFIX, TOKEN, Owner, owner_of

# The only names that a save writes over.
_FIXED_NAMES = frozenset({MANIFEST, *FOR_OTHER_READERS})
_SHARD = re.compile(r"__\d+_\d+\.distcp")
_FIRST_SHARD = "__0_0.distcp"
_TEMPORARY = "temporary"
_KINDS = "|".join([_SHARD.pattern, *map(re.escape, (VALUES, LAYOUT, META, METADATA, _TEMPORARY))])
_WITH_TOKEN = re.compile(f"{TOKEN.pattern}-(?:{_KINDS})")
# NFS gives such a name to a deleted file, for as long as a process has it open.
_DELETED_ON_NFS = re.compile(r"\.nfs[0-9a-f]+")


def has_token(name: str) -> bool:
    """Whether a save has made this name."""
    return _WITH_TOKEN.fullmatch(name) is not None


def temporary_in(folder: Location, token: str) -> Location:
    """Where a save writes a file that it then renames."""
    return folder / f"{token}-{_TEMPORARY}"


def holds_checkpoint(names: Collection[str]) -> bool:
    """Whether a folder with these names holds a checkpoint, which may be a damaged one."""
    return MANIFEST in names or METADATA in names or any(map(_SHARD.fullmatch, names))


def needs_manifest(names: Collection[str]) -> bool:
    """Whether a folder's checkpoint is ours. A killed save may have left files of ours in one of stock Lightning."""
    if any(map(_SHARD.fullmatch, names)):
        return LAYOUT in names and VALUES in names
    return any(map(has_token, names))


def lacks_checkpoint(place: Location) -> bool:
    """Whether it is a folder with only the user's files, or with what a killed first save has left."""
    return place.is_folder() and not holds_checkpoint(place.children())


def committed_at(place: Location) -> float | None:
    """When a checkpoint was committed, or None if there is none. A folder's own time changes more often."""
    if lacks_checkpoint(place):
        return None
    for file in (place / MANIFEST, place / METADATA, place):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return float(file.fs.modified(file.path).timestamp())
    return None


def plain_files(folder: Location, names: Collection[str]) -> set[str]:
    """Those of a folder's `names` that belong to its checkpoint, though they have no token.

    That is all of them in format 1, and in a folder of stock Lightning.
    """
    shards = set(filter(_SHARD.fullmatch, names))
    of_format_1 = {LAYOUT, VALUES}.intersection(names)
    fixed = set(_FIXED_NAMES.intersection(names))
    has_tokens = any(map(has_token, names))
    if has_tokens and not shards and not of_format_1:
        return fixed
    if MANIFEST in names:
        with contextlib.suppress(CheckpointError, OSError):  # it is damaged, or it is the user's
            return fixed.union(name for name in read_manifest(folder).files if name in names and not has_token(name))
    if needs_manifest(names):
        return fixed | shards | (of_format_1 if shards else set())
    return (fixed - {MANIFEST}) | shards if shards else set()


def users_files(names: Collection[str], plain: Collection[str]) -> list[str]:
    """Those of a folder's `names` that are no part of any checkpoint. `plain` is what `plain_files` gave."""
    return sorted(name for name in names if not (name in plain or has_token(name) or _DELETED_ON_NFS.fullmatch(name)))


def refuse_to_overwrite(folder: Location, names: Collection[str], plain: Collection[str]) -> None:
    """Raise if a save to this folder would write over a file of the user's."""
    clashes = _FIXED_NAMES.intersection(users_files(names, plain))
    if clashes:
        raise IsADirectoryError(
            errno.EISDIR,
            f"{folder.name} is a folder with {min(clashes)}, which belongs to no checkpoint, and a save would write "
            "over it. Rename that file, or choose another path.",
        )


def refuse_to_delete(folder: Location) -> None:
    """Raise if the folder holds more than a checkpoint, so that no file or link can take its place."""
    names = folder.children()
    others = users_files(names, plain_files(folder, names))
    if others:
        raise IsADirectoryError(
            errno.EISDIR,
            f"{folder.name} is a folder with {others[0]}, which belongs to no checkpoint, and would be lost if a file "
            'took its place. Move your files out of it, choose another path, or use state_dict_type="sharded".',
        )


def commit(folder: Location, index: FolderIndex, token: str) -> None:
    """Make the new files the checkpoint, by writing the manifest that names them."""
    folder.sync()
    with (folder / MANIFEST).replacing(temporary_in(folder, token), len(index.manifest)) as stream:
        stream.write(index.manifest)
    folder.sync()


def make_copies(folder: Location, prefix: str, token: str, known: Mapping[str, bytes]) -> None:
    """Give torch's and Lightning's readers their files, without the prefix. The content of some may be `known`."""
    temporary = temporary_in(folder, token)
    (folder / META).unlink()  # or a kill would leave it beside the weights of another save
    for name in FOR_OTHER_READERS:
        if name in known:
            with (folder / name).replacing(temporary, len(known[name])) as stream:
                stream.write(known[name])
        else:
            (folder / (prefix + name)).copy_over(folder / name, temporary)
    folder.sync()  # before the files go that the old copies name


def verify_copies(folder: Location, manifest: Manifest) -> None:
    """Check what `make_copies` has written."""
    for name in FOR_OTHER_READERS:
        if _is_wrong_copy(folder, manifest, name):
            raise CheckpointError(
                f"{(folder / name).name} is damaged or missing. Only torch's and Lightning's readers need it, and the "
                f"checkpoint itself is whole. To repair it, copy {manifest.prefix + name} to that name."
            )


def refuse_two_checkpoints(folder: Location, nearby: Location) -> None:
    """Raise if torch has saved into our folder. It leaves our manifest, which would then lead to an older checkpoint.

    `nearby` is the folder as it is being read.
    """
    if not nearby.is_folder() or not all((nearby / name).is_file() for name in (_FIRST_SHARD, MANIFEST)):
        return
    manifest = read_manifest(nearby)
    if manifest.prefix and _is_wrong_copy(folder, manifest, METADATA):
        raise CheckpointError(
            f"{folder.name} holds two checkpoints, because another program has saved into it. Nothing was loaded. To "
            f"load that program's, delete {MANIFEST} and the files whose names begin with {manifest.prefix}."
        )


def _is_wrong_copy(folder: Location, manifest: Manifest, name: str) -> bool:
    """Whether a copy differs from its original, though the save that was to write it has ended."""
    real = Location.of(os.path.realpath(folder.path)) if folder.is_local else folder
    if (real.parent / (PREFIX + manifest.prefix.removesuffix("-"))).exists():
        return False
    as_it_is_now = dataclasses.replace(manifest, folder=folder)
    with contextlib.suppress(CheckpointError, KeyError):
        as_it_is_now.verify_file(name, manifest.files[manifest.prefix + name], lambda done: None)
        return False
    return True


def withdraw(folder: Location, plain: Collection[str]) -> None:
    """Make it a folder without a checkpoint, for `tidy` to empty. Ours stays whole until its manifest goes."""
    for name in (*FOR_OTHER_READERS, MANIFEST):
        if name in plain:
            (folder / name).unlink()


def tidy(folder: Location, plain: Collection[str]) -> None:
    """Delete the files of checkpoints that are gone, and of saves that have ended without a commit.

    `plain` is what `plain_files` gave before the save.
    """
    names = folder.children()
    candidates = [name for name in names if has_token(name) or name in plain or name in _FIXED_NAMES]
    if not candidates:
        return
    live = live_tokens(folder.parent.children())
    kept = set(_FIXED_NAMES)
    if folder.is_in_object_store and folder.is_file():  # a file hides a folder of the same name
        if not live:
            kept -= plain_files(folder, names)
    else:
        try:
            kept.update(read_manifest(folder).files)
        except FileNotFoundError:
            kept.update(plain if METADATA in names else ())  # a folder of stock Lightning
    folder.delete([name for name in candidates if name not in kept and not name.startswith(live)])


def live_tokens(names: Collection[str]) -> tuple[str, ...]:
    """The tokens of the markers among these names whose saves may still be under way."""
    markers = (name for name in names if name.startswith(PREFIX) and owner_of(name) is not Owner.GONE)
    tokens = (marker.removeprefix(PREFIX) for marker in markers)
    return tuple(filter(TOKEN.fullmatch, tokens))

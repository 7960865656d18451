"""Opens a checkpoint of either form, ours or stock Lightning's."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lightning_lockstep.checkpoint.files import folder_reader, single_file
from lightning_lockstep.checkpoint.files.manifest import MANIFEST, METADATA
from lightning_lockstep.checkpoint.format import CheckpointError, Progress, no_progress
from lightning_lockstep.checkpoint.participants import alone, gather_results, together
from lightning_lockstep.checkpoint.saving import Path, wait_for_saves
from lightning_lockstep.checkpoint.storage.fetching import fetched
from lightning_lockstep.checkpoint.storage.folders import refuse_two_checkpoints
from lightning_lockstep.checkpoint.storage.holding import HeldFiles
from lightning_lockstep.checkpoint.storage.location import Location, Revision
from lightning_lockstep.checkpoint.storage.staging import recover
from lightning_lockstep.checkpoint.stored import in_memory
from lightning_lockstep.comm import Group, LockstepError, name_ranks

T = TypeVar("T")

ProgressBar = Callable[[str], contextlib.AbstractContextManager[Progress]]
"""Given a word for the work, it shows that work's progress while its block runs."""

_FINGERPRINT_BYTES = 1024
_MOST_ATTEMPTS = 50


def load_checkpoint(path: str | os.PathLike[str], *, weights_only: bool | None = None) -> dict[str, Any]:
    """Verify a checkpoint file or folder, and return it as a plain dict of whole CPU tensors. Needs no process group.

    `weights_only` is `torch.load`'s: unless it is False, the checkpoint cannot make us run code.
    """
    wait_for_saves()
    checkpoint: dict[str, Any] = use_verified(
        Location.of(path), alone(), lambda nearby, _: in_memory(read(nearby, weights_only))
    )
    return checkpoint


def open_checkpoint(path: Path, group: Group, weights_only: bool | None) -> Any:
    """Verify a checkpoint, and return it with tensors that stay on disk until they are used.

    Every rank of `group` calls it, and all raise if any finds damage.
    """
    wait_for_saves()
    return use_verified(Location.of(path), group, lambda nearby, _: read(nearby, weights_only))


def open_unverified(path: Path, weights_only: bool | None) -> Any:
    """Like `open_checkpoint`, in one process and without reading the tensors. Restore nothing from it."""
    with fetched(Location.of(path), alone()) as nearby:
        return read(nearby, weights_only)


def _no_progress_bar(doing: str) -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(no_progress)


def use_verified(
    source: Location,
    group: Group,
    use: Callable[[Location, int | None], T],
    progress_bar: ProgressBar = _no_progress_bar,
) -> T:
    """Verify a checkpoint, and give `use` its files and its format, which is None if lockstep did not write it.

    Every rank of `group` calls it. If a save gets in the way, all start again. See Note [Readers].
    """
    doing = f"Loading {source.name}"
    # Each host may see a disk in its own way, but all see the same in a store.
    is_watching = group.gather_objects(source.name).index(source.name) == group.rank or source.is_local

    def look() -> Revision | None:
        return _revision(source) if is_watching else None

    def has_changed(before: Revision | None) -> bool:
        return any(gather_results(group, doing, lambda: look() != before))

    for _ in range(_MOST_ATTEMPTS):
        before = together(group, doing, look)
        try:
            result, may_be_mixed = _attempt(source, group, use, progress_bar)
        except LockstepError:
            raise
        except Exception:  # then every rank has raised
            if not has_changed(before):
                raise
        else:
            if not (may_be_mixed and has_changed(before)):
                return result
    raise CheckpointError(
        f"{source.name} was replaced {_MOST_ATTEMPTS} times while it was read. Nothing was loaded. Load a checkpoint "
        "that no job is saving to, or save less often."
    )


def read(source: Location, weights_only: bool | None) -> Any:
    """Unpickle a verified checkpoint. Its large tensors stay on disk."""
    if source.is_folder():
        return folder_reader.read(source, weights_only)
    return single_file.read(source, weights_only)


def _attempt(
    source: Location, group: Group, use: Callable[[Location, int | None], T], progress_bar: ProgressBar
) -> tuple[T, bool]:
    """Return what `use` gives, and whether a save in the meantime could have gone unnoticed."""
    doing = f"Loading {source.name}"
    together(group, doing, lambda: _recover(source) if group.rank == 0 else None)
    with contextlib.ExitStack() as stack:
        with progress_bar("fetching") as progress:
            nearby = stack.enter_context(fetched(source, group, progress))
        _refuse_mixtures(nearby, group)
        together(group, doing, lambda: refuse_two_checkpoints(source, nearby) if group.rank == 0 else None)
        # Ranks that read the same bytes divide the checking.
        seen = gather_results(group, doing, lambda: _which_copy(nearby))
        peers = [rank for rank, theirs in enumerate(seen) if theirs == seen[group.rank]]
        with progress_bar("verifying") as progress:
            place = peers.index(group.rank)
            versions = gather_results(group, doing, lambda: _verify(nearby, progress, place, len(peers)))
        version = versions[peers[0]]
        result = together(group, doing, lambda: use(nearby, version))
    # Only our checksums tie together what was opened or fetched at several moments.
    is_whole = version is not None or (source.is_local and nearby.is_file())
    return result, not all(group.gather_objects(is_whole))


def _recover(source: Location) -> None:
    if not (source.is_in_object_store or source.exists()):
        with contextlib.suppress(PermissionError):
            recover(source.parent, source.basename)


def _revision(source: Location) -> Revision | None:
    """A value that changes when a save replaces the checkpoint."""
    return source.revision() or (source / MANIFEST).revision() or (source / METADATA).revision()


def _which_copy(source: Location) -> object:
    """A value that is equal on the ranks that read the same copy of a checkpoint."""
    return source.fs.which_copy() if isinstance(source.fs, HeldFiles) else source.path


class _Fingerprint(NamedTuple):
    name: str
    # Our checksums are at the end of a file or a manifest, and torch's at the end of its archives.
    last_bytes: bytes


def _refuse_mixtures(source: Location, group: Group) -> None:
    """Raise if ranks find different checkpoints under one name, as where one host's own disk holds an older one."""

    def fingerprint() -> _Fingerprint:
        files = (source / MANIFEST, source / METADATA) if source.is_folder() else (source,)
        file = next((file for file in files if file.is_file()), None)
        last_bytes = b"" if file is None else file.read(max(file.size() - _FINGERPRINT_BYTES, 0))
        return _Fingerprint(source.name, last_bytes)

    everyones = gather_results(group, f"Loading {source.name}", fingerprint)
    expected = everyones[0]
    ranks = [rank for rank, found in enumerate(everyones) if found.name == expected.name and found != expected]
    if ranks:
        raise CheckpointError(
            f"{expected.name} is not the same checkpoint on {name_ranks(ranks)} as on rank 0. Nothing was loaded. "
            "Copy rank 0's to every host, or use a file system that all of them share."
        )


def _verify(source: Location, progress: Progress, reader: int, readers: int) -> int | None:
    """Check a checkpoint against its checksums, and return its format, or None if lockstep did not write it.

    Several `readers` divide the work, and this one has the place `reader` among them. A single file is the first's.
    """
    if source.is_folder():
        return folder_reader.verify(source, progress, reader, readers)
    return single_file.verify(source, progress) if reader == 0 else None

"""Opens a checkpoint of either form, ours or stock Lightning's."""

import os
import socket
from typing import Any, NamedTuple

from lightning_lockstep.checkpoint.files import folder_reader, single_file
from lightning_lockstep.checkpoint.files.manifest import MANIFEST
from lightning_lockstep.checkpoint.format import CheckpointError, Progress, no_progress
from lightning_lockstep.checkpoint.participants import alone, gather_results, together
from lightning_lockstep.checkpoint.saving import Path, wait_for_saves
from lightning_lockstep.checkpoint.storage.fetching import fetched
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.staging import recover
from lightning_lockstep.checkpoint.stored import in_memory
from lightning_lockstep.comm import Group, name_ranks

_FINGERPRINT_BYTES = 1024


def load_checkpoint(path: str | os.PathLike[str], *, weights_only: bool | None = None) -> dict[str, Any]:
    """Verify a checkpoint file or folder, and return it as a plain dict of whole CPU tensors. Needs no process group.

    `weights_only` is `torch.load`'s: unless it is False, the checkpoint cannot make us run code.
    """
    checkpoint: dict[str, Any] = in_memory(open_checkpoint(path, alone(), weights_only))
    return checkpoint


def open_checkpoint(path: Path, group: Group, weights_only: bool | None) -> Any:
    """Verify a checkpoint, and return it with tensors that stay on disk until they are used.

    Every rank of `group` calls it, and all raise if any finds damage.
    """
    wait_for_saves()
    source = Location.of(path)
    doing = f"Loading {source.name}"
    together(group, doing, lambda: recover(source) if group.rank == 0 else None)
    with fetched(source, group) as nearby:
        _refuse_mixtures(nearby, group)
        # Ranks that read the same bytes divide the checking.
        seen = gather_results(group, doing, lambda: (nearby.path, _which_copy(nearby)))
        peers = [rank for rank, theirs in enumerate(seen) if theirs == seen[group.rank]]
        together(group, doing, lambda: verify(nearby, no_progress, peers.index(group.rank), len(peers)))
        return together(group, doing, lambda: read(nearby, weights_only))


def _which_copy(source: Location) -> object:
    """A value that is equal on the ranks that read the same copy of a checkpoint.

    Each host may have its own. A folder that hosts share has one inode, which spares each of them reading all of it.
    """
    if not source.is_folder():
        return socket.gethostname()
    return os.stat(source.path).st_ino if source.is_local else None


class _Fingerprint(NamedTuple):
    name: str
    # Our checksums are at the end of a file or a manifest, and torch's at the end of its archives.
    last_bytes: bytes


def _refuse_mixtures(source: Location, group: Group) -> None:
    """Raise if ranks find different checkpoints under one name, as where one host's own disk holds an older one."""

    def fingerprint() -> _Fingerprint:
        file = source / MANIFEST if source.is_folder() else source
        last_bytes = file.read(max(file.size() - _FINGERPRINT_BYTES, 0)) if file.is_file() else b""
        return _Fingerprint(source.name, last_bytes)

    everyones = gather_results(group, f"Loading {source.name}", fingerprint)
    expected = everyones[0]
    ranks = [rank for rank, found in enumerate(everyones) if found.name == expected.name and found != expected]
    if ranks:
        raise CheckpointError(
            f"{expected.name} is not the same checkpoint on {name_ranks(ranks)} as on rank 0. Nothing was loaded. "
            "Copy rank 0's to every host, or use a file system that all of them share."
        )


def verify(source: Location, progress: Progress, reader: int = 0, readers: int = 1) -> int | None:
    """Check a checkpoint against its checksums, and return its format, or None if lockstep did not write it.

    Several `readers` divide the work, and this one has the place `reader` among them. A single file is the first's.
    """
    if source.is_folder():
        return folder_reader.verify(source, progress, reader, readers)
    return single_file.verify(source, progress) if reader == 0 else None


def read(source: Location, weights_only: bool | None) -> Any:
    """Unpickle a verified checkpoint. Its large tensors stay on disk."""
    if source.is_folder():
        return folder_reader.read(source, weights_only)
    return single_file.read(source, weights_only)

"""Opens a checkpoint of either form, ours or stock Lightning's."""

import os
import socket
from typing import Any

from lightning_lockstep.checkpoint.files import folder_reader, single_file
from lightning_lockstep.checkpoint.files.manifest import MANIFEST
from lightning_lockstep.checkpoint.format import CheckpointError, Progress, no_progress
from lightning_lockstep.checkpoint.participants import agree, alone, together
from lightning_lockstep.checkpoint.saving import Path, wait_for_saves
from lightning_lockstep.checkpoint.storage.fetching import at_hand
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
    """Every rank of `group` calls it, and all raise if any finds damage. Tensors stay on disk until they are used."""
    wait_for_saves()
    source = Location.of(path)
    doing = f"Loading {source.name}"
    together(group, doing, lambda: recover(source) if group.rank == 0 else None)
    with at_hand(source, group) as near:
        _refuse_mixtures(near, group)
        # Ranks that read the same bytes share the checking.
        seen = agree(group, doing, lambda: (near.path, _which_copy(near)))
        peers = [rank for rank, theirs in enumerate(seen) if theirs == seen[group.rank]]
        together(group, doing, lambda: verify(near, no_progress, peers.index(group.rank), len(peers)))
        return together(group, doing, lambda: read(near, weights_only))


def _which_copy(source: Location) -> object:
    """Each host may have its own. A folder that hosts share has one inode, which spares each reading all of it."""
    if not source.is_folder():
        return socket.gethostname()
    return os.stat(source.path).st_ino if source.is_local else None


def _refuse_mixtures(source: Location, group: Group) -> None:
    """Where hosts have their own disks, one may hold an older checkpoint, and the ranks would load parts of each."""

    def fingerprint() -> tuple[str, bytes]:
        # Our checksums are at the end of a file or a manifest, and torch's at the end of its archives.
        file = source / MANIFEST if source.is_folder() else source
        return source.name, file.read(max(file.size() - _FINGERPRINT_BYTES, 0)) if file.is_file() else b""

    (name, expected), *others = agree(group, f"Loading {source.name}", fingerprint)
    if ranks := [rank for rank, (theirs, found) in enumerate(others, 1) if theirs == name and found != expected]:
        raise CheckpointError(
            f"{name} is not the same checkpoint on {name_ranks(ranks)} as on rank 0. Nothing was loaded. "
            "Copy rank 0's to every host, or use a file system that all of them share."
        )


def verify(source: Location, progress: Progress, share: int = 0, shares: int = 1) -> int | None:
    if source.is_folder():
        return folder_reader.verify(source, progress, share, shares)
    return single_file.verify(source, progress) if share == 0 else None


def read(source: Location, weights_only: bool | None) -> Any:
    return (folder_reader if source.is_folder() else single_file).read(source, weights_only)

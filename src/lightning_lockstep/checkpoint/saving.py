"""Saves, links and removes checkpoints, at once or in the background."""

import contextlib
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_lockstep.checkpoint.contents import SaveContents, list_contents
from lightning_lockstep.checkpoint.files import folder_writer, single_file
from lightning_lockstep.checkpoint.participants import collect_plain, on_first, together, with_star
from lightning_lockstep.checkpoint.pieces import is_dense
from lightning_lockstep.checkpoint.storage import staging, uploads
from lightning_lockstep.checkpoint.storage.background import writer
from lightning_lockstep.checkpoint.storage.choice import storage_of
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.comm import Group
from lightning_lockstep.comm.star import Star
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class SaveOptions:
    """How to save. `write`, if given, takes the whole checkpoint on rank 0, and stores it in its own way."""

    sharded: bool = False
    background: bool = False
    write: Callable[[dict[str, Any]], None] | None = None


def save(checkpoint: dict[str, Any], path: Path, bulk: Collection[str], group: Group, options: SaveOptions) -> None:
    """Save a checkpoint. Every rank of `group` calls it, and rank 0's path counts.

    `bulk` names the top-level keys that hold large tensors.
    """
    target = Location.of(group.gather_objects(os.fspath(path))[0])
    contents = list_contents(checkpoint, bulk, group, spread=options.sharded)
    job = _write_folder if options.sharded else _write_file
    if options.write is not None:
        job = partial(_hand_over, options.write)
    if options.background:
        background_group = writer.group(group)
        if group.rank != 0:
            contents.skeleton = None
        together(group, f"Taking a snapshot for {target.name}", partial(writer.snapshot, contents))
        if any(group.gather_objects(writer.error is not None)):
            writer.wait()  # an earlier save has failed, so this raises
        writer.submit(partial(job, contents, target, background_group), target.path)
    else:
        writer.wait()
        job(contents, target, group)


def reserve_snapshot(state: object, plain_fraction: float) -> None:
    """Get memory in the background for this rank's shards of `state`, and a fraction of the plain tensors."""
    tensors = {id(leaf): leaf for _, leaf in leaves(state)}.values()
    shards = sum(local_tensor(tensor).nbytes for tensor in tensors if is_sharded(tensor))
    plain = sum(tensor.nbytes for tensor in tensors if is_dense(tensor))
    writer.reserve(shards + int(plain_fraction * plain))


def after_saves(job: Callable[[], None], background: bool, creates: Path | None = None) -> None:
    """Do something on this rank's disk, once the saves so far are committed. If one of them fails, it is not done."""
    if not background:
        return job()

    def attempt() -> None:
        try:
            job()
        except Exception as error:  # only this rank would raise, and no checkpoint is at stake
            log.warning(f"Could not tidy the checkpoint folder: {error}")

    return writer.submit(attempt, None if creates is None else Location.of(creates).path)


def wait_for_saves() -> None:
    """Return when this process's background saves are on disk. If one failed, this raises, on every rank."""
    writer.wait()


def finish_saving() -> None:
    """Wait for the background saves, then end their thread and free their snapshot."""
    writer.shut_down()
    writer.wait()


def is_being_saved(path: Path) -> bool:
    return writer.is_writing(Location.of(path).path)


def is_unfinished(path: Path) -> bool:
    """Whether it is a folder in an object store that holds no checkpoint, as a killed first save leaves it."""
    target = Location.of(path)
    return target.is_in_object_store and uploads.is_unfinished(target)


def remove(path: Path) -> None:
    target = Location.of(path)
    storage_of(target).remove(target)


def link(path: Path, to: Path) -> None:
    """Make `path` a relative link, in one step. On a file system without links it becomes a copy."""
    staging.link(Location.of(path), Location.of(to))


def try_saving(folder: Path, sharded: bool, group: Group) -> None:
    """Raise on every rank now, and not after an epoch, if rank 0 cannot save in this folder."""

    def attempt() -> None:
        place = Location.of(folder)
        storage_of(place).try_saving(place, sharded)

    on_first(group, f"A trial save to the checkpoint folder {folder}", attempt)


def _write_file(contents: SaveContents, target: Location, group: Group) -> None:
    """Rank 0 writes one file, while the other ranks send it their parts."""

    def write(star: Star) -> None:
        with storage_of(target).new_file(target, contents.nbytes) as stream:
            single_file.write(stream, contents.skeleton, ((entry, entry.stream(star)) for entry in contents.entries))

    with_star(group, f"Saving {target.name}", contents.send if group.rank else write)


def _write_folder(contents: SaveContents, target: Location, group: Group) -> None:
    """Each rank writes its own shards. Rank 0 then adds the index, and commits the folder."""
    doing = f"Saving {target.name}"
    storage = storage_of(target)
    with contextlib.closing(storage.new_save(target)) if group.rank == 0 else contextlib.nullcontext() as save:

        def begin() -> str:
            assert save is not None
            save.open()
            return save.token

        def finish() -> None:
            assert save is not None
            with contextlib.closing(save):  # before the others go on
                save.commit(folder_writer.write_index(folder, prefix, contents, written))

        token = on_first(group, doing, begin)
        folder, prefix = together(group, doing, lambda: storage.place_of(target, token))
        written = collect_plain(group, doing, lambda: folder_writer.write_shards(folder, prefix, contents, group.rank))
        on_first(group, doing, finish)


def _hand_over(write: Callable[[dict[str, Any]], None], contents: SaveContents, target: Location, group: Group) -> None:
    """Gather the whole checkpoint on rank 0, and give it to `write`."""

    def gather_and_write(star: Star) -> None:
        write(contents.gather(lambda entry: entry.stream(star)))

    with_star(group, f"Saving {target.name}", contents.send if group.rank else gather_and_write)

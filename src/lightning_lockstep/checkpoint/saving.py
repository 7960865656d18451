"""Saves, links and removes checkpoints, at once or in the background."""

import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_lockstep.checkpoint.contents import SaveContents, list_contents
from lightning_lockstep.checkpoint.files import folder_writer, single_file
from lightning_lockstep.checkpoint.participants import alone, collect_plain, on_first, together, with_star
from lightning_lockstep.checkpoint.pieces import is_dense
from lightning_lockstep.checkpoint.storage import folders, saves, staging
from lightning_lockstep.checkpoint.storage.background import writer
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.comm import Group, LockstepError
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
    """Whether it is a folder that holds no checkpoint, as a killed first save or a removal may leave it."""
    return folders.lacks_checkpoint(Location.of(path))


def put_back(folder: Path) -> None:
    """Return to their paths all checkpoints in a folder that killed saves had set aside."""
    staging.recover(Location.of(folder))


def saved_at(path: Path) -> float | None:
    """When the checkpoint at a path was committed, or None if there is none."""
    return folders.committed_at(Location.of(path))


def remove(path: Path) -> None:
    saves.remove(Location.of(path))


def link(path: Path, to: Path) -> None:
    """Make `path` a relative link, in one step. Where there can be none, it becomes a copy."""
    saves.link(Location.of(path), Location.of(to))


def try_saving(folder: Path, sharded: bool, group: Group) -> None:
    """Raise on every rank now, and not after an epoch, if rank 0 cannot save in this folder."""
    on_first(
        group, f"A trial save to the checkpoint folder {folder}", lambda: saves.try_saving(Location.of(folder), sharded)
    )


def _write_file(contents: SaveContents, target: Location, group: Group) -> None:
    """Rank 0 writes one file, while the other ranks send it their parts."""

    def write(star: Star) -> None:
        with saves.new_file(target, contents.nbytes) as stream:
            single_file.write(stream, contents.skeleton, ((entry, entry.stream(star)) for entry in contents.entries))

    _save_on_first(contents, target, group, write)


def _write_folder(contents: SaveContents, target: Location, group: Group) -> None:
    """Each rank writes its own shards. Rank 0 then adds the index, and commits the folder."""
    doing = f"Saving {target.name}"
    with contextlib.closing(saves.Save(target)) if group.rank == 0 else contextlib.nullcontext() as save:

        def begin() -> saves.Place:
            assert save is not None
            return save.open_folder()

        def finish() -> None:
            assert save is not None
            with contextlib.closing(save):  # before the others go on
                save.commit(folder_writer.write_index(folder, place.prefix, contents, written))

        place = on_first(group, doing, begin)
        folder = together(group, doing, lambda: place.folder(target))
        written = collect_plain(
            group, doing, partial(folder_writer.write_shards, folder, place.prefix, contents, group.rank)
        )
        with _standing_once_done(finish) as commit:
            on_first(group, doing, commit)


def _hand_over(write: Callable[[dict[str, Any]], None], contents: SaveContents, target: Location, group: Group) -> None:
    """Gather the whole checkpoint on rank 0, and give it to `write`."""

    def gather_and_write(star: Star) -> None:
        write(contents.gather(lambda entry: entry.stream(star)))

    _save_on_first(contents, target, group, gather_and_write)


def _save_on_first(contents: SaveContents, target: Location, group: Group, write: Callable[[Star], None]) -> None:
    """Run `write` on rank 0. If that has all the data, it needs no other rank, and none can cost it the save."""
    doing = f"Saving {target.name}"
    with _standing_once_done(write) as commit:
        if contents.are_all_on_first:
            on_first(group, doing, lambda: with_star(alone(), doing, commit))
        else:
            with_star(group, doing, contents.send if group.rank else commit)


@contextlib.contextmanager
def _standing_once_done(commit: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """A save that rank 0 has committed has not failed, even if a rank is lost before all have heard of it.

    So the links to it are still made. The job's failure is raised at its next collective call.
    """
    is_done = False

    def commit_and_note(*args: object) -> None:
        nonlocal is_done
        commit(*args)
        is_done = True

    try:
        yield commit_and_note
    except LockstepError:
        if not is_done:
            raise

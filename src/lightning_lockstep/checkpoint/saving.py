"""Saves, links and removes checkpoints, at once or in the background."""

import contextlib
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from lightning_lockstep.checkpoint.files import folder_writer, single_file
from lightning_lockstep.checkpoint.participants import agree, together
from lightning_lockstep.checkpoint.pieces import is_dense
from lightning_lockstep.checkpoint.plan import Plan, make_plan
from lightning_lockstep.checkpoint.storage import staging
from lightning_lockstep.checkpoint.storage.background import writer
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.tree import leaves
from lightning_lockstep.comm import Group
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class SaveOptions:
    """`write`, if given, takes the whole checkpoint on rank 0, and stores it in its own way."""

    sharded: bool = False
    background: bool = False
    write: Callable[[dict[str, Any]], None] | None = None


def save(checkpoint: dict[str, Any], path: Path, bulk: Collection[str], group: Group, options: SaveOptions) -> None:
    """Every rank of `group` calls it, and rank 0's path counts. `bulk` names the keys that hold large tensors."""
    target = Location.of(group.gather_objects(os.fspath(path))[0])
    plan = make_plan(checkpoint, bulk, group, spread=options.sharded)
    job = _write_folder if options.sharded else _write_file
    if options.write is not None:
        job = partial(_hand_over, options.write)
    if options.background:
        background_group = writer.group(group)
        plan.skeleton = plan.skeleton if group.rank == 0 else None
        together(group, f"Taking a snapshot for {target.name}", partial(writer.snapshot, plan))
        if any(group.gather_objects(writer.error is not None)):
            writer.wait()
        writer.submit(partial(job, plan, target, background_group), target.path)
    else:
        writer.wait()
        job(plan, target, group)


def reserve_snapshot(state: Any, plain_share: float) -> None:
    """Get memory in the background for this rank's shards of `state`, and its share of the plain tensors."""
    tensors = {id(leaf): leaf for _, leaf in leaves(state)}.values()
    shards = sum(local_tensor(tensor).nbytes for tensor in tensors if isinstance(tensor, DTensor))
    writer.reserve(shards + int(plain_share * sum(tensor.nbytes for tensor in tensors if is_dense(tensor))))


def after_saves(job: Callable[[], None], background: bool, creates: Path | None = None) -> None:
    """Do something on this rank's disk, once the saves so far are committed. If one of them fails, it is not done."""
    if not background:
        return job()

    def attempt() -> None:
        try:
            job()
        except OSError as error:  # only this rank would raise, and no checkpoint is at stake
            log.warning(f"Could not tidy the checkpoint folder: {error}")

    return writer.submit(attempt, None if creates is None else Location.of(creates).path)


def wait_for_saves() -> None:
    """Return when this process's background saves are on disk. If one failed, this raises, on every rank."""
    writer.wait()


def finish_saving() -> None:
    """Wait, and leave no thread and no snapshot."""
    writer.rest()
    writer.wait()


def is_being_saved(path: Path) -> bool:
    return writer.is_writing(Location.of(path).path)


def remove(path: Path) -> None:
    staging.remove(Location.of(path))


def link(path: Path, to: Path) -> None:
    """Make `path` a relative link, in one step. On a file system without links it becomes a copy."""
    place, target = Location.of(path), Location.of(to)
    with staging.replacing(place) as new:
        if place.is_local:
            with contextlib.suppress(OSError):
                os.symlink(os.path.relpath(target.path, place.parent.path), new.path)
        if not new.exists():
            target.fs.copy(target.path, new.path, recursive=target.is_folder())


def _write_file(plan: Plan, target: Location, group: Group) -> None:
    tensors = [(entry, plan.stream(entry, group)) for entry in plan.entries]

    def write() -> None:
        try:
            if group.rank == 0:
                with staging.replacing(target) as new, new.create() as stream:
                    single_file.write(stream, plan.skeleton, tensors)
        finally:
            # Whatever became of the file, the other ranks are still sending.
            for _, runs in tensors:
                for _ in runs:
                    pass

    agree(group, f"Saving {target.name}", write)


def _write_folder(plan: Plan, target: Location, group: Group) -> None:
    doing, stage = f"Saving {target.name}", staging.Staging(target)

    def finish() -> None:
        if group.rank == 0:
            folder_writer.write_index(folder, plan, written)
            stage.commit()
            stage.close()

    try:
        token = agree(group, doing, lambda: staging.prepare(stage) if group.rank == 0 else "")[0]
        folder = staging.staged(target, token)
        written = agree(group, doing, lambda: folder_writer.write_shards(folder, plan, group.rank))
        agree(group, doing, finish)
    finally:
        if group.rank == 0:
            stage.close()


def _hand_over(write: Callable[[dict[str, Any]], None], plan: Plan, target: Location, group: Group) -> None:
    checkpoint = plan.gather(group)
    agree(group, f"Saving {target.name}", lambda: write(checkpoint) if group.rank == 0 else None)

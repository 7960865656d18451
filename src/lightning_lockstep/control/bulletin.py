"""Notes from rank 0 to each of the others, through torch's store. Unlike at a sync point, rank 0 never waits."""

import logging
import pickle
import time
from collections.abc import Sequence
from typing import Any

from lightning_lockstep.comm import World
from lightning_lockstep.comm.health import LinkError

log = logging.getLogger(__name__)

_PART_BYTES = 2**22  # the store takes 8 MiB a value
_LONGEST_PAUSE = 0.05


def post(world: World, topic: str, notes: Sequence[Any]) -> None:
    """On rank 0, with a note for each rank."""
    keys, values = [], []
    for rank, note in enumerate(notes[1:], 1):
        data = pickle.dumps(note)
        for start in reversed(range(0, len(data) + 1, _PART_BYTES)):  # a reader waits for the first part
            keys.append(f"{topic}/{rank}/{start // _PART_BYTES}")
            values.append(data[start : start + _PART_BYTES])
    world.bulletin.multi_set(keys, values)


def take(world: World, topic: str, warn_after: float, what: str) -> Any:
    """On any other rank, once. The store's own wait would be deaf to a failure."""
    store, key, began = world.bulletin, f"{topic}/{world.rank}", time.monotonic()
    while not store.check([f"{key}/0"]):
        world.health.check()
        if (waited := time.monotonic() - began) > world.timeout.total_seconds():
            raise world.health.link_error(LinkError(f"The timeout ran out while waiting for {what}", timed_out=True))
        if waited > warn_after:
            log.warning(f"Rank {world.rank} has waited {waited:.0f} s for {what}")
            warn_after *= 2
        time.sleep(min(waited / 4, _LONGEST_PAUSE))
    parts: list[bytes] = []
    while not parts or len(parts[-1]) == _PART_BYTES:
        parts.append(store.get(part := f"{key}/{len(parts)}"))
        store.delete_key(part)
    return pickle.loads(b"".join(parts))


def discard(world: World, topic: str) -> None:
    """A note that this rank does not need any more, if it has come."""
    if world.bulletin.check([f"{topic}/{world.rank}/0"]):
        take(world, topic, float("inf"), "")

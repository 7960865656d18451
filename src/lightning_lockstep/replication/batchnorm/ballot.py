"""Finds out whether all ranks come to a call, where the others may be anywhere: in a collective, asleep, or gone.

A check would wait for them for good. So the ranks count themselves in torch's store, and wait for a limited time.
The first verdict that any of them writes there holds for all.
"""

import enum
import time

import torch.distributed as dist

from lightning_lockstep.comm import World

PATIENCE_SECONDS = 5.0
_LONGEST_PAUSE = 0.02


class Verdict(enum.Enum):
    TOGETHER = b"together"
    ALONE = b"alone"
    # This rank is the last of all to come, but another has gone on alone by now.
    TOO_LATE = b"too late"


def hold_ballot(world: World, topic: str, ranks: int, place: str, is_hopeful: bool) -> Verdict:
    """Wait for `ranks` ranks to come with the same `topic`, which serves once.

    A rank that has been alone at this `place` before is not hopeful. It waits only if others were too late there.
    """
    store = world.bulletin.store
    verdict = f"ballot/{topic}/verdict"
    was_late = f"ballot/late at {place}"
    try:
        if store.add(f"ballot/{topic}/count", 1) == ranks:
            if store.compare_set(verdict, "", Verdict.TOGETHER.value.decode()) == Verdict.TOGETHER.value:
                return Verdict.TOGETHER
            store.set(was_late, "yes")
            return Verdict.TOO_LATE
        patience = PATIENCE_SECONDS if is_hopeful or store.check([was_late]) else 0.0
        began = time.monotonic()
        while (waited := time.monotonic() - began) < patience and not store.check([verdict]):
            world.health.check()
            time.sleep(min(waited / 4, _LONGEST_PAUSE))
        return Verdict(store.compare_set(verdict, "", Verdict.ALONE.value.decode()))
    except dist.DistError:  # the rank that had the store has ended
        return Verdict.ALONE

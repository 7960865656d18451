"""Removes the keys that a finished run's connections have left in torch's store."""

import contextlib
import re
from collections.abc import Iterator

from lightning_lockstep.comm.world import World

# As `World` names the part of the store that one connection has to itself.
_OF_A_CONNECTION = re.compile(r"lockstep/[0-9a-f]{24}/")


@contextlib.contextmanager
def removing_keys_of(last: World) -> Iterator[None]:
    """Have rank 0 note the keys that there are now, and delete them unless the block raises.

    The block must begin with a sync point, so that no rank has set a key of the next run yet, and end by closing
    `last`, so that none needs the old ones.
    """
    store = last.process_group.get_group_store()
    keys = []
    if last.rank == 0 and last.health.is_sound:
        with contextlib.suppress(RuntimeError):  # a store of the user's own need not list its keys
            keys = list(filter(_OF_A_CONNECTION.match, store.list_keys()))
    yield
    for key in keys:
        store.delete_key(key)

"""Counts what a rank cannot catch up with: edits of the shards, and collectives that were not made through us.

See Note [Catching up].
"""

import weakref
from typing import Protocol

from lightning_lockstep.comm import World


class Sharded(Protocol):
    def count_new_writes(self) -> int:
        """Count the writes to its shards since the last call, also those that bypass our tensors, as by `to_local`."""


class SideEffects:
    def __init__(self) -> None:
        self.models: weakref.WeakSet[Sharded] = weakref.WeakSet()
        # The count at the last moment when no rank can have been away on a lone pass.
        self.baseline = 0
        self._edits = 0

    def note_edit(self) -> None:
        self._edits += 1

    def count(self, world: World) -> int:
        """Count all that this rank has had. It walks all sharded parameters, so it is too slow for every call."""
        self._edits += sum(model.count_new_writes() for model in self.models)
        return self._edits + world.count_foreign_collectives()

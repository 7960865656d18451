"""Counts the edits of sharded tensors, after which whatever was gathered from them is stale.

A view of a shard, or an optimizer's state, does not know its model. So one clock serves all sharded tensors.
"""

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.living import living_models


class EditClock:
    def __init__(self) -> None:
        self.count = 0
        # The *common* edits: those that may have changed weights, and that every rank is sure to have counted.
        self.common_count = 0

    def note_edit(self, is_common: bool = True) -> None:
        """Count an edit that has been made, or that needs to wait for nothing."""
        self.count += 1
        if is_common:
            self.common_count += 1
        if ParallelContext.latest is not None:
            ParallelContext.latest.control.note_edit(is_common)

    def before_edit(self, is_common: bool = True) -> None:
        """Count an edit. It waits for the gathers that a stream has begun ahead."""
        self.note_edit(is_common)
        for model in living_models:
            model.streams.wait_for_gathers()


edits = EditClock()

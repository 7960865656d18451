"""Runs a batch whose rows do not divide among the ranks, in training and in evaluation. See Note [Padding]."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.padding import Share
from lightning_lockstep.evaluation.direct_calls import UnevenShapes
from lightning_lockstep.evaluation.gathers import PADDED_FOR_GATHER
from lightning_lockstep.evaluation.spare import metric_updates_undone

PADDED_FOR_STEP = (
    "a loader's rows do not divide among the {} ranks, and its last batch must keep its size: for drop_last, for a "
    "loader that it is paired with, or for a step that takes dataloader_iter. So a few rows count twice. Use a number "
    "of rows that divides."
)


class Settled(NamedTuple):
    """What this rank runs in a step."""

    batches: list[Any]  # one of each loader
    is_uneven: bool = False
    has_spare_ranks: bool = False
    is_spare: bool = False


def is_exact(context: ParallelContext, is_training: bool) -> bool:
    """Whether the safeguards ask for batches without padding. In training those need their weights."""
    on = context.safeguards
    return on.exact_training and on.weigh_losses if is_training else on.exact_evaluation


class UnevenBatches:
    def __init__(self, context: ParallelContext, shapes: UnevenShapes) -> None:
        self._context = context
        self.shapes = shapes

    def settle(self, shares: Sequence[Share | None], batches: list[Any], index: int, is_training: bool) -> Settled:
        """Give a step's batches their padding back, if it cannot do without. All ranks decide alike."""
        ranks = self._context.dims.batch.size
        unpads = is_exact(self._context, is_training)
        gathers = self.shapes.needs_one_shape(is_training)
        parts = []
        for share, batch in zip(shares, batches, strict=True):
            if share is not None and batch is not None:
                share.keeps_padding |= gathers
                parts.append(share.part_at(index))
            else:
                parts.append(None)
        if not any(parts):
            return Settled(batches)

        present = [part for part, batch in zip(parts, batches, strict=True) if batch is not None]
        have_same_ranks = len({part.ranks_with_rows if part else ranks for part in present}) == 1
        settled = Settled(list(batches))
        for place, (share, part) in enumerate(zip(shares, parts, strict=True)):
            if share is None or part is None:
                continue
            has_spare_ranks = part.ranks_with_rows < ranks
            if part.padded and unpads and not share.keeps_padding and (have_same_ranks or not has_spare_ranks):
                settled = Settled(settled.batches, True, has_spare_ranks, part.is_spare)
                continue
            if part.padded:
                settled.batches[place] = part.padded(batches[place])
            if unpads:
                self._context.notice("repeated_rows", PADDED_FOR_GATHER if gathers else PADDED_FOR_STEP.format(ranks))
        if settled.is_spare:
            self.shapes.note_spare(is_training)
        return settled

    @contextlib.contextmanager
    def running(self, settled: Settled, is_training: bool) -> Iterator[None]:
        """For an uneven batch, on each rank that runs it."""
        current = self._context.current_batch
        self.shapes.begin(is_training)
        with contextlib.ExitStack() as stack:
            if is_training:
                stack.enter_context(self.shapes.in_training_step())
            if settled.is_spare:
                self.shapes.note_spare(is_training)
                stack.enter_context(metric_updates_undone())
                stack.callback(setattr, current, "is_spare", False)
                current.is_spare = True
            yield

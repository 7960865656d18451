"""What a rank has run since its last backward pass. The ranks compare it as the next one begins."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_lockstep.comm import LockstepError


class ForwardReport(NamedTuple):
    # The numbers of the sharded models that it has run with gradients.
    models: set[int]
    # The batches that it has run one on, and then left for the next without a backward pass.
    batches_left: int


class ForwardPasses:
    """Keeps this rank's `ForwardReport`."""

    def __init__(self) -> None:
        self._models: set[int] = set()
        self._batches_left = 0
        self._batch = 0
        self._batch_without_backward: int | None = None

    def note_batch(self) -> None:
        self._batch += 1

    def note_forward(self, model: int) -> None:
        """Note that the sharded model of this number is running with gradients."""
        self._models.add(model)
        if self._batch_without_backward not in (None, self._batch):
            self._batches_left += 1
        self._batch_without_backward = self._batch

    def note_backward(self) -> None:
        self._batch_without_backward = None

    def take_report(self) -> ForwardReport:
        report = ForwardReport(self._models, self._batches_left)
        self._models = set()
        self._batches_left = 0
        return report


def unevenly_run(reports: Sequence[ForwardReport]) -> set[int]:
    """The models that only some ranks have run."""
    models = [report.models for report in reports]
    return set.union(*models) - set.intersection(*models)


def refuse_dropped_batches(reports: Sequence[ForwardReport]) -> None:
    """Raise if a rank has gone on to its next batch alone. It would stay ahead, and run out of batches first."""
    counts = [report.batches_left for report in reports]
    if len(set(counts)) > 1:
        raise LockstepError(
            f"Rank {counts.index(max(counts))} went on to its next batch without a backward pass, and rank "
            f"{counts.index(min(counts))} did not. To skip a batch, skip it on every rank: decide with "
            "fabric.strategy.reduce_boolean_decision. If that pass was not for training, run it under torch.no_grad()."
        )

"""Keeps Lightning's prediction writers from writing a batch once for each of the ranks that share it."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.contract import Namespace


def leave_predictions_to_partner(trainer: Any, namespace: Namespace, patches: Patches) -> None:
    """Make the writers see this rank as one without batches. The end of the epoch stays, as it may have collectives."""
    writer_class = namespace.find("callbacks:BasePredictionWriter")
    for callback in trainer.callbacks:
        if isinstance(callback, writer_class):
            patches.set(callback, "write_on_batch_end", lambda *args, **kwargs: None)
            patches.wrap(callback, "write_on_epoch_end", _write_no_batches)


def _write_no_batches(
    write: Callable[..., None], trainer: object, module: object, predictions: object, batch_indices: Sequence[object]
) -> None:
    """Lightning passes a list of batches for each loader. The predictions of a single loader are that list itself."""
    no_predictions: list[list[object]] = [] if len(batch_indices) == 1 else [[] for _ in batch_indices]
    write(trainer, module, no_predictions, [[] for _ in batch_indices])

"""All ranks' predictions, once each and in the data set's order."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from lightning_lockstep.context import ParallelContext


def gather_predictions(batches: Sequence[object] | None) -> list[Any]:
    """Turn what `Trainer.predict` returned for one data loader into one prediction a sample, on every rank.

    A batch is a tensor, array or list with one entry a sample, or a dict or tuple of such. The order is the data set's
    if the samples were dealt out in turn, as the Trainer deals those of a map-style data set.
    """

    def split() -> list[Any]:
        return [sample for batch in batches or () for sample in _samples(batch)]

    if not dist.is_initialized():
        return split()
    context = ParallelContext.current()
    mine = context.control.together("gather_predictions", split)
    shares = context.gather(context.dims.batch, "gather_predictions", mine)
    missing = object()
    return [sample for row in zip_longest(*shares, fillvalue=missing) for sample in row if sample is not missing]


def _samples(batch: Any) -> list[Any]:
    """Split one batch of predictions into an entry for each sample."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, fields, strict=True)) for fields in _samples(tuple(batch.values()))]
    if isinstance(batch, tuple):
        fields = [_samples(field) for field in batch]
        if len({len(field) for field in fields}) > 1:
            raise ValueError("The fields of a prediction differ in length. Return one entry a sample in each.")
        return list(zip(*fields, strict=True))
    if isinstance(batch, list):
        return batch
    if getattr(batch, "ndim", 0) > 0:
        # A row alone would be pickled with the storage of its whole batch.
        return [row.clone() if hasattr(row, "clone") else row for row in batch]
    raise TypeError(
        f"Cannot split a {type(batch).__name__} without a batch dimension into samples. "
        "Return a tensor, array or list with one entry a sample from predict_step, or a dict or tuple of such."
    )

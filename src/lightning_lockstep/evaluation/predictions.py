"""All ranks' predictions, once each and in the data set's order."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import parcels
from lightning_lockstep.context import ParallelContext


def gather_predictions(batches: Sequence[object] | None) -> list[Any]:
    """Turn what `Trainer.predict` returned for one data loader into one prediction a sample, on every rank.

    A batch is a tensor, array or list with one entry a sample, or a dict or tuple of such. The order is the data set's
    if the samples were dealt out in turn, as the Trainer deals those of a map-style data set.
    """
    if not dist.is_initialized():
        return _all_samples(_checked(batches))
    context = ParallelContext.current()
    mine = context.control.together("gather_predictions", lambda: _checked(batches))
    everyones = parcels.gather(context, context.dims.batch, "gather_predictions", mine, any_object=True)
    shares = map(_all_samples, everyones)
    missing = object()
    return [sample for row in zip_longest(*shares, fillvalue=missing) for sample in row if sample is not missing]


def _checked(batches: Sequence[object] | None) -> list[Any]:
    """The batches in Python's own containers. It raises unless each can be split into samples."""
    return [_normalised(batch)[0] for batch in batches or ()]


def _normalised(batch: Any) -> tuple[Any, int]:
    """One batch in Python's own containers, and its number of samples."""
    if isinstance(batch, Mapping):
        values, length = _normalised(tuple(batch.values()))
        return dict(zip(batch, values, strict=True)), length
    if isinstance(batch, tuple):
        fields = [_normalised(field) for field in batch]
        lengths = {length for _, length in fields}
        if len(lengths) > 1:
            raise ValueError("The fields of a prediction differ in length. Return one entry a sample in each.")
        return tuple(field for field, _ in fields), max(lengths, default=0)
    if isinstance(batch, list):
        return list(batch), len(batch)
    if isinstance(batch, Tensor) and batch.ndim > 0 and not batch.is_contiguous():
        return batch.clone(), len(batch)  # a view would be pickled with all of its storage
    if getattr(batch, "ndim", 0) > 0:
        return batch, len(batch)
    raise TypeError(
        f"Cannot split a {type(batch).__name__} without a batch dimension into samples. "
        "Return a tensor, array or list with one entry a sample from predict_step, or a dict or tuple of such."
    )


def _all_samples(batches: list[Any]) -> list[Any]:
    return [sample for batch in batches for sample in _samples(batch)]


def _samples(batch: Any) -> list[Any]:
    """Split one normalised batch into an entry for each sample."""
    if isinstance(batch, dict):
        return [dict(zip(batch, fields, strict=True)) for fields in _samples(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(_samples, batch), strict=True))
    if isinstance(batch, list):
        return batch
    # A row alone would be saved with the storage of its whole batch.
    return [row.clone() if hasattr(row, "clone") else row for row in batch]

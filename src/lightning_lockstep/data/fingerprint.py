"""Tells whether two ranks have the same data set, without loading a sample of it."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from lightning_lockstep.data.order import length_of

_ROWS = 32
_VALUES_A_ROW = 8


def fingerprint(dataset: object, sampler: object) -> bytes:
    """Hash a data set's length, a few rows of each of its tables, and a few of the sampler's weights.

    A table is what it keeps for each sample, such as indices, names or labels.
    """
    tables = [*_tables(dataset), getattr(sampler, "weights", None)]
    rows = [[_summary(row) for row in _some_rows(table)] for table in tables if _is_table(table)]
    return hashlib.blake2b(repr((length_of(dataset), rows)).encode(), digest_size=8).digest()


def _tables(dataset: object) -> Iterator[object]:
    """Yield the tables of a data set, and those of the data sets inside it."""
    if isinstance(dataset, Subset):
        yield dataset.indices
        yield from _tables(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets[:_ROWS]:
            yield from _tables(part)
    elif isinstance(dataset, TensorDataset):
        yield from dataset.tensors
    elif _is_table(dataset):
        yield dataset
    else:
        for value in getattr(dataset, "__dict__", {}).values():
            if isinstance(value, Subset | ConcatDataset | TensorDataset):
                yield from _tables(value)
            elif isinstance(dataset, Dataset) and _is_table(value) and len(value) == length_of(dataset):
                yield value


def _is_table(value: object) -> bool:
    return isinstance(value, list | tuple | range | dict) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _some_rows(table: Any) -> list[object]:
    """Take rows at even distances. A dict's rows are its keys."""
    if isinstance(table, dict):
        table = sorted(map(str, table))
    return [table[index] for index in range(0, len(table), max(1, len(table) // _ROWS))]


def _summary(row: object) -> object:
    """Reduce a row to a few values that are the same on every machine."""
    if isinstance(row, Tensor | np.ndarray | np.generic):
        is_plain = not isinstance(row, Tensor) or not (row.is_sparse or row.is_nested or row.is_meta)
        return list(map(_summary, row.reshape(-1)[:_VALUES_A_ROW].tolist())) if is_plain else None
    if isinstance(row, list | tuple):
        return list(map(_summary, row[:_VALUES_A_ROW]))
    if isinstance(row, str | os.PathLike):
        return os.path.basename(row)  # each node may keep the files in another folder
    if isinstance(row, float):
        return f"{row:.3g}"  # other machines may round otherwise
    return row if isinstance(row, int) else None

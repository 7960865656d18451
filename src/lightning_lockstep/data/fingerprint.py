"""Tells whether two ranks have the same data set, without loading a sample of it."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from lightning_lockstep.data.order import length_of

_ROWS, _VALUES_A_ROW = 32, 8


def fingerprint(dataset: object, sampler: object) -> bytes:
    """Of a few rows of each table that the data set keeps, such as indices, names or labels, and of their weights."""
    tables = [*_tables(dataset), getattr(sampler, "weights", None)]
    rows = [[_summary(row) for row in _some_rows(table)] for table in tables if _is_table(table)]
    return hashlib.blake2b(repr((length_of(dataset), rows)).encode(), digest_size=8).digest()


def _tables(dataset: object) -> Iterator[Any]:
    if isinstance(dataset, Subset):
        yield from (dataset.indices, *_tables(dataset.dataset))
    elif isinstance(dataset, ConcatDataset):
        yield from (table for part in dataset.datasets[:_ROWS] for table in _tables(part))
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


def _some_rows(table: Any) -> list[Any]:
    table = sorted(map(str, table)) if isinstance(table, dict) else table
    return [table[index] for index in range(0, len(table), max(1, len(table) // _ROWS))]


def _summary(row: object) -> object:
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

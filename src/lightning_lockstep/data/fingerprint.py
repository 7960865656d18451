"""Digests by which ranks tell whether they have the same data."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_lockstep.data.order import length_of

ROWS = 32
_VALUES_A_ROW = 8
_HASHED_VALUES = 2**16
_DEEPEST = 6
_MOST_PARTS = 256
_CACHE = re.compile(r"cache|memo", re.IGNORECASE)


def digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


def parts_of(dataset: object, depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield a data set and those inside it, such as a `Subset`'s or a wrapper's."""
    yield dataset
    if depth == 0 or _is_table(dataset):
        return
    if isinstance(dataset, Subset):
        inner = [dataset.dataset]
    elif isinstance(dataset, ConcatDataset):
        inner = dataset.datasets
    else:
        values = list(getattr(dataset, "__dict__", {}).values())
        for value in list(values):
            if isinstance(value, list | tuple | dict) and len(value) <= ROWS:
                values += value.values() if isinstance(value, dict) else value
        inner = [value for value in values if _is_data_set(value) and value is not dataset]
    for part in inner:
        yield from parts_of(part, depth - 1)


def tables_of(dataset: object) -> list[Any]:
    """What a data set and those inside it keep for each sample, such as indices, names or labels."""
    tables: list[Any] = []
    for part in itertools.islice(parts_of(dataset), _MOST_PARTS):
        if isinstance(part, TensorDataset):
            tables += part.tensors
        elif isinstance(part, Subset):
            tables.append(part.indices)
        elif _is_table(part):
            tables.append(part)
        else:
            for name, value in getattr(part, "__dict__", {}).items():
                if hasattr(value, "iloc") and len(value) == _rows_of(part):  # of pandas
                    tables.append(value.iloc[:: len(value) // ROWS + 1].to_numpy().tolist())
                elif name == "_fingerprint":  # a Hugging Face data set's own
                    tables.append([value])
                elif _is_table(value) and len(value) == _rows_of(part) and not _CACHE.search(name):
                    tables.append(value)
    return list({id(table): table for table in tables}.values())


def digest_of_table(table: object) -> bytes:
    """Hash a few values of a few rows."""
    return digest([summary(row) for row in some_rows(table)] if _is_table(table) else None)


def some_rows(table: Any) -> list[Any]:
    """Take rows at even distances. A dict's rows are its keys."""
    if isinstance(table, dict):
        table = sorted(map(str, table))
    return [table[index] for index in range(0, len(table), max(1, len(table) // ROWS))]


def summary(row: object) -> object:
    """Reduce a row to a few values that are the same on every machine."""
    if isinstance(row, Tensor | np.ndarray | np.generic):
        if isinstance(row, Tensor) and not _is_dense(row):
            return None
        values = row.reshape(-1)
        return list(map(summary, values[:: len(values) // _VALUES_A_ROW + 1].tolist()))
    if isinstance(row, Mapping):
        row = [row[key] for key in sorted(row, key=str)]
    if isinstance(row, list | tuple):
        return list(map(summary, row[:_VALUES_A_ROW]))
    if isinstance(row, str | os.PathLike):
        return os.path.basename(row)  # each node may keep the files in another folder
    if isinstance(row, float):
        return f"{row:.3g}"  # other machines may round otherwise
    return row if isinstance(row, int) else None


def digest_of_batch(batch: object) -> bytes | None:
    """Hash a batch's contents. None if it has none that we can see, as a counter has none."""
    contents = list(_contents(batch, _DEEPEST))
    return digest(contents) if contents else None


def _contents(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, np.ndarray) or (isinstance(value, Tensor) and _is_dense(value)):
        values = value.reshape(-1)
        yield values[:: len(values) // _HASHED_VALUES + 1].tolist()
    elif isinstance(value, int | float):
        if depth < _DEEPEST:
            yield value
    elif depth > 0 and not isinstance(value, Tensor | nn.Module | type):
        fields = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        for field in fields.values() if isinstance(fields, Mapping) else fields:
            yield from _contents(field, depth - 1)


def _rows_of(part: object) -> int | None:
    try:
        return length_of(part)
    except Exception:  # as of a file that only the workers open
        return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _is_data_set(value: object) -> bool:
    kind = type(value)
    is_other = _is_table(value) or isinstance(value, Tensor | np.ndarray | Mapping | nn.Module) or hasattr(kind, "iloc")
    return not is_other and hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and hasattr(value, "__dict__")


def _is_table(value: object) -> bool:
    return isinstance(value, list | tuple | range | dict) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)

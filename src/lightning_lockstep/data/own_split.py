"""Looks for signs that a loader which we cannot split does so itself."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest, summary
from lightning_lockstep.trees import search

_RANK = re.compile(r"rank|shard|process_index", re.IGNORECASE)
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_MOST_OBJECTS = 2000
_MOST_ROWS = 4096


def shows_own_split(loader: object, context: ParallelContext) -> bool:
    """For a loader that gives the ranks different batches. Every rank calls it.

    torch leaves it to an `IterableDataset` to split itself, so that is taken at its word.
    """
    if isinstance(loader, DataLoader):
        return True
    parts = list(_reachable(loader))
    mine = (any(map(_knows_ranks, parts)), _stored_rows(parts) if context.dims.batch.rank < 2 else set())
    everyones = context.gather(context.dims.batch, "looking for a loader's own split", mine)
    (_, first), (_, second), *_ = everyones
    avoid_each_other = bool(first and second) and 2 * len(first & second) < min(len(first), len(second))
    return avoid_each_other or any(knows for knows, _ in everyones)


def _reachable(loader: object) -> Iterator[object]:
    """Yield the loader and the objects that it holds, the nearest first."""
    queue = [loader]
    seen = {id(loader)}
    for part in queue:
        yield part
        for value in _fields(part).values():
            is_plain = isinstance(value, Tensor | nn.Module | type | str | int | float) or inspect.ismodule(value)
            is_framework = type(value).__module__.startswith(("lightning", "pytorch_lightning"))
            if id(value) not in seen and len(queue) < _MOST_OBJECTS and not (is_plain or is_framework):
                seen.add(id(value))
                queue.append(value)


def _fields(part: Any) -> Mapping[Any, object]:
    if inspect.isgenerator(part):
        return inspect.getgeneratorlocals(part)
    if type(part) in _ITERATORS:
        return dict(enumerate(part.__reduce__()[1]))
    if isinstance(part, list | tuple):
        return dict(enumerate(part[:8]))
    return part if type(part) is dict and len(part) <= 64 else getattr(part, "__dict__", {})


def _knows_ranks(part: Any) -> bool:
    if isinstance(part, DistributedSampler | IterableDataset):
        return True
    names = [name for name, value in _fields(part).items() if isinstance(name, str) and type(value) is int]
    function = part if inspect.isfunction(part) else getattr(type(part), "__iter__", None)
    code = part.gi_code if inspect.isgenerator(part) else getattr(function, "__code__", None)
    if code is not None:
        names += (*code.co_names, *code.co_freevars)
    return any(map(_RANK.search, names))


def _stored_rows(parts: list[object]) -> set[bytes]:
    """Digests of the first rows of the largest store of tensors that a loader is or holds."""
    stores: list[list[Tensor]] = []
    for part in parts:
        stores += [[value] for value in (part, *_fields(part).values()) if isinstance(value, Tensor) and value.ndim]
        if isinstance(part, list | tuple):
            firsts = (next(search(batch, Tensor, depth=3), None) for batch in part[:_MOST_ROWS])
            stores.append([tensor for tensor in firsts if tensor is not None and tensor.ndim])
    largest = max(stores, key=lambda store: sum(map(len, store)), default=[])
    rows = (row for tensor in largest for row in tensor[:_MOST_ROWS])
    return {digest(summary(row)) for row in itertools.islice(rows, _MOST_ROWS)}

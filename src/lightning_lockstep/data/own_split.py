"""Looks for signs that a loader which we cannot split does so itself."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest, summary
from lightning_lockstep.trees import search

_RANK = re.compile(r"rank|shard|process_index", re.IGNORECASE)
_MOST_OBJECTS = 2000
_MOST_ROWS = 4096


def shows_own_split(loader: object, context: ParallelContext) -> bool:
    """For a loader that gives the ranks different batches. Every rank calls it.

    torch leaves it to an `IterableDataset` to split itself, so that is taken at its word.
    """
    if isinstance(loader, DataLoader):
        return True
    parts = list(_reachable(loader))
    mine = (any(map(_knows_ranks, parts)), _stored_rows(loader) if context.dims.batch.rank < 2 else set())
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


def _stored_rows(loader: object) -> set[bytes]:
    """Digests of the rows of the batches that the loader is, or holds, as a list or a tensor."""
    rows: set[bytes] = set()
    for value in (loader, *_fields(loader).values()):
        if isinstance(value, list | tuple | Tensor) and not rows:
            for batch in value if not isinstance(value, Tensor) else [value]:
                tensor = next((each for each in search(batch, Tensor, depth=3) if each.ndim), ())
                rows.update(digest(summary(row)) for row in tensor[: _MOST_ROWS - len(rows)])
                if len(rows) >= _MOST_ROWS:
                    break
    return rows

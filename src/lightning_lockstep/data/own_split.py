"""Looks for signs that a loader which we cannot split does so itself."""

import contextlib
import functools
import inspect
import io
import itertools
import os
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep import parcels
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest, some_rows, summary
from lightning_lockstep.trees import search

_RANK = re.compile(r"rank|shard|process_index", re.IGNORECASE)
_RANK_OR_SIZE = re.compile(rf"{_RANK.pattern}|world|replica|num_processes|procid|distributed", re.IGNORECASE)
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
# Their functions are not followed: they know of ranks, and split no stream unless its own code says so.
_LIBRARIES = {"torch", "numpy", "lightning", "lightning_fabric", "pytorch_lightning", *sys.stdlib_module_names}
_MOST_OBJECTS = 2000
_MOST_FIELDS = 64
_MOST_ROWS = 4096


def shows_own_split(loader: object, context: ParallelContext) -> bool:
    """For a loader that gives the ranks different batches. Every rank calls it."""
    if isinstance(loader, DataLoader):
        return _stream_may_split(loader, context)
    parts = list(_reachable(loader, _fields))
    mine = (any(map(_knows_ranks, parts)), _stored_rows(parts) if context.dims.batch.rank < 2 else set())
    everyones = parcels.gather(context, context.dims.batch, "looking for a loader's own split", mine)
    (_, first), (_, second), *_ = everyones
    avoid_each_other = bool(first and second) and 2 * len(first & second) < min(len(first), len(second))
    return avoid_each_other or any(knows for knows, _ in everyones)


def _stream_may_split(loader: DataLoader[Any], context: ParallelContext) -> bool:
    """torch leaves it to an `IterableDataset` to split itself, so the slightest sign will do.

    That is a name for a rank, or anything that the stream or its code holds and that differs between the ranks.
    """
    parts = list(_reachable((loader.dataset, loader.collate_fn, loader.worker_init_fn), _fields_and_code))
    names = [name for part in parts for name in _names_in(part)]
    held = [_gist(value) for part in parts for value in _fields_and_code(part).values()]
    # The ranks are meant to draw differently after `seed_everything(seed + rank)`.
    mine = (any(map(_RANK_OR_SIZE.search, names)), digest([held, os.environ.get("PL_GLOBAL_SEED")]))
    everyones = context.gather(context.dims.batch, "looking for a stream's own split", mine)
    return set(everyones) != {(False, mine[1])}


def _fields_and_code(part: Any) -> Mapping[Any, object]:
    """An object's fields and methods, or the values that a function uses."""
    if isinstance(part, functools.partial):
        return {} if _is_of_library(part.func) else {0: part.func, 1: part.args, **part.keywords}
    if inspect.ismethod(part):
        return {} if _is_of_library(part) else {0: part.__func__, 1: part.__self__}
    if inspect.isfunction(part):
        return {} if _is_of_library(part) else _used_by(part)
    if isinstance(part, list | tuple):
        return dict(enumerate(part if len(part) <= _MOST_FIELDS else part[:8]))
    methods = {
        (kind.__name__, name): function
        for kind in type(part).__mro__
        if not _is_of_library(kind)
        for name, value in vars(kind).items()
        if inspect.isfunction(function := getattr(value, "fget", getattr(value, "__func__", value)))
    }
    return {**_fields(part), **methods}


def _used_by(function: Any) -> dict[Any, object]:
    code = function.__code__
    used: dict[Any, object] = dict(enumerate(function.__defaults__ or ()))
    used |= {name: function.__globals__[name] for name in _words_of(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            used[name] = cell.cell_contents
    return used


def _names_in(part: Any) -> Iterator[str]:
    yield from (name for name in _fields_and_code(part) if isinstance(name, str))
    if inspect.isgenerator(part):
        yield from _words_of(part.gi_code)
    elif inspect.isfunction(part) and not _is_of_library(part):
        yield from _words_of(part.__code__)


def _words_of(code: CodeType) -> Iterator[str]:
    """The names that the code uses, and its strings that may be names, as of environment variables."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _is_of_library(value: object) -> bool:
    package, _, _ = (getattr(value, "__module__", None) or "builtins").partition(".")
    return package in _LIBRARIES


def _gist(value: Any) -> object:
    """A little of a value, which is the same on ranks that hold the same."""
    if isinstance(value, str | bytes):
        return value[-_MOST_ROWS:]
    if isinstance(value, int | float | range | slice | os.PathLike):
        return repr(value)
    if isinstance(value, set | frozenset | deque):
        return len(value), sorted(repr(_gist(each)) for each in itertools.islice(value, _MOST_FIELDS))
    if type(value) in (list, tuple, dict) or (type(value) in (Tensor, np.ndarray) and value.ndim):
        return len(value), [
            _gist(row) if isinstance(row, str | os.PathLike) else _numbers(row) for row in some_rows(value)
        ]
    if isinstance(value, io.IOBase):
        return getattr(value, "name", None)
    if isinstance(value, torch.Generator):
        return value.initial_seed()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _numbers(row: object) -> object:
    """Other objects are left alone, because reading one may load it."""
    is_plain = isinstance(row, int | float | np.generic) or type(row) in (Tensor, np.ndarray)
    return summary(row) if is_plain else None


def _reachable(loader: object, fields: Callable[[Any], Mapping[Any, object]]) -> Iterator[object]:
    """Yield the loader and the objects that it holds, the nearest first."""
    queue = [loader]
    seen = {id(loader)}
    for part in queue:
        yield part
        for value in fields(part).values():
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
    return part if type(part) is dict and len(part) <= _MOST_FIELDS else getattr(part, "__dict__", {})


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

"""Gives a data loader this rank's share of its samples, unless its sampler splits them already."""

import copy
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.order import Share, length_of
from lightning_lockstep.numerics.randomness import random_state, set_random_state

_KNOW_NO_RANKS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)
_RANKS = ("rank", "_rank", "global_rank", "process_index")
_SIZES = ("num_replicas", "_num_replicas", "world_size", "_world_size", "num_processes")
_PROBED_ITEMS = 4096
_COINCIDENCE = 1e-3


def split_loader(
    loader: DataLoader[Any],
    context: ParallelContext,
    with_sampler: Callable[[Any], DataLoader[Any]],
    stock_sampler: Callable[[], DistributedSampler[Any]],
) -> DataLoader[Any]:
    """Every rank calls it. `with_sampler` builds the loader anew, and `stock_sampler` makes Lightning's sampler."""
    batches: Any = loader.batch_sampler if loader.batch_size is None else None
    of_batches = batches is not None and not only_groups_in_order(batches)
    source = loader.sampler if batches is None else batches if of_batches else batches.sampler
    if _names_this_rank(source, context) or _names_this_rank(batches, context):
        return loader
    length, ranks = length_of(source), context.world.size
    # Padding could fill a batch that one process drops. Yet Lightning's only batch must not go.
    grouping: Any = None if of_batches else loader.batch_sampler
    drops = getattr(grouping, "drop_last", False) and (length is None or length >= grouping.batch_size * ranks)
    rows = length_of(loader.dataset)
    sampler: DistributedSampler[Any]
    if type(source) is SequentialSampler and length == rows:
        sampler = DistributedSampler(loader.dataset, ranks, context.world.rank, shuffle=False, drop_last=drops)
    else:
        sizes = context.control.sync(f"splitting a loader with a {type(source).__name__}", (length, rows))
        if _yields_own_samples(loader, source, of_batches, sizes, context):
            return loader
        sampler = Share(source, loader.dataset, context, of_batches=of_batches, drop_last=drops)
        sampler.draws_alone = len(set(sizes)) > 1  # rank 0's indices mean nothing in another data set
        if batches is None and length is not None:
            sampler.stock_sampler = stock_sampler()
    if batches is None:
        return with_sampler(sampler)
    # Lightning would put a sampler of its own in place of the batch sampler's, or refuse it.
    split = copy.copy(loader)
    vars(split).update(sampler=sampler, batch_sampler=sampler if of_batches else copy.copy(batches), _iterator=None)
    if not of_batches:
        vars(split.batch_sampler)["sampler"] = sampler
    return split


def only_groups_in_order(batches: object) -> bool:
    """Any other batch sampler has reasons for which rows it puts together, so its batches stay whole."""
    home = getattr(type(batches), "__iter__", type(batches)).__module__ if isinstance(batches, BatchSampler) else ""
    return home.partition(".")[0] in ("torch", "torchdata")


def _names_this_rank(sampler: object, context: ParallelContext) -> bool:
    def has(names: tuple[str, ...], value: int) -> bool:
        return any(type(found := getattr(sampler, name, None)) is int and found == value for name in names)

    if isinstance(sampler, DistributedSampler) or (has(_RANKS, context.world.rank) and has(_SIZES, context.world.size)):
        return True
    inner = [value for name, value in getattr(sampler, "__dict__", {}).items() if name.endswith("sampler")]
    return any(_names_this_rank(each, context) for each in inner if each is not sampler)


def _yields_own_samples(
    loader: DataLoader[Any], source: Iterable[Any], of_batches: bool, sizes: list[Any], context: ParallelContext
) -> bool:
    """Whether the ranks' samplers avoid each other's samples, more than chance could explain."""
    (_, rows), ranks = sizes[0], len(sizes)
    lengths = [length or 0 for length, _ in sizes]
    if type(source) in _KNOW_NO_RANKS or not rows or isinstance(source, Iterator) or sum(lengths) >= rows + ranks:
        return False
    mine = _probe(loader, source, of_batches, context)
    first, second = context.control.sync("comparing samplers", mine if context.world.rank < 2 else None)[:2]
    if not (first and second) or len(first & second) > (sum(lengths) > rows):  # one may be padding
        return False
    chance = math.prod(max(0.0, 1 - len(first) / (rows - drawn)) for drawn in range(min(len(second), rows)))
    return chance < _COINCIDENCE or sum(lengths) >= rows


def _probe(loader: DataLoader[Any], source: Iterable[Any], of_batches: bool, context: ParallelContext) -> set[bytes]:
    """The first samples of a pass, drawn from a copy so that the real one does not change."""
    trial = copy.copy(source)
    for name, value in getattr(trial, "__dict__", {}).items():
        if isinstance(value, Iterator):
            return set()
        if isinstance(value, list | dict | np.ndarray | Tensor):
            vars(trial)[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    state = random_state(context.device, [loader])
    try:
        items = itertools.chain.from_iterable(trial) if of_batches else trial
        first = itertools.islice(items, _PROBED_ITEMS)
        return {pickle.dumps(item.tolist() if hasattr(item, "tolist") else item) for item in first}
    finally:
        set_random_state(state, context.device, [loader])

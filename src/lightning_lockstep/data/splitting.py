"""Gives a data loader this rank's share of its samples, unless its sampler splits them already."""

import copy
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import fingerprint
from lightning_lockstep.data.order import DealtBatches, DealtSampler, length_of
from lightning_lockstep.data.randomness import keeping_random_state, random_state, set_random_state

_KNOW_NO_RANKS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)
_RANKS = ("rank", "_rank", "global_rank", "process_index")
_SIZES = ("num_replicas", "_num_replicas", "world_size", "_world_size", "num_processes")
_PROBED_ITEMS = 4096
_COINCIDENCE = 1e-3


class _Description(NamedTuple):
    """What the ranks compare of a loader."""

    length: int | None
    has_steady_length: bool
    has_workers: bool  # they begin a pass earlier
    names_its_rank: bool
    data: bytes


def split_loader(
    loader: DataLoader[Any],
    context: ParallelContext,
    with_sampler: Callable[[Any], DataLoader[Any]],
    stock_sampler: Callable[[], DistributedSampler[Any]],
    fewest_batches: int = 1,
) -> DataLoader[Any] | None:
    """Every rank calls it. `with_sampler` builds the loader anew, and `stock_sampler` makes Lightning's sampler.

    None if the ranks' loaders differ, so that rank 0's order means nothing to the others.
    """
    batches: Any = loader.batch_sampler if loader.batch_size is None else None
    of_batches = batches is not None and not only_groups_in_order(batches)
    source = loader.sampler if batches is None else batches if of_batches else batches.sampler
    with keeping_random_state(context.device):  # a batch sampler may shuffle in order to count
        length, *recounts = (length_of(source) for _ in range(4 if of_batches else 1))
    names_its_rank = _names_this_rank(source, context) or _names_this_rank(batches, context)
    mine = _Description(
        length, set(recounts) <= {length}, loader.num_workers > 0, names_its_rank, fingerprint(loader.dataset, source)
    )
    # Padding could fill a batch that one process drops. Yet the batches that the caller counts on must not go.
    grouping: Any = None if of_batches else loader.batch_sampler
    ranks = context.dims.batch.size
    drops = getattr(grouping, "drop_last", False) and (
        length is None or length >= fewest_batches * grouping.batch_size * ranks
    )
    sampler: DistributedSampler[Any]
    if type(source) is SequentialSampler and length == length_of(loader.dataset) and not names_its_rank:
        sampler = DistributedSampler(loader.dataset, ranks, context.dims.batch.rank, shuffle=False, drop_last=drops)
    else:
        everyones = context.gather(context.dims.batch, f"splitting a loader with a {type(source).__name__}", mine)
        if all(each.names_its_rank for each in everyones):
            return loader
        lengths = [each.length or 0 for each in everyones]
        has_same_data = len({each.data for each in everyones}) == 1
        if has_same_data and _yields_own_samples(loader, source, of_batches, lengths, context):
            return loader
        if len(set(everyones)) > 1 or not mine.has_steady_length:
            return None
        sampler = DealtSampler(source, loader.dataset, context, of_batches=of_batches, drop_last=drops)
        if batches is None and length is not None:
            sampler.stock_sampler = stock_sampler()
    if batches is None:
        return with_sampler(sampler)
    # Lightning would put a sampler of its own in place of the batch sampler's, or refuse it.
    split = copy.copy(loader)
    own_batches = DealtBatches(batches, sampler) if of_batches else copy.copy(batches)
    vars(split).update(sampler=sampler, batch_sampler=own_batches, _iterator=None)
    if not of_batches:
        vars(own_batches)["sampler"] = sampler
    return split


def only_groups_in_order(batches: object) -> bool:
    """Any other batch sampler has reasons for which rows it puts together, so its batches stay whole."""
    home = getattr(type(batches), "__iter__", type(batches)).__module__ if isinstance(batches, BatchSampler) else ""
    return home.partition(".")[0] in ("torch", "torchdata")


def _names_this_rank(sampler: object, context: ParallelContext) -> bool:
    def has(names: tuple[str, ...], value: int) -> bool:
        return any(type(found := getattr(sampler, name, None)) is int and found == value for name in names)

    if isinstance(sampler, DistributedSampler) or (
        has(_RANKS, context.dims.batch.rank) and has(_SIZES, context.dims.batch.size)
    ):
        return True
    inner = [value for name, value in getattr(sampler, "__dict__", {}).items() if name.endswith("sampler")]
    return any(_names_this_rank(each, context) for each in inner if each is not sampler)


def _yields_own_samples(
    loader: DataLoader[Any], source: Iterable[Any], of_batches: bool, lengths: list[int], context: ParallelContext
) -> bool:
    """Whether the ranks' samplers avoid each other's samples, more than chance could explain."""
    rows, ranks = length_of(loader.dataset), len(lengths)
    if type(source) in _KNOW_NO_RANKS or not rows or isinstance(source, Iterator):
        return False
    if ranks == 1 or sum(lengths) >= rows + ranks:
        return False
    mine = _probe(loader, source, of_batches, context)
    (first, batch_size), (second, _) = context.gather(
        context.dims.batch, "comparing samplers", mine if context.dims.batch.rank < 2 else (set(), 1)
    )[:2]
    if not (first and second) or len(first & second) > (sum(lengths) > rows):  # one may be padding
        return False
    if sum(lengths) * batch_size > 1.5 * rows + ranks * batch_size:  # they will meet later in the pass
        return False
    chance = math.prod(max(0.0, 1 - len(first) / (rows - drawn)) for drawn in range(min(len(second), rows)))
    return chance < _COINCIDENCE or sum(lengths) >= rows


def _probe(
    loader: DataLoader[Any], source: Iterable[Any], of_batches: bool, context: ParallelContext
) -> tuple[set[bytes], float]:
    """The first samples of a pass, and their number in a batch. A copy draws them, so that the real pass stays."""
    trial = copy.copy(source)
    for name, value in getattr(trial, "__dict__", {}).items():
        if isinstance(value, Iterator):
            return set(), 1
        if isinstance(value, list | dict | np.ndarray | Tensor):
            vars(trial)[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    state = random_state(context.device, [loader])
    try:
        samples, batches = list[Any](), 0
        for item in trial:
            samples += item if of_batches else [item]
            batches += 1
            if len(samples) >= _PROBED_ITEMS:
                break
        return {pickle.dumps(s.tolist() if hasattr(s, "tolist") else s) for s in samples}, len(samples) / (batches or 1)
    finally:
        set_random_state(state, context.device, [loader])

"""Gives a data loader this rank's share of its samples, unless its sampler splits them already."""

import copy
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lockstep import parcels
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest_of_table
from lightning_lockstep.data.order import DealtBatches, DealtSampler, length_of
from lightning_lockstep.data.padding import only_groups_in_order
from lightning_lockstep.data.randomness import keeping_random_state, random_state, set_random_state
from lightning_lockstep.data.same_data import Likeness

_KNOW_NO_RANKS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)
# The attributes by which a sampler says that it splits the data itself.
_RANKS = ("rank", "_rank", "global_rank", "process_index")
_SIZES = ("num_replicas", "_num_replicas", "world_size", "_world_size", "num_processes")
_PROBED_ITEMS = 4096
_COINCIDENCE = 1e-3  # a chance below this is no coincidence
_RECOUNTS = 3


class _Description(NamedTuple):
    """What the ranks compare of a loader."""

    length: int | None
    has_steady_length: bool
    has_workers: bool  # they begin a pass earlier
    names_its_rank: bool
    weights: bytes


class _Source(NamedTuple):
    """What decides a loader's order."""

    # A sampler, or a batch sampler whose batches must stay whole.
    items: Iterable[Any]
    of_batches: bool
    # The batch sampler that the user gave to the loader, if any.
    users_batches: Any

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "_Source":
        batches: Any = loader.batch_sampler if loader.batch_size is None else None
        if batches is None:
            return cls(loader.sampler, of_batches=False, users_batches=None)
        if only_groups_in_order(batches):
            return cls(batches.sampler, of_batches=False, users_batches=batches)
        return cls(batches, of_batches=True, users_batches=batches)


class _Probe(NamedTuple):
    """The first samples of a pass, pickled, and their mean number in a batch."""

    samples: frozenset[bytes] = frozenset()
    batch_size: float = 1


def split_loader(
    loader: DataLoader[Any],
    context: ParallelContext,
    with_sampler: Callable[[DistributedSampler[Any]], DataLoader[Any]],
    stock_sampler: Callable[[], DistributedSampler[Any]],
    likeness: Likeness,
    fewest_batches: int = 1,
) -> DataLoader[Any] | None:
    """Return a loader of this rank's share: a new one, or `loader` if it is split already. Every rank calls it.

    It returns None if the ranks' loaders differ, so that rank 0's order means nothing to the others.
    `with_sampler` builds the loader anew, and `stock_sampler` makes Lightning's sampler. `likeness` is that of
    the ranks' data sets.
    """
    ranks = context.dims.batch
    source = _Source.of(loader)
    mine = _describe(loader, source, context)
    if likeness is Likeness.MADE_ALIKE:  # the weights were made for the rows that this rank had before
        mine = mine._replace(weights=b"")
    drops = not source.of_batches and _drops_last_round(loader, mine.length, fewest_batches, ranks.size)

    is_in_plain_order = type(source.items) is SequentialSampler and mine.length == length_of(loader.dataset)
    if is_in_plain_order and not mine.names_its_rank:
        in_order: DistributedSampler[Any]
        in_order = DistributedSampler(loader.dataset, ranks.size, ranks.rank, shuffle=False, drop_last=drops)
        return _drawing_from(in_order, loader, source, with_sampler)

    everyones = context.gather(ranks, f"splitting a loader with a {type(source.items).__name__}", mine)
    if all(each.names_its_rank for each in everyones):
        return loader
    lengths = [each.length or 0 for each in everyones]
    has_same_data = likeness is not Likeness.DIFFERENT and len({each.weights for each in everyones}) == 1
    if has_same_data and likeness is not Likeness.MADE_ALIKE and _yields_own_samples(loader, source, lengths, context):
        return loader
    if not has_same_data or len(set(everyones)) > 1 or not mine.has_steady_length:
        return None
    dealt = DealtSampler(source.items, loader.dataset, context, of_batches=source.of_batches, drop_last=drops)
    if source.users_batches is None and mine.length is not None:
        dealt.stock_sampler = stock_sampler()
    return _drawing_from(dealt, loader, source, with_sampler)


def splits_by_rank(loader: DataLoader[Any], context: ParallelContext) -> bool:
    """Whether the loader's sampler or batch sampler says that it splits the data itself."""
    source = _Source.of(loader)
    return names_this_rank(source.items, context) or names_this_rank(source.users_batches, context)


def _describe(loader: DataLoader[Any], source: _Source, context: ParallelContext) -> _Description:
    with keeping_random_state(context.device):  # a batch sampler may shuffle in order to count
        length = length_of(source.items)
        recounts = {length_of(source.items) for _ in range(_RECOUNTS)} if source.of_batches else set()
    return _Description(
        length=length,
        has_steady_length=recounts <= {length},
        has_workers=loader.num_workers > 0,
        names_its_rank=splits_by_rank(loader, context),
        weights=digest_of_table(getattr(source.items, "weights", None)),
    )


def _drops_last_round(loader: DataLoader[Any], length: int | None, fewest_batches: int, ranks: int) -> bool:
    """Whether samples that do not divide among the ranks are dropped, and not padded.

    Padding could fill a batch that one process drops. Yet the batches that the caller counts on must not go.
    """
    batches: Any = loader.batch_sampler
    if not getattr(batches, "drop_last", False):
        return False
    return length is None or bool(length >= fewest_batches * batches.batch_size * ranks)


def _drawing_from(
    sampler: DistributedSampler[Any],
    loader: DataLoader[Any],
    source: _Source,
    with_sampler: Callable[[DistributedSampler[Any]], DataLoader[Any]],
) -> DataLoader[Any]:
    """Return a copy of `loader` that has `sampler` in the place of its source."""
    if source.users_batches is None:
        return with_sampler(sampler)
    # Lightning would put a sampler of its own in place of the batch sampler's, or refuse it.
    if source.of_batches:
        batches = DealtBatches(source.users_batches, sampler)
    else:
        batches = copy.copy(source.users_batches)
        vars(batches)["sampler"] = sampler
    split = copy.copy(loader)
    vars(split).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return split


def names_this_rank(sampler: object, context: ParallelContext) -> bool:
    """Whether a sampler, or one inside it, knows this rank's place, and so splits the data itself."""

    def has(names: tuple[str, ...], value: int) -> bool:
        attributes = (getattr(sampler, name, None) for name in names)
        return any(type(attribute) is int and attribute == value for attribute in attributes)

    ranks = context.dims.batch
    if isinstance(sampler, DistributedSampler) or (has(_RANKS, ranks.rank) and has(_SIZES, ranks.size)):
        return True
    inner = [value for name, value in getattr(sampler, "__dict__", {}).items() if name.endswith("sampler")]
    return any(names_this_rank(each, context) for each in inner if each is not sampler)


def _yields_own_samples(loader: DataLoader[Any], source: _Source, lengths: list[int], context: ParallelContext) -> bool:
    """Whether the ranks' samplers avoid each other's samples, more than chance could explain.

    `lengths` has that of each rank's source. The samples of the first two ranks are compared.
    """
    ranks = context.dims.batch
    rows = length_of(loader.dataset)
    total = sum(lengths)
    if type(source.items) in _KNOW_NO_RANKS or not rows or isinstance(source.items, Iterator):
        return False
    if ranks.size == 1 or total >= rows + ranks.size:
        return False
    mine = _probe(loader, source, context)
    first, second, *_ = parcels.gather(context, ranks, "comparing samplers", mine if ranks.rank < 2 else _Probe())
    if not (first.samples and second.samples):
        return False
    padding = 1 if total > rows else 0
    if len(first.samples & second.samples) > padding:
        return False
    if total * first.batch_size > 1.5 * rows + ranks.size * first.batch_size:  # they will meet later in the pass
        return False
    draws = range(min(len(second.samples), rows))
    chance = math.prod(max(0.0, 1 - len(first.samples) / (rows - drawn)) for drawn in draws)
    return chance < _COINCIDENCE or total >= rows


def _probe(loader: DataLoader[Any], source: _Source, context: ParallelContext) -> _Probe:
    """Draw the first samples of a pass from a copy of the source, so that the real pass stays as it is."""
    trial = copy.copy(source.items)
    for name, value in getattr(trial, "__dict__", {}).items():
        if isinstance(value, Iterator):  # the copy would use it up
            return _Probe()
        if isinstance(value, list | dict | np.ndarray | Tensor):
            vars(trial)[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    state = random_state(context.device, [loader])
    try:
        samples: list[Any] = []
        batches = 0
        for item in trial:
            samples += item if source.of_batches else [item]
            batches += 1
            if len(samples) >= _PROBED_ITEMS:
                break
        pickled = frozenset(pickle.dumps(each.tolist() if hasattr(each, "tolist") else each) for each in samples)
        return _Probe(pickled, len(samples) / (batches or 1))
    finally:
        set_random_state(state, context.device, [loader])

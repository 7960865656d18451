"""Takes the padding out of a loader's last batch, so that each row counts once.

Note [Padding]
Lightning repeats rows until all ranks have equally many. We share the last batch's own rows out instead, so the ranks
keep their number of batches, and their k-th batches together are one process's k-th. A rank that gets no row is spare:
it loads the batch that Lightning would have given it, as a stand-in that counts for nothing.

Code such as `output.squeeze()` breaks on a single row. So where Lightning gives each rank two, fewer ranks get two.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_lockstep.data.order import DealtBatches, DealtSampler, length_of
from lightning_lockstep.patches import reduced_to


class Part(NamedTuple):
    """This rank's part of a batch that does not divide among the ranks."""

    ranks_with_rows: int  # they are the first ones
    is_spare: bool
    # Turns the batch into one that has the same shape on all ranks. It is None if the batch has kept its padding.
    padded: Callable[[Any], Any] | None


class Share(Protocol):
    """Knows which of a loader's batches do not divide among the ranks."""

    # Whether the code that gets the batches needs one shape on all ranks.
    keeps_padding: bool
    # The index of the current pass's first batch. It is 0 unless a stateful loader has resumed.
    start: int

    def part_at(self, index: int) -> Part | None:
        """None if that batch divides. An index past the end goes on in the next pass."""


# A Trainer keeps its loaders from one run to the next.
_shares: dict[int, Share] = {}


def share_of(loader: object) -> Share | None:
    return _shares.get(id(loader))


def note_share(loader: object, share: Share) -> Callable[[], object]:
    """Remember the share for as long as the loader lives, or until the returned function is called."""
    _shares[id(loader)] = share
    return weakref.finalize(loader, _shares.pop, id(loader), None)


def count_ranks_with_rows(rows: int, ranks: int, most_rows: int) -> int:
    """The number of ranks that take a last batch's rows in turn, where none may get more than `most_rows`."""
    if ranks < rows < 2 * ranks:
        return rows // 2 if most_rows > 2 else -(-rows // 2)
    return min(rows, ranks)


def only_groups_in_order(batches: object) -> bool:
    """Whether it is a batch sampler of torch's, which only groups its sampler's items as they come.

    Any other has reasons for which rows it puts together, so its batches stay whole.
    """
    if not isinstance(batches, BatchSampler):
        return False
    package, _, _ = type(batches).__iter__.__module__.partition(".")
    return package in ("torch", "torchdata")


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def is_plain(sampler: object) -> bool:
    """Whether it splits and pads as torch's `DistributedSampler` does."""
    package, _, _ = getattr(type(sampler), "__iter__", type).__module__.partition(".")
    return isinstance(sampler, DistributedSampler) and package in ("torch", "torchdata")


def may_be_padded(sampler: DistributedSampler[Any]) -> bool:
    """Whether the sampler repeats rows, or has no length that would tell."""
    rows = _rows_of(sampler)
    return not sampler.drop_last and (rows is None or rows % sampler.num_replicas > 0)


def _rows_of(sampler: DistributedSampler[Any]) -> int | None:
    return length_of(sampler.source_sampler if isinstance(sampler, DealtSampler) else sampler.dataset)


class Unpadded:
    """The `Share` of a loader whose sampler pads. See Note [Padding].

    It makes itself the loader's batch sampler, unless the sampler deals out whole batches.
    """

    def __init__(
        self, loader: DataLoader[Any], sampler: DistributedSampler[Any], may_exceed: bool, fewest_batches: int = 1
    ) -> None:
        """With `may_exceed`, a batch of two may get a third row. `drop_last` leaves at least `fewest_batches`."""
        self.stock: Any = loader.batch_sampler
        self._sampler = sampler
        self._load = functools.partial(_load, loader.dataset, loader.collate_fn)
        self._regroups = only_groups_in_order(self.stock)
        self._deals_batches = self.stock is None or isinstance(self.stock, DealtBatches)
        self._may_exceed = may_exceed
        self._fewest_batches = fewest_batches
        # The last batch with its padding, if it was drawn without.
        self._padded: list[Any] | None = None
        self._before_last: list[Any] | None = None
        self._ranks_with_rows = sampler.num_replicas
        self.keeps_padding = False
        self.start = 0
        if self._regroups:
            vars(loader)["batch_sampler"] = self  # a loader refuses the assignment
            if isinstance(sampler, DealtSampler):
                sampler.tells_last_items = self.rows is None or self.last_size == 2

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __reduce__(self) -> Any:
        return reduced_to(self.stock)

    def __len__(self) -> int:
        return len(self.stock) - self._drops_last_batch

    def __iter__(self) -> Iterator[list[Any]]:
        self.start = 0
        self._before_last = None
        batches = iter(self.stock)
        return (_StatefulBatches if hasattr(batches, "state_dict") else _UnpaddedBatches)(self, batches)

    @property
    def batch_size(self) -> int:
        """It is 1 where the sampler deals out whole batches."""
        return int(self.stock.batch_size) if self._regroups else 1

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.stock.batch_size = size

    @property
    def rows(self) -> int | None:
        """Those of all ranks. A sampler without a length tells them when it comes to its padding."""
        sampler = self._sampler
        rows = _rows_of(sampler)
        if rows is None and isinstance(sampler, DealtSampler) and sampler.end is not None:
            return sampler.end.items
        return rows

    @property
    def last_size(self) -> int:
        """The size of each rank's last batch with its padding."""
        return -(-self._last_rows // self._sampler.num_replicas)

    @property
    def has_spare_ranks(self) -> bool:
        return 0 < self._last_rows < 2 * self._sampler.num_replicas

    def part_at(self, index: int) -> Part | None:
        rows = self.rows
        ranks = self._sampler.num_replicas
        if rows is None or self._drops_last_batch or (self._has_drop_last and self.last_size < self.batch_size):
            return None
        if not (self._regroups or self._deals_batches):  # any batch may have the padding
            return None if index else Part(ranks, is_spare=False, padded=None)
        if (index + 1) % (rows // (ranks * self.batch_size) + 1):
            return None
        if self._deals_batches:
            return Part(self._last_rows, self._sampler.rank >= self._last_rows, padded=lambda batch: batch)
        if self._padded is None:
            return Part(ranks, is_spare=False, padded=None)
        indices = self._padded
        is_spare = self._sampler.rank >= self._ranks_with_rows
        return Part(self._ranks_with_rows, is_spare, padded=lambda _: self._load(indices))

    def can_lend_at(self, index: int) -> bool:
        """Whether the next batch has spare ranks, and this one has rows enough to serve for both."""
        ranks = self._sampler.num_replicas
        if self._before_last is None or index + 1 != (self.rows or 0) // (ranks * self.batch_size):
            return False
        if self.keeps_padding or self._has_drop_last or self.batch_size < 2 * self.last_size:
            return False
        if self.last_size == 2 and _last_items(self._sampler, self._last_rows) is None:
            return False
        return 0 < count_ranks_with_rows(self._last_rows, ranks, self.batch_size + self._may_exceed) < ranks

    def lend(self) -> list[Any]:
        """On a rank that would be spare, the batch before the last as two batches. On the others, nothing."""
        assert self._before_last is not None
        ranks = self._sampler.num_replicas
        if self._sampler.rank < count_ranks_with_rows(self._last_rows, ranks, self.batch_size + self._may_exceed):
            return []
        return [self._load(self._before_last[: -self.last_size]), self._load(self._before_last[-self.last_size :])]

    def without_padding(self, index: int, batch: list[Any]) -> list[Any]:
        """The batch at `index` as this rank is to load it."""
        rows = self.rows
        ranks = self._sampler.num_replicas
        rank = self._sampler.rank
        if rows is not None and index + 1 == rows // (ranks * self.batch_size):
            self._before_last = batch
        if rows is None or index != rows // (ranks * self.batch_size):
            return batch
        if self._drops_last_batch:
            raise StopIteration
        self._padded = None
        if self.keeps_padding or self._has_drop_last:
            return batch
        self._padded = batch
        last_rows = self._last_rows
        items = _last_items(self._sampler, last_rows) if self.last_size == 2 else None
        if items is None:
            self._ranks_with_rows = min(last_rows, ranks)
            return batch[: len(range(rank, last_rows, ranks))] or batch
        self._ranks_with_rows = count_ranks_with_rows(last_rows, ranks, self.batch_size + self._may_exceed)
        return list(items[rank :: self._ranks_with_rows]) if rank < self._ranks_with_rows else batch

    @property
    def _last_rows(self) -> int:
        return (self.rows or 0) % (self._sampler.num_replicas * self.batch_size)

    @property
    def _has_drop_last(self) -> bool:
        return self._regroups and bool(self.stock.drop_last)

    @property
    def _drops_last_batch(self) -> bool:
        """Whether the padding fills a batch that one process drops."""
        if not self._has_drop_last or self.last_size < self.batch_size:
            return False
        return (self.rows or 0) >= self._fewest_batches * self._sampler.num_replicas * self.batch_size


class _UnpaddedBatches(Iterator[list[Any]]):
    def __init__(self, share: Unpadded, batches: Any) -> None:
        self._share = share
        self._batches = batches
        self._drawn = 0

    def __next__(self) -> list[Any]:
        batch = next(self._batches)
        self._drawn += 1
        return self._share.without_padding(self._drawn - 1, batch)


class _StatefulBatches(_UnpaddedBatches):
    """For torchdata's batch sampler. The state is that of its own pass."""

    def state_dict(self) -> Any:
        return self._batches.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches.load_state_dict(state)
        self._drawn = self._share.start = -(-state["samples_yielded"] // self._share.batch_size)

    def update_state_dict(self) -> None:
        self._batches.update_state_dict()


def pair(loaders: Sequence[object]) -> None:
    """Keep the padding where the step gets a batch of each of the loaders at once, and could not do without it.

    A rank is spare for all of them or for none, and batches that have one size in Lightning may need it.
    """
    found = [share_of(loader) for loader in loaders]
    unpadded = [share for share in found if isinstance(share, Unpadded)]
    if _end_alike(found):
        return
    for share in unpadded:
        sizes = [
            getattr(loader, "batch_size", None) for loader, its in zip(loaders, found, strict=True) if its != share
        ]
        sizes += [other.last_size for other in unpadded if other is not share]
        share.keeps_padding |= share.has_spare_ranks or share.last_size in sizes


def _end_alike(shares: Sequence[Share | None]) -> bool:
    """Whether the loaders' uneven batches are sure to come in the same step, and to be shared out in the same way."""
    return len({(share.rows, share.batch_size) if isinstance(share, Unpadded) else id(share) for share in shares}) == 1


def _last_items(sampler: DistributedSampler[Any], count: int) -> Sequence[Any] | None:
    """The last items of the pass, of all ranks together. None if only this rank's own are known."""
    if isinstance(sampler, DealtSampler):
        return None if sampler.end is None else sampler.end.last_items[-count:]
    if not is_plain(sampler):
        return None
    whole = copy.copy(sampler)
    whole.num_replicas = 1
    whole.rank = 0
    whole.num_samples = whole.total_size = _rows_of(sampler) or 0
    return list(DistributedSampler.__iter__(whole))[-count:]


def _load(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> Any:
    load_many = getattr(dataset, "__getitems__", None)
    return collate(load_many(indices) if load_many else [dataset[index] for index in indices])

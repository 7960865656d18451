"""Deals a sampler's order out, so that the ranks' batches at each step make up one process's batch.

Note [One order]
Every rank runs the user's sampler, so that it uses up random numbers as in one process, but only rank 0's order counts.
That travels in chunks, one chunk ahead of its use, because ranks may prefetch differently far. Rank 0 does not wait for
the others to take it, so it can look into a loader alone: a pass is known by the last sync point before it, and the
ranks are in step again after the next one.
"""

import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

from torch.distributed import DistNetworkError
from torch.utils.data import DistributedSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import reduced_to

# A chunk has this many indices for each rank, up to a limit for all ranks together.
_ROWS, _ALL_ROWS, _ROWS_A_BATCH = 2**14, 2**22, 16
_AWAITED = "rank 0 to draw the order of a data loader. No other rank can go through such a loader without rank 0."
_ALONE = "Rank 0 has exited, so this rank goes on in an order of its own. End the script with a barrier to avoid that."


class DealtSampler(DistributedSampler[Any]):
    """Every N-th item of a sampler or a batch sampler. See Note [One order].

    The last round is filled up with the first items, unless `drop_last` leaves it out.
    """

    def __init__(
        self, source: Iterable[Any], dataset: Any, context: ParallelContext, *, of_batches: bool, drop_last: bool
    ) -> None:
        self.dataset, self.source_sampler, self.drop_last = dataset, source, drop_last
        self.num_replicas, self.rank, self.epoch = context.dims.batch.size, context.dims.batch.rank, 0
        self.seed, self.shuffle, self.of_batches = 0, False, of_batches
        # Lightning's own sampler, for passes that cannot be shared and for runs from a checkpoint of version 0.1.0.
        self.stock_sampler: DistributedSampler[Any] | None = None
        self.follows_stock = False
        # For when rank 0 may come to a pass too late for the others.
        self.draws_alone = False
        self._context = context
        self._bulletin = context.world.bulletin
        self._topic = self._bulletin.new_topic()
        self._last_pass = (-1, 0)
        self._unread: str | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):  # its state is ahead of the loader's
            raise AttributeError(name)
        return getattr(self.source_sampler, name)

    def __reduce__(self) -> Any:
        return reduced_to(self.stock_sampler or self.source_sampler)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        rows = len(self.source_sampler)  # type: ignore[arg-type]
        return rows // self.num_replicas if self.drop_last else -(-rows // self.num_replicas)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """It reaches the sampler that Lightning would call in one process."""
        self.epoch = epoch
        inner = getattr(self.source_sampler, "sampler", None) if self.of_batches else self.source_sampler
        for sampler in (inner, self.stock_sampler):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epoch)

    def follow_stock(self) -> None:
        self.follows_stock = True

    def __iter__(self) -> Iterator[Any]:
        if self.follows_stock and self.stock_sampler is not None:
            return iter(self.stock_sampler)
        # A loader begins a batch sampler's pass at once, and a sampler's at its first batch.
        return self._deal(iter(self.source_sampler) if self.of_batches else self.source_sampler)

    def _deal(self, source: Iterable[Any]) -> Iterator[Any]:
        if (topic := self._name_pass()) is None and self.stock_sampler is not None:
            yield from itertools.islice(self.stock_sampler, self.num_samples)
            return
        chunks = self._chunks(items := iter(source))
        if topic is None:
            for chunk in chunks:
                yield from chunk[self.rank :: self.num_replicas]
        elif self._context.dims.model.rank == 0:
            yield from self._lead(topic, chunks)
        else:
            yield from self._follow(topic, chunks)
        next(items, None)  # as in one process, a sampler's last lines run only if the loader asks for more

    def _lead(self, topic: str, chunks: Iterator[list[Any]]) -> Iterator[Any]:
        mine: list[Any] = []
        for index, chunk in enumerate(itertools.chain(chunks, [[]])):
            shares = [chunk[rank :: self.num_replicas] for rank in range(self.num_replicas)]
            self._bulletin.post(f"{topic}/{index}", self._context.dims.batch.deal(shares))
            yield from mine
            mine = shares[0]

    def _follow(self, topic: str, chunks: Iterator[list[Any]]) -> Iterator[Any]:
        padded = itertools.chain(chunks, itertools.repeat([]))
        for index, (own, _) in enumerate(itertools.pairwise(padded)):
            try:
                mine = self._bulletin.take(f"{topic}/{index}", self._context.safeguards.warn_after, _AWAITED)
                if self._unread is not None and not self._unread.startswith(f"{topic}/"):
                    self._bulletin.discard(self._unread)
            except DistNetworkError:  # the store has gone with rank 0, which need not have failed
                if mine := own[self.rank :: self.num_replicas]:
                    warnings.warn(_ALONE, stacklevel=2)
            self._unread = f"{topic}/{index + 1}" if mine else None
            if not mine:
                return
            yield from mine

    def _chunks(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        """None is empty, and each divides among the ranks."""
        ranks = self.num_replicas
        size = ranks * max(1, min(_ROWS, _ALL_ROWS // ranks) // (_ROWS_A_BATCH if self.of_batches else 1))
        limited = itertools.islice(items, None if length_of(self.source_sampler) is None else self.total_size)
        first: list[Any] = []
        # A batch sampler may fill one list again and again.
        while chunk := [item.copy() if type(item) is list else item for item in itertools.islice(limited, size)]:
            first = first or chunk[:ranks]
            if self.drop_last:
                del chunk[len(chunk) - len(chunk) % ranks :]
            chunk += itertools.islice(itertools.cycle(first), -len(chunk) % ranks)
            if chunk:
                yield chunk

    def _name_pass(self) -> str | None:
        """None if there is nobody to share it with, as when the run is over."""
        context = self._context
        if self.draws_alone or context.world.bulletin is not self._bulletin or not context.control.is_in_run:
            return None
        if threading.current_thread() is not threading.main_thread():  # to it, sync points come at any time
            return None
        stretch = context.control.sync_points
        self._last_pass = (stretch, self._last_pass[1] + 1 if self._last_pass[0] == stretch else 0)
        return f"order/{self._topic}/{self._last_pass}"


class DealtBatches:
    """The user's batch sampler, to all but the loader that goes through it."""

    def __init__(self, batch_sampler: Any, share: DistributedSampler[Any]) -> None:
        vars(self).update(_batch_sampler=batch_sampler, _share=share)

    def __iter__(self) -> Iterator[Any]:
        return iter(cast(DealtSampler, self._share))

    def __len__(self) -> int:
        return len(self._share)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._share if name.endswith("state_dict") else self._batch_sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._batch_sampler, name, value)

    def __reduce__(self) -> Any:
        return reduced_to(self._batch_sampler)


def length_of(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):  # as for a length of infinity
        return None


def dealt_sampler_of(loader: object) -> DealtSampler | None:
    samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DealtSampler)), None)

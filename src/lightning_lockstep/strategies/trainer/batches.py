"""Keeps the Trainer's loops together: the same batches, validations, signals and stops on every rank."""

import contextlib
import enum
import functools
import logging
import math
import operator
import pickle
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor
from torch.utils import data

from lightning_lockstep import parcels
from lightning_lockstep.comm import name_ranks
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Phase
from lightning_lockstep.data.order import dealt_sampler_of, length_of
from lightning_lockstep.data.padding import Unpadded
from lightning_lockstep.data.proxy import unproxied
from lightning_lockstep.evaluation.batches import is_exact
from lightning_lockstep.evaluation.direct_calls import UnevenShapes
from lightning_lockstep.strategies.trainer.last_batches import pulls_its_own_batches
from lightning_lockstep.trees import map_type

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher

log = logging.getLogger(__name__)

T = TypeVar("T")

_EXACT_SAMPLERS = (data.DistributedSampler, data.SequentialSampler, data.RandomSampler)


class Events(enum.Flag):
    """What has happened on one rank, and all ranks must act on."""

    NONE = 0
    LAST_BATCH = enum.auto()
    NO_BATCH = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()
    TIME_TO_VALIDATE = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()


class _Count(NamedTuple):
    """One rank's training batches in an epoch."""

    limited: float  # after `limit_train_batches`
    length: int | None
    is_exact: bool


class EvenBatches:
    """It also stands in for the training loop's fetcher.

    A rank whose data ends early is spare until all ranks' has, and runs a copy of another's batch as its stand-in. If
    that cannot be, the epoch ends where the first rank's data does.
    """

    def __init__(self, trainer: "Trainer", context: ParallelContext, shapes: UnevenShapes) -> None:
        self._shapes = shapes
        self._trainer = trainer
        self._context = context
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._should_validate = self._epoch_loop._should_check_val_fx
        self._signals = Events.NONE
        self._time_is_up: bool | None = None
        # The number of the first rank's last batch, if the ranks' loaders differ in length.
        self._uneven_end = math.inf
        self._stand_in: bytes | None = None
        # Then every rank has every batch and knows which is the last, so that fetching needs no sync point.
        self._lengths_are_exact = False
        self._has_warned = False
        self.done = False
        self.has_spare_ranks = False
        self.is_spare = False

    def count(self) -> None:
        """Agree on the length of an epoch, after the training loaders have been set up."""
        trainer = self._trainer
        loop = trainer.fit_loop
        assert loop._combined_loader is not None and loop._data_fetcher is not None
        is_sure = all(map(_has_exact_length, loop._combined_loader.flattened))
        mine = _Count(loop.max_batches, loop._data_fetcher.length, is_sure)
        everyones = self._context.control.sync("counting training batches", mine)
        counts = [theirs.limited for theirs in everyones]
        fewest = min(counts)
        self._lengths_are_exact = all(theirs.is_exact for theirs in everyones)
        self._uneven_end = fewest if len({theirs.length for theirs in everyones}) > 1 else math.inf
        if fewest < max(counts) < math.inf:
            if fewest and self._may_be_spare and not pulls_its_own_batches(loop._data_fetcher):
                self._set_length(int(max(counts)))
            else:
                self._set_length(int(fewest))
                self._warn([rank for rank, count in enumerate(counts) if count == fewest], int(fewest))

    def _set_length(self, batches: int) -> None:
        trainer = self._trainer
        trainer.fit_loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float) and not self._validates_by_time:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

    @property
    def _may_be_spare(self) -> bool:
        return is_exact(self._context, is_training=True) and not self._shapes.training_gathers

    @property
    def may_have_spare_ranks(self) -> bool:
        return self._uneven_end < math.inf or not self._lengths_are_exact

    def in_place_of(self, fetcher: "_DataFetcher") -> "_DataFetcher | EvenBatches":
        self._fetcher = fetcher
        return fetcher if pulls_its_own_batches(fetcher) else self

    def __next__(self) -> Any:
        batch = next(self._fetcher, None)
        self.done = batch is not None and self._fetcher.done
        events = Events.NO_BATCH if batch is None else Events.LAST_BATCH if self.done else Events.NONE
        number = self._epoch_loop.batch_idx + 2  # counted from 1, and Lightning's index is still the last batch's
        self.has_spare_ranks = self.is_spare = False
        if number == 1 or number >= self._uneven_end or self._epoch_loop.restarting or not self._lengths_are_exact:
            everyones = self._context.control.sync("fetching a training batch", events.value)
            if self._goes_on_with_spare_ranks(everyones, batch):
                return pickle.loads(self._stand_in) if self._stand_in and self.is_spare else batch
            events = self._agree_on_end(everyones, number)
        self._stand_in = None
        if Events.NO_BATCH in events:
            raise StopIteration
        return batch

    def _goes_on_with_spare_ranks(self, everyones: list[int], batch: object) -> bool:
        """Whether some ranks' data ends before the others', and the epoch goes on all the same."""
        with_batch = [rank for rank, theirs in enumerate(everyones) if theirs != Events.NO_BATCH.value]
        if len(set(everyones)) == 1 or not self._may_be_spare:
            return False
        if len(with_batch) < len(everyones):
            if self._stand_in is None:
                self._stand_in = self._share_batch(batch, with_batch[0])
            if self._stand_in is None:
                return False
            self.has_spare_ranks = True
            self.is_spare = batch is None
        self.done = Events.NONE.value not in everyones
        return True

    def _share_batch(self, batch: object, source: int) -> bytes | None:
        """The source rank's batch, pickled. None if it cannot be."""
        pickled = None
        if self._context.dims.model.rank == source:
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(map_type(batch, Tensor, lambda each: each.to("cpu", copy=True)))
        return parcels.broadcast(self._context, "sharing a stand-in batch", pickled, source)

    def _agree_on_end(self, everyones: list[int], number: int) -> Events:
        events = Events(functools.reduce(operator.or_, everyones))
        if Events.NO_BATCH in events:
            ending, count = Events.NO_BATCH, number - 1
        elif Events.LAST_BATCH in events:
            ending, count = Events.LAST_BATCH, number
            self.done = True
        else:
            return events
        ended = [rank for rank, theirs in enumerate(everyones) if theirs & ending.value]
        if len(ended) < len(everyones):
            self._warn(ended, count)
            if self._uneven_end <= count < self._trainer.fit_loop.max_batches < math.inf:
                self._set_length(count)
        return events

    def pending_events(self) -> Events:
        """What this rank has to tell at the next sync point."""
        return self._signals | Events.STOP if self._trainer.should_stop else self._signals

    def timed_validation(self) -> Events:
        """Whether this rank's clock says that it is time to validate."""
        is_due = self._validates_by_time and self._should_validate(self._fetcher)
        return Events.TIME_TO_VALIDATE if is_due else Events.NONE

    def act_on(self, events: Events) -> None:
        """At the end of a batch, with all ranks' events."""
        connector = self._trainer._signal_connector
        if Events.TERMINATE in events:
            connector.received_sigterm = True
        if self._trainer.training:
            self._time_is_up = Events.TIME_TO_VALIDATE in events
        if Events.REQUEUE in events:
            self._signals &= ~Events.REQUEUE
            type(connector)._slurm_sigusr_handler_fn(connector, signal.SIGUSR1, None)  # type: ignore[arg-type]

    def agree_to_validate(self, stock: Callable[["_DataFetcher"], bool], fetcher: "_DataFetcher") -> bool:
        trainer = self._trainer
        control = self._context.control
        decision = stock(fetcher)
        agreed, self._time_is_up = self._time_is_up, None
        if self._validates_by_time:
            if agreed is None or trainer.should_stop:
                agreed = any(control.sync("checking the time for validation", decision))
            decision = agreed
        if decision or self._epoch_loop._is_training_done or trainer.should_stop:
            control.enter(Phase.BETWEEN_STEPS)
        return bool(decision)

    def note_sigterm(self, number: int, frame: object) -> None:
        launcher = self._trainer.strategy.launcher
        if Events.TERMINATE not in self._signals and launcher is not None:
            launcher.kill(number)
        self._signals |= Events.TERMINATE

    def note_requeue(self, number: int, frame: object) -> None:
        self._signals |= Events.REQUEUE

    def run_with_exit_status(self, run: Callable[[], T]) -> T:
        """Make a SIGTERM fail the job unless rank 0 got it, as in Lightning.

        A job that was forked always fails, because after a clean exit the parent would wait for ever.
        """
        trainer = self._trainer
        try:
            return run()
        except SystemExit as leaving:
            was_forked = getattr(trainer.strategy, "_was_launched_elsewhere", False)
            is_clean = Events.TERMINATE in self._signals and not was_forked
            if trainer.received_sigterm and trainer.is_global_zero and not is_clean:
                leaving.code = leaving.code or 1
            raise

    @property
    def _validates_by_time(self) -> bool:
        return vars(self._trainer)["_val_check_time_interval"] is not None

    def _warn(self, ranks: list[int], count: int) -> None:
        if not self._has_warned and self._context.speaks_for_all:
            log.warning(
                f"{name_ranks(ranks).capitalize()} ran out of training data after {count} batches, before the others. "
                "Every rank ends its epochs there, and the others' remaining batches are left out."
            )
        self._has_warned = True


def _has_exact_length(loader: Any) -> bool:
    """Whether the loader is sure to yield as many batches as its length says."""
    loader = unproxied(loader)
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple)
    dealt = dealt_sampler_of(loader)
    if dealt is not None:
        return not dealt.draws_alone and length_of(dealt) is not None
    batches = loader.batch_sampler
    if isinstance(batches, Unpadded):
        batches = batches.stock
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches or loader.sampler
    return type(sampler) in _EXACT_SAMPLERS

"""Keeps the Trainer's loops together: the same batches, validations, signals and stops on every rank."""

import enum
import functools
import logging
import operator
import signal
from collections.abc import Callable
from typing import Any

from torch.utils import data

from lightning_lockstep.comm import name_ranks
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.order import length_of, share_of
from lightning_lockstep.strategies.trainer.evaluation import pulls_its_own_batches
from lightning_lockstep.strategies.trainer.safeguard import Safeguard

log = logging.getLogger(__name__)

_EXACT_SAMPLERS = (data.DistributedSampler, data.SequentialSampler, data.RandomSampler)


class News(enum.IntFlag):
    LAST_BATCH = enum.auto()
    NO_BATCH = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()
    TIME_TO_VALIDATE = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()


class EvenBatches(Safeguard):
    """It also stands in for the loop's fetcher, and ends where the first rank's data ends."""

    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        self._epoch_loop, self._signals = trainer.fit_loop.epoch_loop, News(0)
        self._should_validate = self._epoch_loop._should_check_val_fx
        self._time_is_up: bool | None = None
        self._uneven_end: int | None = None
        # Then every rank has every batch and knows which is the last, so that fetching needs no sync point.
        self._lengths_are_exact = False
        self._has_warned = self.done = False
        self.wrap(trainer.fit_loop, "setup_data", self._setup_data)
        self.wrap(self._epoch_loop, "advance", self._advance)
        self.set(self._epoch_loop, "_should_check_val_fx", self._agree_to_validate)
        # Lightning's handlers run collectives wherever the signal finds each rank, and it broadcasts every batch.
        self.set(self._epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        self.set(trainer._signal_connector, "_sigterm_notifier_fn", self._note_sigterm)
        self.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._note_requeue)
        for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop):
            self.wrap(loop, "run", self._with_exit_status)

    def news(self) -> News:
        """What this rank has to tell at the next sync point."""
        return News(self._signals | News.STOP * bool(self.trainer.should_stop))

    def timed_validation(self) -> News:
        is_timed = self.trainer._val_check_time_interval is not None
        return News(News.TIME_TO_VALIDATE * (is_timed and self._should_validate(self.trainer.fit_loop._data_fetcher)))

    def end_batch(self, news: News) -> None:
        connector = self.trainer._signal_connector
        connector.received_sigterm |= News.TERMINATE in news
        if self.trainer.training:
            self._time_is_up = News.TIME_TO_VALIDATE in news
        if News.REQUEUE in news:
            self._signals &= ~News.REQUEUE
            type(connector)._slurm_sigusr_handler_fn(connector, signal.SIGUSR1, None)

    def __next__(self) -> Any:
        batch = next(self._fetcher, None)
        self.done = batch is not None and self._fetcher.done
        news = News(News.NO_BATCH * (batch is None) | News.LAST_BATCH * self.done)
        number = self._epoch_loop.batch_idx + 2
        if number in (1, self._uneven_end) or self._epoch_loop.restarting or not self._lengths_are_exact:
            everyones = self.context.control.sync("fetching a training batch", int(news))
            news = News(functools.reduce(operator.or_, everyones))
            if ending := news & News.NO_BATCH or news & News.LAST_BATCH:
                self.done |= ending is News.LAST_BATCH
                if len(out := [rank for rank, theirs in enumerate(everyones) if theirs & ending]) < len(everyones):
                    self._warn(out, number - (ending is News.NO_BATCH))
        if News.NO_BATCH in news:
            raise StopIteration
        return batch

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = fetcher
        advance(fetcher if pulls_its_own_batches(fetcher) else self)

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop
        fetcher = loop._data_fetcher
        setup_data()
        if loop._data_fetcher is fetcher:
            return
        is_exact = all(map(_has_exact_length, loop._combined_loader.flattened))
        mine = (loop.max_batches, is_exact, loop._data_fetcher.length)
        counts, are_exact, lengths = zip(*self.context.control.sync("counting training batches", mine), strict=True)
        self._lengths_are_exact, self._uneven_end = all(are_exact), min(counts) if len(set(lengths)) > 1 else None
        if min(counts) < max(counts) < float("inf"):
            loop.max_batches = int(min(counts))
            self._warn([rank for rank, count in enumerate(counts) if count == min(counts)], loop.max_batches)
            if isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None:
                trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))

    def _warn(self, ranks: list[int], count: int) -> None:
        if not self._has_warned and self.trainer.is_global_zero:
            log.warning(
                f"{name_ranks(ranks).capitalize()} ran out of training data after {count} batches, before the others. "
                "Every rank ends its epochs there, and the others' remaining batches are left out."
            )
        self._has_warned = True

    def _agree_to_validate(self, fetcher: Any) -> bool:
        trainer, control = self.trainer, self.context.control
        decision, vote, self._time_is_up = self._should_validate(fetcher), self._time_is_up, None
        if trainer._val_check_time_interval is not None:
            has_vote = vote is not None and not trainer.should_stop
            decision = vote if has_vote else any(control.sync("checking the time for validation", decision))
        if decision or self._epoch_loop._is_training_done or trainer.should_stop:
            control.log.expect_nothing()
        return bool(decision)

    def _note_sigterm(self, number: int, frame: Any) -> None:
        launcher = self.trainer.strategy.launcher
        if News.TERMINATE not in self._signals and launcher is not None:
            launcher.kill(number)
        self._signals |= News.TERMINATE

    def _with_exit_status(self, run: Callable[[], Any]) -> Any:
        """Lightning's job fails unless rank 0 got the SIGTERM. After a clean exit, a forking parent waits for ever."""
        try:
            return run()
        except SystemExit as leaving:
            is_clean = News.TERMINATE in self._signals and self.trainer.strategy._start_method == "popen"
            if self.trainer.received_sigterm and self.trainer.is_global_zero and not is_clean:
                leaving.code = leaving.code or 1
            raise

    def _note_requeue(self, number: int, frame: Any) -> None:
        self._signals |= News.REQUEUE


def _has_exact_length(loader: Any) -> bool:
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple)
    if (share := share_of(loader)) is not None:
        return not share.draws_alone and length_of(share) is not None
    batches = loader.batch_sampler
    return type(batches.sampler if type(batches) is data.BatchSampler else batches or loader.sampler) in _EXACT_SAMPLERS

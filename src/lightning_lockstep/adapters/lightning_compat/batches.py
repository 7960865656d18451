"""Keeps the Trainer's loops together: the same batches, validations, signals and stops on every rank."""

import enum
import functools
import logging
import operator
import signal
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import data

from lightning_lockstep.adapters.lightning_compat.evaluation import pulls_its_own_batches
from lightning_lockstep.adapters.lightning_compat.patches import Safeguard
from lightning_lockstep.comm import name_ranks
from lightning_lockstep.context import ParallelContext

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
        self._lengths: list[tuple[float, bool, bool]] = []
        self._has_warned = self.done = self._ends_here = False
        self.wrap(trainer.fit_loop, "setup_data", self._setup_data)
        self.wrap(self._epoch_loop, "advance", self._advance)
        self.set(self._epoch_loop, "_should_check_val_fx", self._agree_to_validate)
        # Lightning's handlers run collectives wherever the signal finds each rank, and it broadcasts every batch.
        self.set(self._epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        self.set(trainer._signal_connector, "_sigterm_notifier_fn", self._note_sigterm)
        self.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._note_requeue)

    def news(self) -> News:
        """What this rank has to tell at the next sync point."""
        return News(self._signals | News.STOP * bool(self.trainer.should_stop) | News.LAST_BATCH * self._ends_here)

    def hear(self, everyones: Sequence[int]) -> News:
        news = News(functools.reduce(operator.or_, everyones))
        self.trainer.should_stop |= News.STOP in news
        if ending := news & News.NO_BATCH or news & News.LAST_BATCH:
            self._ends_here = False
            if len(out := [rank for rank, theirs in enumerate(everyones) if theirs & ending]) < len(everyones):
                self._warn(out, self._batch_number - (ending is News.NO_BATCH))
            if ending is News.LAST_BATCH:
                self.done = self._epoch_loop.batch_progress.is_last_batch = True
        return news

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
        self._batch_number = self._epoch_loop.batch_idx + 2
        self.done = self._ends_here = batch is not None and self._fetcher.done
        if self._must_agree_on_fetch():
            news = int(News.NO_BATCH * (batch is None) | News.LAST_BATCH * self._ends_here)
            if News.NO_BATCH in self.hear(self.context.control.sync("fetching a training batch", news)):
                raise StopIteration
        elif batch is None:
            raise StopIteration
        return batch

    def _must_agree_on_fetch(self) -> bool:
        """Otherwise every rank has this batch, and it is soon enough to hear after `training_step` if it is the last.

        Lightning reads a loader without a length one batch ahead. One with a length may break its word.
        """
        trainer = self.trainer
        if self._batch_number == 1 or self._epoch_loop.restarting or not self._lengths:
            return True
        if all(is_exact for _, is_exact, _ in self._lengths):
            return bool(self._batch_number == trainer.num_training_batches < max(self._lengths)[0])
        steps = (
            trainer.lightning_module.automatic_optimization
            and self._batch_number % trainer.accumulate_grad_batches == 0
        )
        return not (steps and all(reads_ahead for _, _, reads_ahead in self._lengths))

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
        mine = (loop.max_batches, is_exact, loop._data_fetcher.length is None)
        self._lengths = self.context.control.sync("counting training batches", mine)
        counts = [count for count, _, _ in self._lengths]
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

    def _note_requeue(self, number: int, frame: Any) -> None:
        self._signals |= News.REQUEUE


def _has_exact_length(loader: Any) -> bool:
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple)
    batches = loader.batch_sampler
    return type(batches.sampler if type(batches) is data.BatchSampler else batches or loader.sampler) in _EXACT_SAMPLERS

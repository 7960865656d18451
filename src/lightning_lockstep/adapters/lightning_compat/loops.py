"""Keeps the Trainer's loops in step: the same batches, skips, signals and stops on every rank."""

import enum
import functools
import logging
import operator
import signal
from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.lightning_compat.evaluation import guard_evaluation, pulls_its_own_batches
from lightning_lockstep.adapters.lightning_compat.logs import Logs
from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.adapters.lightning_compat.samplers import guard_samplers
from lightning_lockstep.agreement import Safeguards, meet
from lightning_lockstep.comm import name_ranks

log = logging.getLogger(__name__)


class _News(enum.IntFlag):
    LAST_BATCH = enum.auto()
    NO_BATCH = enum.auto()
    STOP = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()


_NEWS_RANGE = 2 ** len(_News)
_UNEVEN_EVALUATION = (
    "Ranks can have unequal numbers of evaluation batches, so a step or batch hook must make no collective call. "
    "Safeguards(exact_evaluation=False) pads the data set instead."
)


def guard_loops(trainer: Any, safeguards: Safeguards, patches: Patches, sync_buffers: Callable[[], None]) -> None:
    guard_samplers(trainer, safeguards, patches)
    if trainer.world_size == 1:
        return
    logs = Logs(trainer, patches) if safeguards.match_logs else None
    guard_evaluation(trainer, safeguards, patches, sync_buffers)
    steps = _Steps(trainer, safeguards, logs)
    epoch_loop = trainer.fit_loop.epoch_loop
    if safeguards.even_batches:
        patches.wrap(trainer.fit_loop, "setup_data", steps.setup_data)
        patches.wrap(epoch_loop, "advance", steps.advance)
        patches.wrap(epoch_loop, "_should_check_val_fx", steps.should_validate)
        # Lightning's handlers run collectives wherever the signal finds each rank, and it broadcasts every batch.
        patches.set(epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        patches.set(trainer._signal_connector, "_sigterm_notifier_fn", steps.note_sigterm)
        patches.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", steps.note_requeue)
        patches.wrap(epoch_loop.val_loop, "run", functools.partial(steps.then_share, "the end of validation"))
        patches.wrap(trainer.fit_loop, "on_advance_end", functools.partial(steps.then_share, "the end of an epoch"))
    if safeguards.skip_together:
        patches.set(epoch_loop.automatic_optimization, "_training_step", steps.training_step)
    if logs:  # before ModelCheckpoint reads them
        for loop in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
            patches.wrap(loop, "run", functools.partial(steps.then_share, "the end of a training step"))
    if safeguards.even_batches or logs:
        patches.wrap(trainer._logger_connector, "on_batch_end", steps.end_batch)


class _Steps:
    def __init__(self, trainer: Any, safeguards: Safeguards, logs: Logs | None) -> None:
        self._trainer, self._safeguards, self._logs = trainer, safeguards, logs
        self._signals = _News(0)
        self._call_strategy_hook = trainer.strategy.namespace.find("trainer.call:_call_strategy_hook")
        self._has_warned = False

    def setup_data(self, setup_data: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        fetcher = loop._data_fetcher
        setup_data()
        if loop._data_fetcher is fetcher or loop.max_batches == float("inf"):
            return
        counts = meet("counting training batches", loop.max_batches)
        if min(counts) < max(counts):
            self._warn([rank for rank, count in enumerate(counts) if count == min(counts)], min(counts))
            loop.max_batches = min(counts)
            if isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None:
                trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))

    def advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        advance(fetcher if pulls_its_own_batches(fetcher) else _EvenFetcher(fetcher, self._agree_on_batch))

    def _agree_on_batch(self, mine: _News) -> _News:
        """Unsized loaders are read one batch ahead, so that an epoch's last batch is known as such on every rank."""
        everyones = meet("fetching a training batch", mine)
        news = _union(everyones)
        ending = _News.NO_BATCH if news & _News.NO_BATCH else _News.LAST_BATCH
        out = [rank for rank, theirs in enumerate(everyones) if theirs & ending]
        if 0 < len(out) < len(everyones):
            self._warn(out, self._trainer.fit_loop.epoch_loop.batch_idx + 1 + (ending is _News.LAST_BATCH))
        return news

    def _warn(self, ranks: list[int], count: int) -> None:
        if not self._has_warned and self._trainer.is_global_zero:
            log.warning(
                f"{name_ranks(ranks).capitalize()} ran out of training data after {count} batches, before the others. "
                "Every rank ends its epochs there, and the others' remaining batches are left out."
            )
        self._has_warned = True

    def should_validate(self, should_validate: Callable[[Any], bool], fetcher: Any) -> bool:
        decision = should_validate(fetcher)
        if self._trainer._val_check_time_interval is None:
            return decision
        return any(meet("checking the time for validation", decision))

    def training_step(self, kwargs: Any) -> Any:
        """Lightning's own refuses a None when there are several ranks."""
        trainer = self._trainer
        output = self._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        if any(meet("the end of training_step", output is None)):
            output = None
            trainer.strategy._skip_backward()
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        return loop.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

    def then_share(self, call: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._share(call)
        return result

    def end_batch(self, end_batch: Callable[[], None]) -> None:
        trainer = self._trainer
        if trainer.training:
            news = self._share("the end of a batch")
        else:
            news = self._share("the end of an evaluation batch", advice=_UNEVEN_EVALUATION)
        if self._logs:
            self._logs.in_batch = False
        end_batch()
        if news & _News.TERMINATE:
            trainer._signal_connector.received_sigterm = True
        if news & _News.REQUEUE and trainer.training:
            self._signals &= ~_News.REQUEUE
            connector = trainer._signal_connector
            type(connector)._slurm_sigusr_handler_fn(connector, signal.SIGUSR1, None)

    def _share(self, call: str, **keywords: str) -> _News:
        """One meeting carries the loop's news, and which logged values are to be combined."""
        mine = self._signals | (_News.STOP if self._trainer.should_stop and self._safeguards.even_batches else 0)
        checksum = self._logs.step_checksum() if self._logs else 0
        notes = [divmod(note, _NEWS_RANGE) for note in meet(call, checksum * _NEWS_RANGE + mine, **keywords)]
        if self._logs:
            self._logs.sync_step_values([checksum for checksum, _ in notes])
        news = _union([theirs for _, theirs in notes])
        self._trainer.should_stop |= bool(news & _News.STOP)
        return news

    def note_sigterm(self, number: int, frame: Any) -> None:
        launcher = self._trainer.strategy.launcher
        if not self._signals & _News.TERMINATE and launcher is not None:
            launcher.kill(number)
        self._signals |= _News.TERMINATE

    def note_requeue(self, number: int, frame: Any) -> None:
        self._signals |= _News.REQUEUE


class _EvenFetcher:
    """Ends where the first rank's data ends."""

    def __init__(self, fetcher: Any, agree: Callable[[_News], _News]) -> None:
        self._fetcher, self._agree = fetcher, agree
        self.done = False

    def __next__(self) -> Any:
        batch = next(self._fetcher, None)
        news = self._agree(_News.NO_BATCH if batch is None else _News.LAST_BATCH if self._fetcher.done else _News(0))
        if news & _News.NO_BATCH:
            raise StopIteration
        self.done = bool(news & _News.LAST_BATCH)
        return batch


def _union(everyones: list[int]) -> _News:
    return _News(functools.reduce(operator.or_, everyones))

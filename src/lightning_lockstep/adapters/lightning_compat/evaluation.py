"""Evaluation that counts each sample once, although that leaves ranks with unequal numbers of batches.

Note [Idle turns]
A rank that has run out of batches takes idle turns until all have. It runs none of the user's code in them, but keeps
the loop's books and comes to its sync points, where it gets the others' logged values and serves them its shards.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lockstep.adapters.lightning_compat.patches import Safeguard
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Control

_IDLE = object()
_FINISHED = 2**62


def pulls_its_own_batches(fetcher: Any) -> bool:
    """Whether the step takes a `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


class SyncedBuffers(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext, sync_buffers: Callable[[], None]) -> None:
        super().__init__(trainer, context)
        for loop in evaluation_loops(trainer):
            self.wrap(loop, "on_run_start", _then, sync_buffers)


class ExactEvaluation(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        control, predict_loop = context.control, trainer.predict_loop
        for loop in evaluation_loops(trainer):
            self.wrap(loop, "setup_data", _setup_data, control, loop, "_max_batches")
            self.wrap(loop, "reset", _take_turns, control, loop)
            self.wrap(loop, "_evaluation_step", _step_or_idle, loop)
        self.wrap(predict_loop, "setup_data", _setup_data, control, predict_loop, "max_batches")
        self.wrap(predict_loop, "on_run_end", _then, partial(control.sync, "the end of prediction"))
        self.set(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)


def evaluation_loops(trainer: Any) -> tuple[Any, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


def _then(first: Callable[[], object], method: Callable[[], Any]) -> Any:
    first()
    return method()


def _setup_data(control: Control, loop: Any, counts: str, setup_data: Callable[[], None]) -> None:
    """All ranks expect the most batches that any has, so that none skips the loop."""
    before = getattr(loop, counts)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*but local rank has zero length")
        setup_data()
    if getattr(loop, counts) is not before:
        everyones = control.sync(f"counting the batches of {len(getattr(loop, counts))} loaders", getattr(loop, counts))
        setattr(loop, counts, [max(column) for column in zip(*everyones, strict=True)])


def _take_turns(control: Control, loop: Any, reset: Callable[[], None]) -> None:
    reset()
    if not pulls_its_own_batches(loop._data_fetcher):
        loop._data_fetcher = _TurnFetcher(control, loop._data_fetcher)


class _TurnFetcher:
    """Yields a batch or an idle turn for as long as any rank has batches, one loader after the other."""

    def __init__(self, control: Control, fetcher: Any) -> None:
        self._control, self._fetcher = control, fetcher
        self._held: Any = None
        self.done = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> tuple[Any, int, int]:
        self._held = self._held or next(self._fetcher, None)
        # Twice the loader's index, plus one if that batch is this rank's last.
        mine = _FINISHED if self._held is None else 2 * self._held[2] + bool(self._fetcher.done)
        everyones = self._control.sync("fetching an evaluation batch", mine)
        self._control.log.expect_nothing()  # batches may be uneven, so every call is checked
        if min(everyones) == _FINISHED:
            raise StopIteration
        loader = min(everyones) // 2
        self.done = all(theirs in (_FINISHED, 2 * loader + 1) for theirs in everyones)
        if mine // 2 != loader:
            return _IDLE, 0, loader
        turn: tuple[Any, int, int] = self._held
        self._held = None
        return turn


def _step_or_idle(loop: Any, step: Callable[..., None], batch: Any, batch_idx: int, loader: int, iterator: Any) -> None:
    """See Note [Idle turns]."""
    if batch is not _IDLE:
        step(batch, batch_idx, loader, iterator)
        return
    trainer, connector = loop.trainer, loop.trainer._logger_connector
    connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
    connector.on_batch_end()
    if not trainer.sanity_checking:
        loop._has_run = True
        connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
        loop._seen_batches_per_dataloader[loader] += 1
    if not loop.batch_progress.is_last_batch and trainer.received_sigterm:
        raise trainer.strategy.namespace.find("utilities.exceptions:SIGTERMException")

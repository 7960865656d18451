"""Evaluation that counts each sample once, and still runs all code that Lightning's padding kept alive.

Note [Idle turns]
A rank that has run out of batches takes idle turns until all have. It runs none of the user's code in them, but keeps
the loop's books and comes to its sync points, where it gets the others' logged values and serves them its shards. If it
has a spare batch (see Note [Padding]) it runs that instead when it has had no other, or when the others call a
collective.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from lightning_lockstep.context import ParallelContext, Shares
from lightning_lockstep.control import Control
from lightning_lockstep.data.order import share_of
from lightning_lockstep.evaluation.gathers import DirectCalls
from lightning_lockstep.evaluation.padding import Unpadded, is_padded
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.trainer.metrics import updates_undone
from lightning_lockstep.strategies.trainer.safeguard import Safeguard

_FINISHED = 2**62


class _Idle(NamedTuple):
    spare: tuple[Any, int, int] | None = None
    must_run: bool = False


def pulls_its_own_batches(fetcher: Any) -> bool:
    """Whether the step takes a `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


def evaluation_loops(trainer: Any) -> tuple[Any, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


class SyncedBuffers(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext, sync_buffers: Callable[[], None]) -> None:
        super().__init__(trainer, context)
        for loop in evaluation_loops(trainer):
            self.wrap(loop, "on_run_start", _then, sync_buffers)


class ExactEvaluation(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        predict_loop = trainer.predict_loop
        self._unpadded: weakref.WeakKeyDictionary[Any, Unpadded] = weakref.WeakKeyDictionary()
        self._direct_calls = self.enter_context(DirectCalls(context))
        for loop in evaluation_loops(trainer):
            self.wrap(loop, "setup_data", self._setup_data, loop, "_max_batches")
            self.wrap(loop, "reset", self._take_turns, loop)
            self.wrap(loop, "_evaluation_step", self._step_or_idle, loop)
            self.wrap(loop, "on_run_end", self._end, loop)
        if context.safeguards.exact_evaluation:
            self.wrap(trainer._data_connector, "_prepare_dataloader", self._prepare)
        self.wrap(trainer.fit_loop.epoch_loop, "advance", self._train)
        self.wrap(predict_loop, "setup_data", self._setup_data, predict_loop, "max_batches")
        self.wrap(predict_loop, "on_run_end", _then, partial(context.control.sync, "the end of prediction"))

    def _prepare(self, prepare: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any) -> Any:
        if mode in ("train", "predict"):
            return prepare(dataloader, shuffle=shuffle, mode=mode)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Using `DistributedSampler` with the dataloaders")
            loader = prepare(dataloader, shuffle=shuffle, mode=mode)
        if loader is not dataloader:
            sampler = share_of(loader) or getattr(loader.batch_sampler, "sampler", loader.sampler)
            if isinstance(sampler, DistributedSampler) and is_padded(sampler):
                self._unpadded[loader] = Unpadded(loader, sampler)
        return loader

    def _setup_data(self, loop: Any, counts: str, setup_data: Callable[[], None]) -> None:
        """All ranks expect the most batches that any has, so that none skips the loop."""
        before = getattr(loop, counts)
        with warnings.catch_warnings(), Patches() as patches:
            warnings.filterwarnings("ignore", message=".*but local rank has zero length")
            patches.set(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
            setup_data()
        if (mine := getattr(loop, counts)) is not before:
            everyones = self.context.control.sync(f"counting the batches of {len(mine)} loaders", mine)
            setattr(loop, counts, [max(column) for column in zip(*everyones, strict=True)])
            if any(theirs[:-1] != mine[:-1] or math.inf in theirs[:-1] for theirs in everyones):
                for share in filter(None, map(share_of, loop._combined_loader.flattened[1:])):
                    share.draws_alone = True

    def _take_turns(self, loop: Any, reset: Callable[[], None]) -> None:
        shares, job = self._shares_of(loop), self.context.job
        for index, share in shares.items():
            share.limit, share.is_paired = loop.max_batches[index], not loop._is_sequential
        if shares:
            job.shares = Shares.UNEVEN
            self._direct_calls.watch()
        reset()
        if not pulls_its_own_batches(loop._data_fetcher):
            loop._data_fetcher = _TurnFetcher(
                self.context.control, loop._data_fetcher, shares if loop._is_sequential else {}
            )

    def _shares_of(self, loop: Any) -> dict[int, Unpadded]:
        """By the index of their loader."""
        known = {id(loader): share for loader, share in self._unpadded.items()}
        return {i: known[id(loader)] for i, loader in enumerate(loop._combined_loader.flattened) if id(loader) in known}

    def _train(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self.context.job.shares is not Shares.EVEN:
            self.context.job.shares = Shares.EVEN
            self._direct_calls.close()
        advance(fetcher)

    def _step_or_idle(
        self, loop: Any, step: Callable[..., None], batch: Any, batch_idx: int, loader: int, iterator: Any
    ) -> None:
        """See Note [Idle turns]."""
        if not isinstance(batch, _Idle):
            step(batch, batch_idx, loader, iterator)
            return
        trainer, connector, job = self.trainer, self.trainer._logger_connector, self.context.job
        if batch.spare is not None and (batch.must_run or job.control.stand_by("the end of an evaluation batch")):
            loop._data_fetcher.has_run_spare = True
            with job.showing(Shares.PADDING), updates_undone():
                step(*batch.spare, iterator)
            return
        connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        connector.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1
        if not loop.batch_progress.is_last_batch and trainer.received_sigterm:
            raise trainer.strategy.namespace.find("utilities.exceptions:SIGTERMException")

    def _end(self, loop: Any, end: Callable[[], Any]) -> Any:
        fetcher, job = loop._data_fetcher, self.context.job
        if not (shares := self._shares_of(loop).values()):
            return end()
        takes_turns = isinstance(fetcher, _TurnFetcher) and loop._is_sequential
        kept = [s for s in shares if s.padded_batch is not None and s.padded_batch < s.limit]
        counted = [share.rows for share in kept if not (share.is_spare and takes_turns)]
        has_run_spare = takes_turns and fetcher.has_run_spare
        everyones = self.context.control.sync("the end of the evaluation batches", (counted, has_run_spare))
        if not self.trainer.sanity_checking:
            _warn(self.context, [rows for theirs, _ in everyones for rows in theirs], any(ran for _, ran in everyones))
        has_only_padding = has_run_spare and not fetcher.loaders_run
        with job.showing(Shares.ONLY_PADDING) if has_only_padding else contextlib.nullcontext():
            return end()


def _warn(context: ParallelContext, counted: list[int], has_run_spare: bool) -> None:
    if counted:
        context.warn_once(
            "padded batch",
            f"An evaluation set of {counted[0]} rows does not divide among {context.world.size} ranks, and without "
            "padding a batch would be too small, or of another size than drop_last or a CombinedLoader needs. So it is "
            "padded as in Lightning, and a few rows count twice. For exact numbers, choose a batch size of at least 3 "
            "without drop_last, or evaluate on fewer ranks; join outputs with lockstep.all_gather_uneven.",
        )
    if has_run_spare:
        context.warn_once(
            "spare batch",
            "An evaluation set has too few rows to give every rank as many batches as the code needs, so some ranks "
            "run a batch of padding, as in Lightning. self.log(sync_dist=True) and torchmetrics leave it out, but what "
            "you collect yourself has those rows twice. Join outputs with lockstep.all_gather_uneven, or use a larger "
            "batch size or fewer ranks.",
        )


def _then(first: Callable[[], object], method: Callable[[], Any]) -> Any:
    first()
    return method()


class _TurnFetcher:
    """Yields a batch or an idle turn for as long as any rank has batches, one loader after the other."""

    def __init__(self, control: Control, fetcher: Any, shares: dict[int, Unpadded]) -> None:
        self._control, self._fetcher, self._shares = control, fetcher, shares
        self._held: Any = None
        self.loaders_run: set[int] = set()
        self.done = self.has_run_spare = False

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
            return _Idle(), 0, loader
        turn: tuple[Any, int, int] = self._held
        self._held = None
        if (share := self._shares.get(loader)) is not None and share.is_spare and share.padded_batch == turn[1]:
            return _Idle(turn, must_run=loader not in self.loaders_run), 0, loader
        self.loaders_run.add(loader)
        return turn

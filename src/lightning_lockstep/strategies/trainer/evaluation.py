"""Runs the Trainer's evaluation loops without padding, with the parts in the `evaluation` package."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.order import dealt_sampler_of
from lightning_lockstep.data.padding import Unpadded, pair, share_of
from lightning_lockstep.evaluation.batches import PADDED_FOR_STEP, Settled, UnevenBatches
from lightning_lockstep.evaluation.collected import Collected
from lightning_lockstep.evaluation.direct_calls import UnevenShapes
from lightning_lockstep.evaluation.spare import after_stand_ins_only
from lightning_lockstep.evaluation.turns import Idle, Turn, TurnFetcher
from lightning_lockstep.numerics.same_batch import compare_in_evaluation, fingerprint
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.trainer.last_batches import pulls_its_own_batches, settle, users_objects

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.prediction_loop import _PredictionLoop

T = TypeVar("T")

END_OF_EVALUATION_BATCH = "the end of an evaluation batch"


def evaluation_loops(trainer: "Trainer") -> tuple["_EvaluationLoop", ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


class ExactEvaluation:
    """Its methods come in the order of an evaluation. Each `stock` is the method of Lightning's that it stands for."""

    def __init__(
        self, trainer: "Trainer", namespace: Namespace, context: ParallelContext, uneven_shapes: UnevenShapes
    ) -> None:
        self._namespace = namespace
        self._trainer = trainer
        self._context = context
        self._uneven = UnevenBatches(context, uneven_shapes)
        self._collected = Collected(context)
        self._first_batches: list[list[float]] = []  # their fingerprints, if ranks must share them

    def count_batches(
        self, loop: "_EvaluationLoop | _PredictionLoop", attribute: str, stock: Callable[[], None]
    ) -> None:
        """Make all ranks expect the most batches that any has, so that none skips the loop.

        `attribute` is where the loop keeps the number for each loader.
        """
        before = getattr(loop, attribute)
        with warnings.catch_warnings(), Patches() as patches:
            warnings.filterwarnings("ignore", message=".*but local rank has zero length")
            patches.set(self._trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
            stock()
        mine = getattr(loop, attribute)
        if mine is before:
            return
        everyones = self._context.control.sync(f"counting the batches of {len(mine)} loaders", mine)
        setattr(loop, attribute, [max(column) for column in zip(*everyones, strict=True)])
        if any(theirs[:-1] != mine[:-1] or math.inf in theirs[:-1] for theirs in everyones):
            # Rank 0 may come to a later loader too late to draw its order for the others.
            for dealt in filter(None, map(dealt_sampler_of, _loaders(loop)[1:])):
                dealt.draws_alone = True

    def take_turns(self, loop: "_EvaluationLoop", stock: Callable[[], None]) -> None:
        loaders = _loaders(loop)
        unpadded = [share for share in map(share_of, loaders) if isinstance(share, Unpadded)]
        if not loop._is_sequential:
            pair(loaders)
        if unpadded:
            self._uneven.shapes.begin()
        self._collected.clear()
        stock()
        fetcher = loop._data_fetcher
        if fetcher is None:
            return
        if not pulls_its_own_batches(fetcher):
            vars(loop)["_data_fetcher"] = TurnFetcher(self._context.control, fetcher, partial(self._settle, loop))
        elif any(share.has_spare_ranks for share in unpadded):
            for share in unpadded:
                share.keeps_padding |= share.has_spare_ranks
            self._context.notice("repeated_rows", PADDED_FOR_STEP.format(self._context.dims.batch.size))

    def _settle(self, loop: "_EvaluationLoop", turn: Turn) -> tuple[Turn, Settled]:
        assert loop._combined_loader is not None
        loaders = _loaders(loop)[turn.loader_index] if loop._is_sequential else loop._combined_loader.iterables
        batch, settled = settle(self._uneven, loaders, _loaders(loop), turn.batch, turn.batch_index, is_training=False)
        if settled.is_uneven:
            self._uneven.shapes.begin()
        self._collected.may_have_stand_ins |= settled.has_spare_ranks
        return turn._replace(batch=batch), settled

    def step_or_idle(
        self,
        loop: "_EvaluationLoop",
        stock: Callable[..., None],
        batch: object,
        batch_index: int,
        loader: int,
        iterator: object,
    ) -> None:
        """See Note [Idle turns]."""
        if not isinstance(batch, Idle):
            if batch_index == 0 and self._context.dims.same_batch.size > 1:
                self._first_batches.append(fingerprint(batch, self._context.device).tolist())
            with self._uneven.shapes.watching(batch, is_training=False) if batch_index == 0 else nullcontext():
                stock(batch, batch_index, loader, iterator)
        elif batch.spare and (batch.must_run or self._context.control.others_call_before(END_OF_EVALUATION_BATCH)):
            turns: TurnFetcher = vars(loop)["_data_fetcher"]
            turns.has_run_spare = True
            with (
                self._uneven.running(turns.settled, is_training=False),
                self._collected.noting(users_objects(self._trainer)),
            ):
                stock(*batch.spare, iterator)
        else:
            self._idle(loop, loader)

    def end(self, loop: "_EvaluationLoop", stock: Callable[[], T]) -> T:
        if self._context.dims.same_batch.size > 1:
            first_batches, self._first_batches = self._first_batches, []
            compare_in_evaluation(self._context, first_batches)
        turns: object = loop._data_fetcher
        has_only_stand_ins = isinstance(turns, TurnFetcher) and turns.has_run_spare and not turns.loaders_run
        if has_only_stand_ins:  # the hooks that follow count on having had a batch
            self._collected.forget_additions()
        self._collected.take_back(users_objects(self._trainer))
        with after_stand_ins_only() if has_only_stand_ins else nullcontext():
            return stock()

    def end_prediction(self, stock: Callable[[], T]) -> T:
        """A rank that has finished serves its shards here, to those that have more batches."""
        self._context.control.sync("the end of prediction")
        return stock()

    def _idle(self, loop: "_EvaluationLoop", loader: int) -> None:
        """Do what Lightning's step does, without the user's code."""
        trainer = self._trainer
        connector = trainer._logger_connector
        connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        connector.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1
        if not loop.batch_progress.is_last_batch and trainer.received_sigterm:
            raise self._namespace.find("utilities.exceptions:SIGTERMException")


def _loaders(loop: "_EvaluationLoop | _PredictionLoop") -> list[object]:
    assert loop._combined_loader is not None
    return loop._combined_loader.flattened

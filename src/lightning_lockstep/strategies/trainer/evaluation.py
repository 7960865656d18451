"""Runs the Trainer's evaluation loops without padding, with the parts in the `evaluation` package."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.order import dealt_sampler_of
from lightning_lockstep.evaluation.direct_calls import UnevenShapes
from lightning_lockstep.evaluation.padding import Unpadded, is_padded
from lightning_lockstep.evaluation.spare import Padding, metric_updates_undone, working_on
from lightning_lockstep.evaluation.turns import Idle, TurnFetcher, warn_of_padding
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.contract import Namespace

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.prediction_loop import _PredictionLoop

T = TypeVar("T")

END_OF_EVALUATION_BATCH = "the end of an evaluation batch"


class _PaddingSeen(NamedTuple):
    # The number of rows of each set whose padding this rank has counted.
    padded_sets: list[int]
    has_run_spare: bool


def pulls_its_own_batches(fetcher: object) -> bool:
    """Whether the step takes a `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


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
        self._uneven_shapes = uneven_shapes
        self._unpadded: weakref.WeakKeyDictionary[DataLoader[Any], Unpadded] = weakref.WeakKeyDictionary()

    def without_padding(self, given: object, split: Callable[[], Any]) -> object:
        """Split the `given` loader, and take out the rows that were repeated for that."""
        if not self._context.safeguards.exact_evaluation:
            return split()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Using `DistributedSampler` with the dataloaders")
            loader = split()
        if loader is not given:
            sampler = dealt_sampler_of(loader) or getattr(loader.batch_sampler, "sampler", loader.sampler)
            if isinstance(sampler, DistributedSampler) and is_padded(sampler):
                self._unpadded[loader] = Unpadded(loader, sampler)
        return loader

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
        unpadded = self._unpadded_of(loop)
        for index, batches in unpadded.items():
            batches.limit = loop.max_batches[index]
            batches.is_paired = not loop._is_sequential
        if unpadded:
            self._uneven_shapes.begin()
        stock()
        fetcher = loop._data_fetcher
        if fetcher is not None and not pulls_its_own_batches(fetcher):
            vars(loop)["_data_fetcher"] = TurnFetcher(
                self._context.control, fetcher, unpadded if loop._is_sequential else {}
            )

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
            stock(batch, batch_index, loader, iterator)
        elif batch.spare and (batch.must_run or self._context.control.others_call_before(END_OF_EVALUATION_BATCH)):
            vars(loop)["_data_fetcher"].has_run_spare = True
            with working_on(Padding.SPARE_BATCH), metric_updates_undone():
                stock(*batch.spare, iterator)
        else:
            self._idle(loop, loader)

    def end(self, loop: "_EvaluationLoop", stock: Callable[[], T]) -> T:
        unpadded = self._unpadded_of(loop).values()
        if not unpadded:
            return stock()
        fetcher: object = loop._data_fetcher
        turns = fetcher if isinstance(fetcher, TurnFetcher) and loop._is_sequential else None
        padded = [each for each in unpadded if each.padded_batch is not None and each.padded_batch < each.limit]
        mine = _PaddingSeen(
            padded_sets=[each.rows for each in padded if turns is None or not each.is_spare],
            has_run_spare=turns is not None and turns.has_run_spare,
        )
        everyones = self._context.control.sync("the end of the evaluation batches", mine)
        if not self._trainer.sanity_checking:
            padded_sets = [rows for theirs in everyones for rows in theirs.padded_sets]
            warn_of_padding(self._context, padded_sets, any(theirs.has_run_spare for theirs in everyones))
        has_only_padding = turns is not None and turns.has_run_spare and not turns.loaders_run
        with working_on(Padding.WHOLE_EVALUATION if has_only_padding else Padding.NONE):
            return stock()

    def end_prediction(self, stock: Callable[[], T]) -> T:
        """A rank that has finished serves its shards here, to those that have more batches."""
        self._context.control.sync("the end of prediction")
        return stock()

    def before_training(self) -> None:
        if self._uneven_shapes.are_expected:
            self._uneven_shapes.end()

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

    def _unpadded_of(self, loop: "_EvaluationLoop") -> dict[int, Unpadded]:
        """By the index of their loader."""
        known = {id(loader): batches for loader, batches in self._unpadded.items()}
        return {index: known[id(loader)] for index, loader in enumerate(_loaders(loop)) if id(loader) in known}


def _loaders(loop: "_EvaluationLoop | _PredictionLoop") -> list[object]:
    assert loop._combined_loader is not None
    return loop._combined_loader.flattened

"""Runs the Trainer's training batches that do not divide among the ranks. See Note [Padding]."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.padding import Share, Unpadded, pair, share_of
from lightning_lockstep.evaluation.batches import PADDED_FOR_STEP, Settled, UnevenBatches
from lightning_lockstep.evaluation.collected import Collected
from lightning_lockstep.evaluation.direct_calls import UnevenShapes
from lightning_lockstep.evaluation.gathering_code import may_gather

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def pulls_its_own_batches(fetcher: object) -> bool:
    """Whether the step takes a `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


def users_objects(trainer: "Trainer") -> list[object]:
    """The module, and the callbacks that are not Lightning's or ours."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own = [each for each in callbacks if not type(each).__module__.startswith(("lightning", "pytorch_lightning"))]
    return [trainer.lightning_module, *own]


def settle(
    uneven: UnevenBatches, nested: object, loaders: list[object], batch: Any, index: int, is_training: bool
) -> tuple[Any, Settled]:
    """Return the batch to run. It has the structure of `nested`, whose leaves are among the `loaders`."""
    found: list[tuple[object, Any]] = []
    _map_batches(lambda loader, its: found.append((loader, its)), nested, loaders, batch, rebuilds=False)
    settled = uneven.settle([share_of(loader) for loader, _ in found], [its for _, its in found], index, is_training)
    if any(new is not old for new, (_, old) in zip(settled.batches, found, strict=True)):
        batches = iter(settled.batches)
        batch = _map_batches(lambda *_: next(batches), nested, loaders, batch, rebuilds=True)
    return batch, settled


def _map_batches(
    change: Callable[[object, Any], Any], nested: Any, loaders: list[object], batch: Any, rebuilds: bool
) -> Any:
    if any(nested is loader for loader in loaders):
        return change(nested, batch)
    keys = nested if isinstance(nested, Mapping) else range(len(nested))
    changed = {key: _map_batches(change, nested[key], loaders, batch[key], rebuilds) for key in keys}
    if not rebuilds or isinstance(nested, Mapping):
        return changed
    return getattr(batch, "_make", type(batch))(changed.values())


class LastBatches:
    """It also stands in for the training loop's fetcher."""

    def __init__(self, trainer: "Trainer", context: ParallelContext, shapes: UnevenShapes) -> None:
        self._trainer = trainer
        self._context = context
        self._shapes = shapes
        self._uneven = UnevenBatches(context, shapes)
        self._collected = Collected(context, is_training=True)
        self._shares: list[Share] = []
        self._has_watched = False
        self._watches = False
        self._has_had_uneven_batch = False  # in this epoch
        self._fetcher: Any = None
        self._step = contextlib.ExitStack()

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)

    def start_epoch(self) -> None:
        loaders = self._combined_loader.flattened
        self._shares = [share for share in map(share_of, loaders) if share is not None]
        self._watches = self._context.dims.batch.size > 1 and (bool(self._shares) or not self._has_watched)
        self._collected.put_back()
        self._collected.clear()
        pair(loaders)

    def train(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        """Fetch a batch and train on it."""
        if self._shapes.are_expected:
            self._shapes.end()
        if pulls_its_own_batches(fetcher):
            self._train_on_iterator(stock, fetcher)
        elif self._watches or self._shares or getattr(fetcher, "may_have_spare_ranks", False):
            self._fetcher = fetcher
            with self._step:
                stock(self)
        else:
            stock(fetcher)

    def __next__(self) -> Any:
        batch, *rest = next(self._fetcher)
        combined = self._combined_loader
        index = self._trainer.fit_loop.epoch_loop.batch_idx + 1  # Lightning's is still the last batch's
        if not self._has_watched and any(share.part_at(index) for share in self._shares):
            self._shapes.training_gathers |= may_gather(self._trainer.lightning_module, "training_step")
        if getattr(self._fetcher, "has_spare_ranks", False):  # their data has ended
            settled = Settled([], is_uneven=True, has_spare_ranks=True, is_spare=self._fetcher.is_spare)
        else:
            batch, settled = settle(
                self._uneven, combined.iterables, combined.flattened, batch, index, is_training=True
            )
        if settled.is_uneven:
            self._step.enter_context(self._uneven.running(settled, is_training=True))
            self._has_had_uneven_batch = True
            self._collected.may_have_stand_ins |= settled.has_spare_ranks
            if settled.is_spare:
                self._step.enter_context(self._collected.noting(users_objects(self._trainer)))
        elif self._watches:
            self._step.enter_context(self._shapes.watching(batch, is_training=True))
            self._watches = False
            self._has_watched = True
        return batch, *rest

    def end_epoch(self) -> None:
        if self._has_had_uneven_batch:  # the hooks that follow may gather what the steps have collected
            self._shapes.begin(is_training=True)
        self._has_had_uneven_batch = False
        self._collected.take_back(users_objects(self._trainer))

    def _train_on_iterator(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        """The step may take several batches, so it cannot be spare for one of them."""
        ranks = self._context.dims.batch.size
        for share in self._shares:
            share.keeps_padding |= isinstance(share, Unpadded) and share.has_spare_ranks
        first = fetcher.fetched
        if any(isinstance(share, Unpadded) and not share.keeps_padding for share in self._shares):
            with self._uneven.running(Settled([]), is_training=True):
                stock(fetcher)
        else:
            stock(fetcher)
        parts = (share.part_at(index) for share in self._shares for index in range(first, fetcher.fetched))
        if any(part.padded is None or part.ranks_with_rows < ranks for part in parts if part):
            self._context.notice("repeated_rows", PADDED_FOR_STEP.format(ranks))

    @property
    def _combined_loader(self) -> Any:
        return self._trainer.fit_loop._combined_loader

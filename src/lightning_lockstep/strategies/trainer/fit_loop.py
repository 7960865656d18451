"""The private names of Lightning that exact resumption needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_lockstep.patches import Patches


class FitLoop:
    """A Trainer's fit loop, in plain words."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop

    @property
    def combined_loader(self) -> Any:
        return self._fit._combined_loader

    @property
    def iterator(self) -> object:
        """A new object for each pass over the loaders."""
        return self.combined_loader._iterator

    @property
    def metrics(self) -> dict[str, Any]:
        """`trainer.callback_metrics` as it stands, without computing or reducing anything."""
        metrics: dict[str, Any] = self._trainer._logger_connector._callback_metrics
        return metrics

    @property
    def last_reload(self) -> float:
        epoch: float = self._fit._last_train_dl_reload_epoch
        return epoch

    @last_reload.setter
    def last_reload(self, epoch: float) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    def fetches_ahead(self) -> bool:
        """To know the last batch of a loader without a length, Lightning stays one batch ahead."""
        fetcher = self._fit._data_fetcher
        return fetcher is not None and fetcher.length is None and getattr(fetcher, "prefetch_batches", 0) > 0

    def step_fetches(self) -> bool:
        """Whether `training_step` takes a `dataloader_iter`, and so any number of batches."""
        return not hasattr(self._fit._data_fetcher, "prefetch_batches")

    def is_inside_validation(self) -> bool:
        """Its last hook, where ModelCheckpoint saves, counts as outside."""
        hook = self._trainer.lightning_module._current_fx_name
        return bool(self._trainer.validating and (self._trainer.interrupted or hook != "on_validation_end"))

    def unfinished_metrics(self) -> list[str]:
        """The names of what `self.log` is summing up over this training epoch."""
        metas = [item.meta for _, item in self._epoch._results.valid_items() if item.meta.on_epoch]
        return [meta.forked_name(on_step=False) for meta in metas]

    def has_validation_workers(self) -> bool:
        return any(loader._iterator is not None for loader in self._persistent_validation_loaders())

    def start_validation_workers(self) -> None:
        self._trainer.validating = True
        self._epoch.val_loop.setup_data()
        self._trainer.training = True
        for loader in self._persistent_validation_loaders():
            iter(loader)

    def _persistent_validation_loaders(self) -> list[Any]:
        loaders = getattr(self._epoch.val_loop._combined_loader, "flattened", ())
        return [loader for loader in loaders if isinstance(loader, DataLoader) and loader.persistent_workers]

    def restart_loaders(self) -> Iterator[Any]:
        """Begin a new pass, and return the iterator that the fetcher reads from."""
        iterator: Iterator[Any] = iter(self._fit._data_fetcher).iterator
        return iterator

    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    def drop_loader_states(self) -> None:
        """Those that Lightning has read from a checkpoint. They are rank 0's."""
        self._fit._combined_loader_states_to_load = []

    def end_restart(self) -> None:
        """Within the epoch. The fit loop's own flags last until that ends."""
        for loop in (self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def enter_mid_epoch(self) -> None:
        """The hooks at the start of the epoch have been called before the checkpoint."""
        self._fit._restart_stage = "restarted_mid_epoch"

    @contextlib.contextmanager
    def resuming(self, keeps_iterators: bool) -> Iterator[None]:
        """Inside, this decides whether the start of an epoch leaves the loaders' iterators alone."""
        with Patches() as patches:
            patches.set(self._fit, "_resuming_from_checkpoint", keeps_iterators)
            yield

    def finish_batch(self, validate: bool) -> None:
        """What follows `on_train_batch_end`: validation if it is due, and counters."""
        self._epoch._skip_next_val = not validate
        self._epoch.on_advance_end(self._fit._data_fetcher)

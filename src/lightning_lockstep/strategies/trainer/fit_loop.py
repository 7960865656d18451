"""The private names of Lightning that exact resumption needs."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from lightning_lockstep.data.order import length_of
from lightning_lockstep.patches import Patches

# In place of a hook's name, for what was logged only before the save. The hook's own key must keep its own options.
_BEFORE_SAVE = "before the save: "


class Tap:
    """Stands between the fetcher and the loaders, so that batches can be seen and put back.

    An item is what a CombinedLoader yields: a batch, its index and its loader's index.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self.unread: deque[Any] = deque()
        self.recent: deque[Any] = deque(maxlen=0)  # the last items, if it is given room for them
        self.on_next_batch: Callable[[object], None] | None = None  # it is called once

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        item = self.unread.popleft() if self.unread else next(self._iterator)
        if self.on_next_batch is not None:
            note, self.on_next_batch = self.on_next_batch, None
            note(item[0])
        self.recent.append(item)
        return item

    def peek(self) -> Any:
        """The next item, or None at the end."""
        if not self.unread and (item := next(self._iterator, None)) is not None:
            self.unread.append(item)
        return self.unread[0] if self.unread else None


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
        """The names of what `self.log` is summing up over this training epoch, and nothing has read yet."""
        items = [item for _, item in self._epoch._results.valid_items() if item.meta.on_epoch]
        return [item.meta.forked_name(on_step=False) for item in items if item._computed is None]

    def epoch_logs(self) -> dict[str, dict[str, Any]]:
        """This rank's sums of what has been logged for the training epoch."""
        logs = {}
        for key, item in self._epoch._results.valid_items():
            meta = item.meta
            if meta.on_epoch:
                logs[key] = {
                    "name": meta.name,
                    "epoch_name": meta.forked_name(on_step=False),
                    "value": item.value if item.is_tensor else None,
                    "weight": getattr(item, "cumulated_batch_size", None),
                    "metric": meta.metric_attribute,
                    "reduction": meta.reduce_fx.__name__,
                    "prog_bar": meta.prog_bar,
                    "logger": meta.logger,
                }
        return logs

    def set_epoch_log(self, key: str, log: Mapping[str, Any]) -> None:
        """Replace this rank's sum of a key that `epoch_logs` has."""
        item = self._epoch._results[key]
        item._computed = None
        if item.is_tensor:
            item.value = log["value"]
        if log["weight"] is not None:
            item.cumulated_batch_size = log["weight"]

    def add_epoch_log(self, key: str, log: Mapping[str, Any]) -> None:
        """Take all ranks' sum of a key that this run has not logged, under each name that can be monitored."""
        results = self._epoch._results
        value = log["value"]
        if value is None:
            value = dict(self._trainer.lightning_module.named_modules()).get(log["metric"])
        if value is None:
            return
        hook = _BEFORE_SAVE + key
        for name in dict.fromkeys((log["name"], log["epoch_name"])):
            is_shown = name == log["epoch_name"]
            type(results).log(  # without our wrapper or a `sync_dist_fn`, nothing combines it again
                results,
                hook,
                name,
                value,
                prog_bar=is_shown and log["prog_bar"],
                logger=is_shown and log["logger"],
                reduce_fx=log["reduction"],
                sync_dist=True,
                add_dataloader_idx=False,
                batch_size=1,
                metric_attribute=log["metric"],
            )
            self.set_epoch_log(f"{hook}.{name}", log)

    @contextlib.contextmanager
    def stepping_plateaus(self) -> Iterator[None]:
        """Inside, the end of an epoch steps ReduceLROnPlateau even in a restart, where Lightning lacks its metric."""

        def before_logging(log_epoch: Callable[[], None]) -> None:
            if self._fit.restarting and self._epoch._num_ready_batches_reached():
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            log_epoch()

        with Patches() as patches:
            patches.wrap(self._trainer._logger_connector, "update_train_epoch_metrics", before_logging)
            yield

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

    def restart_loaders(self) -> None:
        """Begin a new pass."""
        iter(self._fit._data_fetcher)

    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    def tap(self) -> Tap:
        """Tap the pass that has just begun."""
        fetcher = self._fit._data_fetcher
        tap = fetcher.iterator = Tap(fetcher.iterator)
        return tap

    @property
    def fetched_ahead(self) -> list[Any]:
        """The items that the fetcher has read, and not handed out."""
        items: list[Any] = getattr(self._fit._data_fetcher, "batches", [])
        return items

    def fetch_ahead(self, tap: Tap) -> None:
        """Put the fetcher one batch ahead again, if it needs that, after its batches have been taken away."""
        fetcher = self._fit._data_fetcher
        if self.fetches_ahead():
            fetcher.done = tap.peek() is None
            fetcher.batches = [] if fetcher.done else [next(tap)]

    @contextlib.contextmanager
    def hiding_streams(self) -> Iterator[None]:
        """Inside, the loaders from which Lightning would fetch ahead in this process seem to be empty."""
        combined = self.combined_loader
        loaders = combined.flattened
        is_hidden = [length_of(each) is None and not getattr(each, "num_workers", 0) for each in loaders]
        combined.flattened = [iter(()) if hidden else each for each, hidden in zip(loaders, is_hidden, strict=True)]
        try:
            yield
        finally:
            combined.flattened = loaders

    def savers_of_this_step(self) -> list[str]:
        """The ModelCheckpoints that will not save again before the next optimizer step."""
        step = self._trainer.global_step
        savers = self._trainer.checkpoint_callbacks
        return [each.state_key for each in savers if getattr(each, "_last_global_step_saved", None) == step]

    def mark_step_as_saved(self, savers: Collection[str]) -> None:
        for callback in self._trainer.checkpoint_callbacks:
            if callback.state_key in savers:
                callback._last_global_step_saved = self._trainer.global_step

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

    def finish_step(self, is_counted: bool) -> None:
        """What follows the optimizer's step in a batch: the count of steps, and the schedulers."""
        if not is_counted:
            self._epoch.automatic_optimization.optim_progress.optimizer.step.increment_completed()
        self._epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._epoch._num_ready_batches_reached():
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def finish_batch(self, validate: bool) -> None:
        """What follows `on_train_batch_end`: validation if it is due, and counters."""
        self._epoch._skip_next_val = not validate
        self._epoch.on_advance_end(self._fit._data_fetcher)

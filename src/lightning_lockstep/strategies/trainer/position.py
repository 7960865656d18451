"""Where a Trainer's `fit` is, so exactly that a resumed run goes on as the first would have.

Lightning guesses from its counters where a checkpoint was saved, drops what was left to do there, and starts the data
from its beginning. We record the place instead, do what was left, and hand Lightning a loop that seems never to have
stopped. See also Note [Replay].
"""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from warnings import warn

import torch

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.position import (
    PassSoFar,
    at_same_fraction,
    follow_lightnings_order,
    is_stateful,
    return_to_batch,
    warn_of_new_random_numbers,
    warn_of_persistent_workers,
    warn_of_shared_state,
)
from lightning_lockstep.data.randomness import (
    random_state,
    set_random_state,
    takes_first_state,
)
from lightning_lockstep.strategies.trainer.fit_loop import FitLoop
from lightning_lockstep.strategies.trainer.steps import hooks_in_use

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher

# What was left to do when the checkpoint was saved: the named step, and all after it.
_VALIDATION = "validation"
_BATCH_COUNTERS = "batch counters"
_EPOCH_HOOKS = "epoch hooks"
_EPOCH_SCHEDULERS = "epoch schedulers"
_NOTHING = "nothing"


class FitPosition:
    def __init__(self, trainer: "Trainer", context: ParallelContext) -> None:
        self._context = context
        self._trainer = trainer
        self._loop = FitLoop(trainer)
        self._epoch_loop: Any = trainer.fit_loop.epoch_loop
        self._pass: dict[str, Any] | None = None
        self._resume: dict[str, Any] | None = None
        self._of_other_size: list[Any] = []  # each saving rank's random state
        self._before_first_iterator: dict[str, Any] | None = None
        self._earlier_loader_states: deque[list[Any]] = deque(maxlen=2)
        self._final_loader_states: list[Any] | None = None
        self._has_started = False
        self._has_resumed = False
        self._has_one_order = True  # false after a checkpoint of format 1
        self._knows_place = False  # from a checkpoint of ours

    def state_dict(self) -> dict[str, Any] | None:
        """None before the first batch of the first epoch, where Lightning needs no help."""
        if self._resume is not None or self._pass is None:
            return self._resume
        trainer = self._trainer
        batches = self._epoch_loop.batch_progress
        epochs: Any = trainer.fit_loop.epoch_progress.total
        epoch = self._pass["epoch"]
        done = batches.current.processed
        in_step = batches.current.ready > done
        ended = not in_step and (batches.is_last_batch or done >= trainer.num_training_batches)
        if epochs.processed > epoch:
            ended |= not (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)
            left = _EPOCH_SCHEDULERS if epochs.completed == epoch else _NOTHING
        elif batches.current.completed < done or self._loop.is_inside_validation():
            left = _VALIDATION
        else:
            left = _BATCH_COUNTERS if trainer.validating else _EPOCH_HOOKS
        return {
            "pass": self._pass,
            "batches": done,
            "length": trainer.num_training_batches,
            "ended": bool(ended),
            "in_step": in_step,
            "in_validation": left == _VALIDATION and trainer.validating,
            "left": left,
            "random": self._random_state(),
            "loaders": self._loader_states(ended),
            "metrics": dict(self._loop.metrics),
            "unfinished_metrics": self._loop.unfinished_metrics() if epochs.processed <= epoch or not ended else [],
            "validation_workers": self._loop.has_validation_workers(),
            "last_reload": self._loop.last_reload,
            "one_order": self._has_one_order,
        }

    def load_state_dicts(self, positions: list[dict[str, Any] | None]) -> None:
        """Takes one for each share of the data. Lightning has restored its loops by now."""
        if positions[0] is None or self._has_started:  # the Tuner's callbacks restore in the middle of a run
            self._pass = positions[0] and positions[0]["pass"]
            if self._trainer.global_step and not self._has_started:
                warn_of_new_random_numbers(0, self._context.dims.batch.size)
            return
        same_size = len(positions) == self._context.dims.batch.size
        own = positions[self._context.dims.batch.rank if same_size else 0]
        assert own is not None
        if not same_size:
            warn_of_new_random_numbers(len(positions), self._context.dims.batch.size)
            if own["loaders"]:
                warn_of_shared_state(len(positions), self._context.dims.batch.size)
        # The ranks must do the same things, even if one of them had more data.
        place = {key: positions[0][key] for key in ("batches", "ended", "left")}
        self._resume = own | place
        self._of_other_size = [] if same_size else [each and each["random"] for each in positions]
        self._has_one_order = own.get("one_order", False)
        self._keep_old_order()
        self._knows_place = True
        self._loop.drop_loader_states()
        epoch = own["pass"]["epoch"]
        is_over = place["ended"] and place["left"] in (_EPOCH_SCHEDULERS, _NOTHING)
        self._set_epochs(epoch + 1, epoch + 1 if is_over else epoch)

    def on_train_start(self) -> None:
        self._has_started = True
        self._final_loader_states = None
        saved = self._resume
        if saved is None:
            return
        if self._of_other_size and not takes_first_state(self._of_other_size, self._context, self._loaders):
            saved["random"] = None
        self._loop.end_restart()
        self._has_resumed = True
        self._loop.last_reload = saved["last_reload"]
        self._loop.metrics.update({key: value.to(self._device) for key, value in saved["metrics"].items()})
        self._warn_of_what_is_lost(saved)
        if saved.get("validation_workers"):
            self._loop.start_validation_workers()  # persistent workers draw a seed only when they start
        if not saved["ended"]:
            self._loop.enter_mid_epoch()
            return
        self._load_loader_states(saved)
        if saved["loaders"] and not self._loop.fetches_ahead():
            self._loop.restart_loaders()  # a stateful loader resumes once, at the end of the finished pass
        self._restore_moment_of_save(saved)
        self._finish_epoch(saved)

    def update_restart_stage(self, guess_place: Callable[[], None]) -> None:
        """Switch off Lightning's guess at where a checkpoint was saved. Hooks still see that the run resumes."""
        if not self._knows_place:
            guess_place()

    def before_end_of_epoch(self) -> None:
        if self._knows_place:  # or Lightning would leave out a step of ReduceLROnPlateau
            self._trainer.fit_loop.on_iteration_done()

    def on_train_batch_start(self) -> None:
        if self._earlier_loader_states:
            self._earlier_loader_states.append(self._current_loader_states())

    def on_train_end(self) -> None:
        self._final_loader_states = self._current_loader_states()  # teardown resets the loaders

    def before_first_iterator(self, load_loader_states: Callable[[], None]) -> None:
        load_loader_states()
        self._keep_old_order()
        self._before_first_iterator = self._random_state()

    def _keep_old_order(self) -> None:
        if not self._has_one_order:
            follow_lightnings_order(self._loaders)

    def start_pass(self, begin_pass: Callable[[Any], None], fetcher: "_DataFetcher") -> None:
        saved = self._resume
        iterator = self._loop.iterator
        before = self._random_state()
        if saved is None:
            with self._loop.resuming(False) if self._has_resumed else contextlib.nullcontext():
                begin_pass(fetcher)
            is_first = self._loop.iterator is iterator
            self._pass = {
                "epoch": self._trainer.current_epoch,
                "is_first": is_first,
                "at_iterator": self._before_first_iterator if is_first else before,
                "at_first_batch": self._random_state(),
            }
        else:
            with self._loop.resuming(True):
                begin_pass(fetcher)
            self._return_to_batch(saved, fetcher)
        self._earlier_loader_states.clear()
        if self._loop.fetches_ahead() and (states := self._current_loader_states()):
            self._earlier_loader_states.append(states)
        if saved is not None:
            self._restore_moment_of_save(saved)

    def _return_to_batch(self, saved: dict[str, Any], fetcher: "_DataFetcher") -> None:
        def begin_pass() -> Iterator[Any]:
            self._load_loader_states(saved)
            return self._loop.restart_loaders()

        count = at_same_fraction(saved["batches"], saved["length"], self._trainer.num_training_batches)
        if saved["random"] is None:  # with rank 0's generators, all ranks would shuffle alike
            saved["pass"] = saved["pass"] | dict.fromkeys(("at_iterator", "at_first_batch"), self._random_state())
        if saved["pass"]["is_first"]:
            self._loop.combined_loader.reset()  # persistent workers take their seed only when they start
        so_far = PassSoFar(saved["pass"]["at_iterator"], saved["pass"]["at_first_batch"], count)
        return_to_batch(self._loaders, begin_pass, so_far, self._device, may_replay=not self._loop.step_fetches())
        fetcher.fetched += count
        self._epoch_loop.batch_progress.current.increment_by(count)
        if self._loop.is_accumulating():
            warn(
                "The checkpoint was saved while gradients were being accumulated, and gradients are not saved. "
                "The next optimizer step lacks the batches before it.",
                stacklevel=2,
            )

    def _warn_of_what_is_lost(self, saved: dict[str, Any]) -> None:
        trainer: Any = self._trainer
        losses = []
        if saved["in_step"]:
            losses.append(
                "in the middle of a step. The step is done again, with other random numbers, and a stateful loader "
                "has gone past its batch."
            )
        if saved.get("in_validation"):
            losses.append("in the middle of a validation. It is done again, with other random numbers.")
        if not saved["ended"] and (hooks := _hooks(trainer, "on_train_epoch_start")):
            losses.append(
                f"in the middle of an epoch, so {hooks} will not be called again for that epoch. If that sets "
                "something that no checkpoint holds, set it in on_train_start too, or save at the end of epochs."
            )
        if saved["ended"] and saved["left"] == _VALIDATION and (hooks := _hooks(trainer, "on_train_epoch_end")):
            losses.append(
                f"after the last batch of epoch {saved['pass']['epoch']}, and {hooks} is not called for that epoch. "
                "If it affects training, save at the end of epochs."
            )
        monitors = {getattr(each, "monitor", None) for each in (*trainer.lr_scheduler_configs, *trainer.callbacks)}
        for name in (name for name in saved.get("unfinished_metrics", ()) if name in monitors):
            losses.append(
                f"before its epoch was summed up, and {name!r} is monitored. For that epoch, it lacks the batches "
                "before the save. Monitor a validation metric, or save at the end of epochs."
            )
        for loss in losses:
            warn(f"The checkpoint was saved {loss}", stacklevel=2)
        if saved["ended"] or not saved["pass"]["is_first"]:
            warn_of_persistent_workers(self._loaders)

    def _restore_moment_of_save(self, saved: dict[str, Any]) -> None:
        """Restore the random state and the counters of the moment of the save, and finish its batch."""
        self._pass = saved["pass"]
        self._resume = None
        if saved["random"] is not None:
            set_random_state(saved["random"], self._device, self._loaders)
        progress = self._epoch_loop.batch_progress
        for counts in (progress.total, progress.current):
            counts.ready = counts.started = counts.completed = counts.processed
        if saved["left"] in (_VALIDATION, _BATCH_COUNTERS):
            self._loop.finish_batch(validate=saved["left"] == _VALIDATION)

    def _finish_epoch(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        epoch = saved["pass"]["epoch"]
        with contextlib.ExitStack() as stack:
            for config in trainer.lr_scheduler_configs:  # its metric may have gone with the epoch's batches
                stack.callback(setattr, config, "strict", config.strict)
                config.strict = False
            if saved["left"] in (_BATCH_COUNTERS, _EPOCH_HOOKS):
                trainer.fit_loop.on_advance_end()
                return
            # As in stock Lightning, `on_train_epoch_end` is not called: it would find no batches to sum up.
            self._set_epochs(epoch + 1, epoch + 1)
            if saved["left"] != _NOTHING:
                self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _set_epochs(self, begun: int, finished: int) -> None:
        progress: Any = self._trainer.fit_loop.epoch_progress
        for counts in (progress.total, progress.current):
            counts.ready = counts.started = begun
            counts.processed = counts.completed = finished

    def _loader_states(self, ended: bool) -> list[Any]:
        if self._earlier_loader_states and not ended:
            return self._earlier_loader_states[0]
        return self._current_loader_states() if self._final_loader_states is None else self._final_loader_states

    def _current_loader_states(self) -> list[Any]:
        return [copy.deepcopy(loader.state_dict()) for loader in self._loaders if is_stateful(loader)]

    def _load_loader_states(self, saved: dict[str, Any]) -> None:
        stateful = [loader for loader in self._loaders if is_stateful(loader)]
        if saved["loaders"] and len(stateful) != len(saved["loaders"]):
            raise CheckpointError(
                f"The checkpoint has the state of {len(saved['loaders'])} loaders, and this run has {len(stateful)} "
                "stateful ones. Use the same loaders, or load only the weights."
            )
        for loader, state in zip(stateful, saved["loaders"], strict=False):
            loader.load_state_dict(state)

    def _random_state(self) -> dict[str, Any]:
        return random_state(self._device, self._loaders)

    @property
    def _loaders(self) -> list[Any]:
        combined = self._loop.combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def _device(self) -> torch.device:
        return self._trainer.strategy.root_device


def _hooks(trainer: "Trainer", name: str) -> str:
    return " and ".join(hooks_in_use(trainer, name))

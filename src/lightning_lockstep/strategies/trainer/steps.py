"""What the ranks tell each other at the sync points of a Trainer's step. `loop.py` has their order."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from lightning_lockstep.control import ADVICE, Hooks, Phase
from lightning_lockstep.numerics.step import Numerics
from lightning_lockstep.numerics.weights import Offer
from lightning_lockstep.strategies.trainer.batches import EvenBatches, Events
from lightning_lockstep.strategies.trainer.evaluation import END_OF_EVALUATION_BATCH
from lightning_lockstep.strategies.trainer.logs import Logs

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.loops.optimization.automatic import ClosureResult

    from lightning_lockstep.strategies.trainer.strategy import TrainerStrategy

_UNEVEN_EVALUATION = (
    "Where the ranks' own loaders have unequal numbers of evaluation batches, a step or batch hook must make no "
    "collective call."
)
# The Python modules whose hooks do nothing, or nothing to training.
_HARMLESS_MODULES = re.compile(
    r"lightning_lockstep\.|(lightning\.pytorch|pytorch_lightning)\."
    r"(core\.(hooks|module)|callbacks\.(callback|progress|lr_monitor|model_checkpoint|timer))"
)
_HOOK_NAMES = {
    Hooks.BEFORE_BACKWARD: ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward"),
    Hooks.AFTER_BACKWARD: ("on_after_backward", "on_before_optimizer_step"),
    Hooks.IN_UPDATE: ("configure_gradient_clipping", "optimizer_step"),
}


class _Report(NamedTuple):
    """What one rank sends. It travels as plain tuples of numbers, which is the quickest to unpickle."""

    events: int
    logged_keys: int
    hooks: int
    offer: tuple[Any, ...]


class StepAgreement:
    def __init__(
        self,
        trainer: "Trainer",
        strategy: "TrainerStrategy",
        numerics: Numerics,
        batches: EvenBatches | None,
        logs: Logs | None,
    ) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._context = strategy._run.context
        self._numerics = numerics
        self._batches = batches
        self._logs = logs
        self._call_strategy_hook = strategy.namespace.find("trainer.call:_call_strategy_hook")
        self._finder = strategy.namespace.find("tuner.lr_finder:_LRCallback")
        # This rank's hooks, and the callbacks that they were found in.
        self._own_hooks = Hooks.NONE
        self._callbacks: list[Callback] | None = None
        # Of any rank, as of the last sync point.
        self._hooks = Hooks.ANYWHERE

    def training_step(self, kwargs: Mapping[str, object]) -> "ClosureResult":
        """Run the user's step, and agree on its loss. Lightning's own method refuses a None on several ranks."""
        trainer = self._trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        output = self._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        if output is None and not self._context.safeguards.skip_together:
            raise RuntimeError(
                "Skipping the `training_step` by returning None in distributed training is not supported with "
                "Safeguards(skip_together=False)."
            )
        loss = output.get("loss") if isinstance(output, Mapping) else output
        reading = self._numerics.read(loss) if isinstance(loss, Tensor) else None

        # The backward pass that follows makes other calls while it accumulates, so the sync point has another name.
        name = "the end of training_step" + (", accumulating" if epoch_loop._should_accumulate() else "")
        offer = Offer() if reading is None else self._numerics.offer(reading)
        events, reports = self._exchange(name, Events.SKIP if output is None else Events.NONE, offer)

        is_weighed = reading is not None and Events.SKIP not in events
        if reading is not None and is_weighed:
            offers = [Offer(*report.offer) for report in reports]
            self._numerics.weigh(reading, offers, trainer.accumulate_grad_batches)
        if self._logs:
            self._logs.sync_step_values([report.logged_keys for report in reports], loss if is_weighed else None)

        if Events.SKIP in events:
            output = None
            self._strategy._forget_forward_pass()
            self._context.control.enter(Phase.BETWEEN_STEPS)
        else:
            self._context.control.enter(Phase.AFTER_LOSS, self._hooks)
        result = epoch_loop.automatic_optimization.output_result_cls
        return result.from_training_step_output(output, trainer.accumulate_grad_batches)

    def before_update(self) -> None:
        if self._hooks:
            self.agree("the optimizer's step")
            self._context.control.enter(Phase.UPDATE, self._hooks)

    def after_update(self) -> None:
        if Hooks.IN_UPDATE in self._hooks:  # before ModelCheckpoint reads what they logged
            self.agree("the end of a training step")

    def for_callbacks(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The learning-rate finder reads the loss from the step's outputs, and must see the whole batch's."""
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        if "loss" in outputs and any(isinstance(callback, self._finder) for callback in callbacks):
            return outputs | {"loss": self._strategy.reduce(self._numerics.weighed(outputs["loss"]))}
        return outputs

    def end_batch(self) -> Events:
        if not self._trainer.training:
            return self.agree(END_OF_EVALUATION_BATCH, advice=_UNEVEN_EVALUATION)
        return self.agree("the end of a batch", self._batches.timed_validation() if self._batches else Events.NONE)

    def agree(self, name: str, events: Events = Events.NONE, advice: str = ADVICE) -> Events:
        """Make one sync point, and combine the values that were logged since the last. Returns all ranks' events."""
        events, reports = self._exchange(name, events, Offer(), advice)
        if self._logs:
            self._logs.sync_step_values([report.logged_keys for report in reports])
        return events

    def _exchange(self, name: str, events: Events, offer: Offer, advice: str = ADVICE) -> tuple[Events, list[_Report]]:
        batches = self._batches
        mine = _Report(
            events=(events | batches.pending_events() if batches else events).value,
            logged_keys=self._logs.step_checksum() if self._logs else 0,
            hooks=self._find_own_hooks().value,
            offer=tuple(offer),
        )
        reports = list(map(_Report._make, self._context.control.sync(name, tuple(mine), advice=advice)))

        self._hooks = Hooks(functools.reduce(operator.or_, (report.hooks for report in reports)))
        events = Events(functools.reduce(operator.or_, (report.events for report in reports)))
        if batches and Events.STOP in events:
            self._trainer.should_stop = True
        return events, reports

    def _find_own_hooks(self) -> Hooks:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        if self._callbacks != callbacks:
            self._callbacks = list(callbacks)
            self._own_hooks = Hooks.NONE
            for place, names in _HOOK_NAMES.items():
                if hooks_in_use(self._trainer, *names):
                    self._own_hooks |= place
        return self._own_hooks


def hooks_in_use(trainer: "Trainer", *names: str) -> list[str]:
    """Those of the module's and the callbacks' hooks with these names that may affect training."""
    found = []
    for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
        for name in names:
            hook = getattr(owner, name, None)
            if hook is not None and not _HARMLESS_MODULES.match(str(getattr(hook, "__module__", ""))):
                found.append(f"{type(owner).__name__}.{name}")
    return list(dict.fromkeys(found))

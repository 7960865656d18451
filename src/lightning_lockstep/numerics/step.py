"""What a training step does for its numbers, in the Trainer and in Fabric alike."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.audit import Audit
from lightning_lockstep.numerics.drift import check_drift
from lightning_lockstep.numerics.weights import LossReading, LossWeights
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.patches import Patches

# The audit watches the first steps. Drift is checked after each of those, and then now and then.
_FIRST_STEPS = 3
_DRIFT_PERIOD = 100


class Numerics:
    """Weighs a run's losses, audits its first steps, and checks for drift.

    `models` gives the models that have been set up, and `optimizers` the optimizers.
    """

    def __init__(
        self,
        context: ParallelContext,
        models: Callable[[], Sequence[Parallel]],
        optimizers: Callable[[], Sequence[Optimizer]],
        patches: Patches,
    ) -> None:
        self._context = context
        self._models = models
        self._optimizers = optimizers
        self.audit = Audit(context)
        self._weights = LossWeights(context, patches)
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._most_steps = 0
        self._hooks: contextlib.ExitStack | None = None  # of the next backward pass, once it has been weighed

    def read(self, loss: Tensor) -> LossReading:
        """Find what a loss is made of, without talking to the other ranks."""
        return self._weights.read(loss, self._models())

    def weigh(self, reading: LossReading, form: int, divided_by: int) -> None:
        """Weigh the next `backward`. Every rank calls it, right after a sync point that has agreed on the `form`."""
        self._hooks = contextlib.ExitStack()
        counts = self._weights.apply(reading, form, self._models(), self._optimizers(), divided_by, self._hooks)
        self.audit.note_loss(reading, counts, self._hooks)

    def weighed(self, loss: Tensor) -> Tensor:
        """Return the last loss times its weight, so that the mean over the ranks goes with its gradient."""
        weight = torch.as_tensor(self._weights.last_weight).to(loss)
        return torch.where(weight > 0, loss.detach() * weight, 0)

    @contextlib.contextmanager
    def backward(self, loss: Tensor, divided_by: int, is_scaled: bool) -> Iterator[None]:
        """Surround a backward pass, and weigh it unless `weigh` has done so."""
        if self._hooks is None:
            reading = self._weights.read(loss, self._models(), is_scaled)
            self.weigh(reading, self._weights.agree(reading, self._models()), divided_by)
        hooks = self._hooks
        self._hooks = None
        with hooks or contextlib.nullcontext():
            yield

    def before_update(self, optimizer: Optimizer) -> None:
        """End the optimizer's window, and make the checks that are due. Its gradients must be complete."""
        self._weights.windows.end(optimizer)  # even if the loss scaler skips its step
        self.audit.end_window()
        if not self._is_on_all_ranks(optimizer):
            return
        models = self._models()
        for model in models:
            model.usage.forget_averaged(parameters_of(optimizer))
        steps = self._steps.get(optimizer, 0) + 1
        self._steps[optimizer] = steps
        if steps <= self._most_steps:  # a run has as many steps as its busiest optimizer
            return
        self._most_steps = steps
        if self.audit.is_on:
            self.audit.is_on = steps < _FIRST_STEPS
            everyones = self._context.control.try_sync("the audit", self.audit.observations(models))
            if everyones:
                self.audit.report(everyones)
        if 1 < steps <= _FIRST_STEPS + 1 or steps % _DRIFT_PERIOD == 0:
            self.check_drift()

    def check_drift(self) -> None:
        check_drift(self._context, self._models(), filter(self._is_on_all_ranks, self._optimizers()))

    def _is_on_all_ranks(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains a model that has been set up. Any other may exist on one rank alone."""
        return any(model.usage.holds_any(parameters_of(optimizer)) for model in self._models())

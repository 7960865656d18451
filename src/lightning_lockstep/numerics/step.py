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

_FIRST_STEPS, _PERIOD = 3, 100


class Numerics:
    """One for a run. `parts` gives the models that have been set up, and `optimizers` the optimizers."""

    def __init__(
        self,
        context: ParallelContext,
        parts: Callable[[], Sequence[Parallel]],
        optimizers: Callable[[], Sequence[Optimizer]],
        patches: Patches,
    ) -> None:
        self._context, self._parts, self._optimizers = context, parts, optimizers
        self.audit, self._weights = Audit(context), LossWeights(context, patches)
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._most_steps = 0
        self._hooks: contextlib.ExitStack | None = None

    def read(self, loss: Tensor) -> LossReading:
        return self._weights.read(loss, self._parts())

    def weigh(self, reading: LossReading, form: int, divided_by: int) -> None:
        """For the next `backward`, right after a sync point at which the ranks have agreed on the `form`."""
        self._hooks = contextlib.ExitStack()
        counts = self._weights.apply(reading, form, self._parts(), self._optimizers(), divided_by, self._hooks)
        self.audit.note_loss(reading, counts, self._hooks)

    def weighed(self, loss: Tensor) -> Tensor:
        """The value of the last loss, such that the mean over the ranks goes with its gradient."""
        share = torch.as_tensor(self._weights.share).to(loss)
        return torch.where(share > 0, loss.detach() * share, 0)

    @contextlib.contextmanager
    def backward(self, loss: Tensor, divided_by: int, is_scaled: bool) -> Iterator[None]:
        if self._hooks is None:
            reading = self._weights.read(loss, self._parts(), is_scaled)
            self.weigh(reading, self._weights.agree(reading, self._parts()), divided_by)
        hooks, self._hooks = self._hooks, None
        with hooks or contextlib.nullcontext():
            yield

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete."""
        self._weights.windows.end(optimizer)  # even if the loss scaler skips its step
        self.audit.end_window()
        if not self._is_shared(optimizer):
            return
        parts = self._parts()
        for part in parts:
            part.usage.forget_averaged(parameters_of(optimizer))
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if steps <= self._most_steps:  # a run has as many steps as its busiest optimizer
            return
        self._most_steps = steps
        if self.audit.is_on:
            self.audit.is_on = steps < _FIRST_STEPS
            if everyones := self._context.control.try_sync("the audit", self.audit.notes(parts)):
                self.audit.report(everyones)
        if 1 < steps <= _FIRST_STEPS + 1 or steps % _PERIOD == 0:
            self.check_drift()

    def check_drift(self) -> None:
        check_drift(self._context, self._parts(), filter(self._is_shared, self._optimizers()))

    def _is_shared(self, optimizer: Optimizer) -> bool:
        """Any other may exist on one rank alone."""
        return any(part.usage.holds_any(parameters_of(optimizer)) for part in self._parts())

"""What a training step does for its numbers, in the Trainer and in Fabric alike."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.audit import Audit
from lightning_lockstep.numerics.drift import check_drift
from lightning_lockstep.numerics.weights import LossWeights, Reading
from lightning_lockstep.optim.combined import parameters_of

_FIRST_STEPS, _PERIOD = 3, 100


class Numerics:
    """One for a run. `parts` gives the models that have been set up."""

    def __init__(self, context: ParallelContext, parts: Callable[[], Sequence[Parallel]]) -> None:
        self._context, self._parts = context, parts
        self.audit, self._weights = Audit(context), LossWeights(context)
        self._steps = 0
        self._hooks: contextlib.ExitStack | None = None

    def read(self, loss: Tensor) -> Reading:
        return self._weights.read(loss, self._parts())

    def weigh(self, reading: Reading, form: int, divided_by: int) -> None:
        """For the next `backward`, right after a sync point at which the ranks have agreed on the `form`."""
        self._hooks = contextlib.ExitStack()
        counts = self._weights.apply(reading, form, self._parts(), divided_by, self._hooks)
        self.audit.note_loss(reading, counts, self._hooks)

    @contextlib.contextmanager
    def backward(self, loss: Tensor, divided_by: int = 1) -> Iterator[None]:
        if self._hooks is None:
            reading = self.read(loss)
            self.weigh(reading, self._weights.agree(reading, self._parts()), divided_by)
        hooks, self._hooks = self._hooks, None
        with hooks or contextlib.nullcontext():
            yield

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete."""
        self._weights.end_window()
        self.audit.end_window()
        parts, parameters = self._parts(), parameters_of(optimizer)
        if not any(part.usage.holds_any(parameters) for part in parts):  # it may step on one rank alone
            return
        for part in parts:
            part.usage.forget_averaged(parameters)
        self._steps += 1
        if self.audit.is_on:
            self.audit.is_on = self._steps < _FIRST_STEPS
            if everyones := self._context.control.meet("the audit", self.audit.notes(parts)):
                self.audit.report(everyones)
        if 1 < self._steps <= _FIRST_STEPS + 1 or self._steps % _PERIOD == 0:
            check_drift(self._context, parts, [optimizer])

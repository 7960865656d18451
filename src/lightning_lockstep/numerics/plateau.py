"""`ReduceLROnPlateau` that a loop steps itself goes by the mean over the ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.patches import Patches


def step_plateaus_together(context: ParallelContext, parts: Callable[[], Sequence[Parallel]], patches: Patches) -> None:
    """Patch the scheduler's class. Schedulers of models that are not set up keep their own rank's value."""
    stock = ReduceLROnPlateau.step

    @functools.wraps(stock)
    def step(scheduler: ReduceLROnPlateau, metrics: SupportsFloat, *args: Any, **kwargs: Any) -> None:
        if any(part.usage.holds_any(parameters_of(scheduler.optimizer)) for part in parts()):
            values = context.control.try_sync("stepping ReduceLROnPlateau", float(metrics))
            if values and len(set(values)) > 1:
                metrics = sum(values) / len(values)
        stock(scheduler, metrics, *args, **kwargs)

    patches.set(ReduceLROnPlateau, "step", step)

"""`ReduceLROnPlateau` that a loop steps itself goes by the mean over the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lockstep.numerics import Parallel
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.patches import SharedPatch

# For each run that is going on, what gives its models.
_runs: list[Callable[[], Sequence[Parallel]]] = []


@contextlib.contextmanager
def stepping_plateaus_together(models: Callable[[], Sequence[Parallel]]) -> Iterator[None]:
    """Patch the scheduler's class. Schedulers of models that are not among the `models` keep their own rank's value."""
    _runs.append(models)
    try:
        with _patch.in_use():
            yield
    finally:
        _runs.remove(models)


def _step(
    stock: Callable[..., None], scheduler: ReduceLROnPlateau, metrics: SupportsFloat, *args: Any, **kwargs: Any
) -> None:
    parameters = parameters_of(scheduler.optimizer)
    trained = [model for models in _runs for model in models() if model.usage.holds_any(parameters)]
    if trained:
        values = trained[0].context.control.try_sync("stepping ReduceLROnPlateau", float(metrics))
        if values and len(set(values)) > 1:
            metrics = sum(values) / len(values)
    stock(scheduler, metrics, *args, **kwargs)


_patch = SharedPatch(ReduceLROnPlateau, "step", _step)

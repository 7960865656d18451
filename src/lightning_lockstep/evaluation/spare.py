"""Makes the stand-in that a spare rank runs count for nothing. See Note [Padding]."""

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.metrics import syncs_itself
from lightning_lockstep.patches import Patches

_has_only_stand_ins: ContextVar[bool] = ContextVar("has_only_stand_ins", default=False)


def counts_for_nothing(context: ParallelContext) -> bool:
    """Whether this rank's tensors come from a stand-in: in a spare batch, or after an evaluation that had no other."""
    return context.current_batch.is_spare or _has_only_stand_ins.get()


@contextlib.contextmanager
def after_stand_ins_only() -> Iterator[None]:
    _has_only_stand_ins.set(True)
    try:
        yield
    finally:
        _has_only_stand_ins.set(False)


@contextlib.contextmanager
def metric_updates_undone() -> Iterator[None]:
    """Take back the updates of all metrics that are summed over the ranks.

    A metric may live anywhere, so the class is patched. Each update sets an attribute before it touches the state.
    """
    stock = Metric.__setattr__
    seen: set[int] = set()
    with contextlib.ExitStack() as undo, Patches() as patches:

        def set_attribute(metric: Metric, name: str, value: object) -> None:
            is_built = "_defaults" in vars(metric)
            if is_built and id(metric) not in seen:
                seen.add(id(metric))
                if metric._defaults and syncs_itself(metric):
                    undo.enter_context(_keeping_state(metric))
            stock(metric, name, value)

        patches.set(Metric, "__setattr__", set_attribute)
        yield


@contextlib.contextmanager
def _keeping_state(metric: Metric) -> Iterator[None]:
    """It is put back in place, because the metrics of a collection share their states."""
    states: dict[str, Any] = {name: getattr(metric, name) for name in metric._defaults}
    values = {name: state.clone() if isinstance(state, Tensor) else copy.copy(state) for name, state in states.items()}
    update_count = metric._update_count
    try:
        yield
    finally:
        for name, state in states.items():
            if isinstance(state, Tensor):
                state.data = values[name]
            else:
                state[:] = values[name]
        vars(metric).update(states, _update_count=update_count, _computed=None)

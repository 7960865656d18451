"""Whether this rank is running a batch of nothing but padding, which must count for nothing. See Note [Padding]."""

import contextlib
import copy
import enum
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep.numerics.metrics import syncs_itself
from lightning_lockstep.patches import Patches


class Padding(enum.Enum):
    """What the data that the user's code is working on consists of."""

    NONE = enum.auto()
    SPARE_BATCH = enum.auto()
    # The hooks at the end of an evaluation in which this rank ran spare batches only.
    WHOLE_EVALUATION = enum.auto()


_padding: ContextVar[Padding] = ContextVar("padding", default=Padding.NONE)


def current_padding() -> Padding:
    return _padding.get()


@contextlib.contextmanager
def working_on(padding: Padding) -> Iterator[None]:
    token = _padding.set(padding)
    try:
        yield
    finally:
        _padding.reset(token)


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

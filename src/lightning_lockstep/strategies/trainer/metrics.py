"""Lets torchmetrics sync when ranks have seen unequal numbers of batches, or none.

torchmetrics gathers a list state entry by entry, unchecked, so unequal lists hang or mix different states.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.trainer.safeguard import Safeguard


def syncs_itself(metric: Metric) -> bool:
    return bool(metric.sync_on_compute) and metric.process_group is None


class Metrics(Safeguard):
    """It changes the class, so it reaches a callback's metrics too, and leaves nothing on any of them."""

    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        names, stock = (
            {id(module): name for name, module in trainer.lightning_module.named_modules()},
            Metric._sync_dist,
        )

        def sync_dist(metric: Metric, *args: Any, **kwargs: Any) -> None:
            is_plain = metric.process_group is None and metric.dist_sync_fn is None and not kwargs.get("process_group")
            if is_plain and args and args[0] is gather_all_tensors:
                _sync(names.get(id(metric), type(metric).__name__), metric, stock.__get__(metric), *args, **kwargs)
            else:
                stock(metric, *args, **kwargs)

        self.set(Metric, "_sync_dist", sync_dist)


@contextlib.contextmanager
def updates_undone() -> Iterator[None]:
    """For the metrics that other ranks will add to. Each sets an attribute before it touches its state."""
    stock, seen = Metric.__setattr__, set()
    with contextlib.ExitStack() as undo, Patches() as patches:

        def set_attribute(metric: Metric, name: str, value: Any) -> None:
            if id(metric) not in seen and "_defaults" in vars(metric):
                seen.add(id(metric))
                if metric._defaults and syncs_itself(metric):
                    states = {state: getattr(metric, state) for state in metric._defaults}
                    values = {
                        state: v.clone() if isinstance(v, Tensor) else copy.copy(v) for state, v in states.items()
                    }
                    undo.callback(_put_back, metric, states, values, metric._update_count)
            stock(metric, name, value)

        patches.set(Metric, "__setattr__", set_attribute)
        yield


def _put_back(metric: Metric, states: dict[str, Any], values: dict[str, Any], update_count: int) -> None:
    """In place, as the metrics of a collection share their states."""
    for name, state in states.items():
        if isinstance(state, Tensor):
            state.data = values[name]
        else:
            state[:] = values[name]
    vars(metric).update(states, _update_count=update_count, _computed=None)


def _sync(name: str, metric: Metric, sync: Callable[..., None], dist_sync_fn: Any, process_group: Any = None) -> None:
    """Gather all states at once. torchmetrics then reduces them, and finds the lists already joined.

    Metrics in the checkpoints of version 0.1.0 hold this function, and rely on its module, name and arguments.
    """
    mine = {state: _moved(getattr(metric, state), "cpu") for state in metric._reductions}
    everyones = ParallelContext.current().gather_by_data(f"computing the metric {name}", mine)
    gathered = {}
    for state, reduction in metric._reductions.items():
        values = [_moved(theirs[state], metric.device) for theirs in everyones]
        if all(isinstance(value, Tensor) for value in values):
            gathered[id(getattr(metric, state))] = values
            continue
        lists = [[value] if isinstance(value, Tensor) else value for value in values]
        if all(isinstance(entry, Tensor) for entry in chain(*lists)):
            entries = chain(*zip_longest(*lists)) if reduction is None else chain(*lists)
            setattr(metric, state, [entry for entry in entries if entry is not None])
    sync(lambda tensor, group=None: gathered.get(id(tensor), [tensor]), process_group=process_group)


def _moved(state: Any, device: Any) -> Any:
    if isinstance(state, list):
        return [_moved(entry, device) for entry in state]
    return state.detach().to(device, copy=True) if isinstance(state, Tensor) else state

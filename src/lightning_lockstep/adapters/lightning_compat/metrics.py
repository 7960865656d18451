"""Lets torchmetrics sync when ranks have seen unequal numbers of batches, or none.

torchmetrics gathers a list state entry by entry, unchecked, so unequal lists hang or mix different states.
"""

from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep.adapters.lightning_compat.patches import Safeguard
from lightning_lockstep.context import ParallelContext


def syncs_itself(metric: Metric) -> bool:
    return bool(metric.sync_on_compute) and metric.process_group is None


class Metrics(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        for name, metric in trainer.lightning_module.named_modules():
            if isinstance(metric, Metric) and syncs_itself(metric) and metric.dist_sync_fn is None:
                self.wrap(metric, "_sync_dist", _sync, name, metric)


def _sync(name: str, metric: Metric, sync: Callable[..., None], dist_sync_fn: Any, process_group: Any = None) -> None:
    """Gather all states at once. torchmetrics then reduces them, and finds the lists already joined.

    A pickled metric takes this function along, so released checkpoints rely on its module, name and arguments.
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

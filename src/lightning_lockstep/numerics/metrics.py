"""Lets torchmetrics sync when ranks have seen unequal numbers of batches, or none.

torchmetrics gathers a list state entry by entry, unchecked, so unequal lists hang or mix different states.
"""

from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_lockstep import parcels
from lightning_lockstep.comm.messages import is_plain_tensor
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import Patches, SharedPatch


def syncs_itself(metric: Metric) -> bool:
    """Whether `compute` gathers the metric's states from all ranks."""
    return bool(metric.sync_on_compute) and metric.process_group is None


def sync_metrics_by_name(module: nn.Module, patches: Patches) -> None:
    """Have metrics sync at a sync point that bears their name in `module`, or else that of their class.

    The class is patched, because a metric may be made anywhere and at any time, and must pickle as it is.
    """
    for name, inner in module.named_modules():
        _names[inner] = name
    patches.callback(_names.clear)
    patches.enter_context(_PATCH.in_use())


def _sync_dist(stock: Any, metric: Metric, *args: Any, **kwargs: Any) -> None:
    is_plain = metric.process_group is None and metric.dist_sync_fn is None and not kwargs.get("process_group")
    if is_plain and args and args[0] is gather_all_tensors:
        sync_metric(_names.get(metric, type(metric).__name__), metric, stock.__get__(metric), *args, **kwargs)
    else:
        stock(metric, *args, **kwargs)


_PATCH = SharedPatch(Metric, "_sync_dist", _sync_dist)
_names = WeakIdKeyDictionary()


def sync_metric(
    name: str, metric: Metric, sync: Callable[..., None], dist_sync_fn: object, process_group: object = None
) -> None:
    """Gather all states at once. torchmetrics then reduces them, and finds the lists already joined.

    Metrics in checkpoints of format 1 hold this function, and rely on its arguments.
    """
    mine = {state: _to_send(getattr(metric, state), reduction) for state, reduction in metric._reductions.items()}
    context = ParallelContext.current()
    everyones = parcels.gather(context, context.dims.batch, f"computing the metric {name}", mine)
    gathered = {}
    for state, reduction in metric._reductions.items():
        values: list[Any] = [theirs[state] for theirs in everyones]
        if all(isinstance(value, Tensor) for value in values):
            gathered[id(getattr(metric, state))] = [value.to(metric.device) for value in values]
        elif all(value is not None for value in values):
            lists = [[value] if isinstance(value, Tensor) else value for value in values]
            # Without a reduction, torchmetrics takes an entry of each rank in turn.
            entries = chain(*zip_longest(*lists)) if reduction is None else chain(*lists)
            setattr(metric, state, [entry.to(metric.device) for entry in entries if entry is not None])
    sync(lambda tensor, group=None: gathered.get(id(tensor), [tensor]), process_group=process_group)


def _to_send(state: Any, reduction: object) -> Tensor | list[Tensor] | None:
    """A state as plain tensors. None if it holds anything but tensors: a metric gathers such a state itself."""
    if isinstance(state, Tensor):
        return _plain(state)
    if not all(isinstance(entry, Tensor) for entry in state):
        return None
    if reduction is dim_zero_cat and len({(entry.dtype, entry.device) for entry in state}) == 1:
        return [_plain(dim_zero_cat(state))]
    return list(map(_plain, state))


def _plain(tensor: Tensor) -> Tensor:
    """The tensor's values, without its graph, subclass or layout."""
    if is_plain_tensor(tensor):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.copy_(tensor.detach().to_dense())
    return plain

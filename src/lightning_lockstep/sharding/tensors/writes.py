"""Runs an operation that writes to a sharded tensor: on the shard if that will do, and else on a gathered copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import own_part
from lightning_lockstep.sharding.living import living_models
from lightning_lockstep.sharding.tensors.devices import device_for
from lightning_lockstep.sharding.tensors.gathering import ADVICE, on_demand
from lightning_lockstep.sharding.tensors.gradients import IS_GRADIENT, averaged
from lightning_lockstep.sharding.tensors.placements import has_layout_of, is_partial
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type


def local_operand(target: DTensor, operand: Tensor) -> Tensor:
    """The values of `operand` that meet this rank's part of `target`."""
    if has_layout_of(target, operand):
        return local_tensor(operand).detach()
    whole = (on_demand(operand) if isinstance(operand, DTensor) else operand).detach()
    if whole.ndim == 0 and whole.is_cpu:
        return whole
    return (own_part(target, whole.expand(target.shape)) if whole.ndim else whole).to(target.device)


def shard_will_do(target: DTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a pointwise write to `target` can be made on this rank's part alone.

    It cannot if `out=` would be resized, as it is when the operands are single numbers.
    """
    if "out" in kwargs:
        operands = leaves_of_type((args, kwargs | {"out": None}), Tensor)
        if torch.broadcast_shapes(*(operand.shape for operand in operands)) != target.shape:
            return False
    return not is_partial(target)


@torch.no_grad()
def edit_shard(target: DTensor, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Make a pointwise write on this rank's part of `target`, with the matching part of each operand."""
    if IS_GRADIENT in vars(target):
        args, kwargs = map_type((args, kwargs), Tensor, _alike_on_all_ranks)
    args, kwargs = map_type((args, kwargs), Tensor, lambda operand: local_operand(target, operand))
    func(*args, **kwargs)
    return target


def _alike_on_all_ranks(operand: Tensor) -> Tensor:
    """Average what is written to a gradient, if it may come from this rank's own samples."""
    if isinstance(operand, DTensor) or not (operand.ndim and operand.is_floating_point()):
        return operand
    models = [model for model in living_models if model.may_get_local_gradients()]
    result = averaged(operand) if models else operand
    for model in models:
        model.has_local_gradients |= result is not operand
    return result


@torch.no_grad()
def edit_whole(targets: list[DTensor], func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a write on gathered copies, and copy it back. Rank 0's result counts, as it may be random."""
    context = ParallelContext.current()
    wholes: dict[int, Tensor] = {}
    operands = leaves_of_type((args, kwargs), Tensor)
    context.announce(f"{func.__name__} on a sharded tensor of shape {tuple(targets[0].shape)}", ADVICE)

    def gathered(tensor: DTensor) -> Tensor:
        if id(tensor) not in wholes:
            wholes[id(tensor)] = gather_whole(tensor).to(device_for(tensor, func, operands))
        return wholes[id(tensor)]

    args, kwargs = map_type((args, kwargs), DTensor, gathered)
    result = func(*args, **kwargs)
    originals = {id(wholes[id(target)]): target for target in targets}
    for target in targets:
        whole = wholes[id(target)]
        if whole.shape != target.shape:
            raise RuntimeError(f"{func.__name__} would change the shape of a sharded tensor, which is fixed.")
        context.group(context.dims.model, whole.device).broadcast(whole)
        local_tensor(target).copy_(own_part(target, whole))
    return map_type(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))

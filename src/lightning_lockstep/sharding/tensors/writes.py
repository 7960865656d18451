"""Runs an operation that writes to a sharded tensor: on the shard if that will do, and else on a gathered copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import own_part
from lightning_lockstep.sharding.living import living_models
from lightning_lockstep.sharding.tensors.devices import device_for
from lightning_lockstep.sharding.tensors.gathering import ADVICE, on_demand
from lightning_lockstep.sharding.tensors.gradients import IS_GRADIENT, averaged
from lightning_lockstep.sharding.tensors.origins import origin_of, stamp_of
from lightning_lockstep.sharding.tensors.placements import has_layout_of, is_partial
from lightning_lockstep.sharding.tensors.readers import readers
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type


def wait_for_readers(func: Callable[..., Any], target: Tensor) -> None:
    """Let other ranks finish reading before a write. See Note [Readers first].

    `zero_grad` is part of any step, and must cost no wait.
    """
    origin = origin_of(target)
    if origin is not None and not origin.is_new_copy and not (origin.is_gradient and func in torch_compat.ZEROING):
        readers.before_edit((origin.key, origin.is_gradient))


def note_written(targets: list[DTensor], operands: list[DTensor]) -> None:
    """Give new stamps to the targets of a write. See Note [Stamps]."""
    written = set(map(id, targets))
    sources = [operand for operand in operands if id(operand) not in written]
    stamp = stamp_of(sources)
    origins = list(filter(None, map(origin_of, targets)))
    for origin in origins:
        origin.note_edit(stamp)
    has_copies = any(origin.service is None for origin in filter(None, map(origin_of, sources)))
    if has_copies and any(origin.is_weight for origin in origins) and ParallelContext.latest is not None:
        ParallelContext.latest.control.note_loaded(stamp)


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

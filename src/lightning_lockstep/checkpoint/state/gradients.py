"""Saves and restores the gradients that no optimizer has stepped on yet.

A parameter's gradient has up to two parts. The *averaged* part is the same on all replicas, and is saved like a weight.
Each rank's *own* part has not been averaged yet. Those are saved as one tensor of shape (ranks, *parameter.shape), and
count by their mean. What has been reduced within the shard groups only is saved likewise, with a row for each replica.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.checkpoint.pieces import Piece, piece_of
from lightning_lockstep.checkpoint.stored import read_box
from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import BY_HAND, Ranks
from lightning_lockstep.layout import Box, TensorLayout, is_sharded, laid_out_like, own_rows
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.running.held_back import set_gradient

# With more ranks only the mean of their own parts is saved, or the checkpoint would grow with their number.
MOST_RANKS_APART = 8


class _Held(NamedTuple):
    """The parts of one parameter's gradient that a rank has."""

    has_averaged: bool
    own_dtype: torch.dtype | None
    is_sparse: bool


def open_gradients(
    model: ReplicatedModule | ShardedModel, names: Mapping[nn.Parameter, str], trained: Collection[int], group: Group
) -> dict[str, dict[str, Any]]:
    """This rank's pieces of the gradients, by the parameters' `names`. Every rank of `group` calls it.

    `trained` has the ids of the parameters that an optimizer holds.
    """
    usage = model.usage
    parameters = {names[p]: p for p in usage.parameters.values() if id(p) in trained and p in names}
    unspent = {id(usage.parameters[name]) for name in usage.unspent}
    own = {id(parameter): parameter.grad for parameter in usage.unsynced().values()} | _held_back(model)
    unaveraged = set(map(id, model.unaveraged.parameters().values())) if isinstance(model, ShardedModel) else set()
    mine = {}
    for name, parameter in parameters.items():
        gradient = parameter.grad
        has_averaged = gradient is not None and (id(parameter) in unspent or id(parameter) in unaveraged)
        own_part = own.get(id(parameter))
        if has_averaged or own_part is not None:
            is_sparse = gradient is not None and gradient.is_sparse
            mine[name] = _Held(has_averaged, None if own_part is None else own_part.dtype, is_sparse)

    context = model.context
    everyones = group.gather_objects(mine)
    scale = model.averager.loss_scale() if any(everyones) else None
    saved = {}
    for name in sorted(set().union(*everyones)):
        parameter = parameters[name]
        held = [theirs[name] for theirs in everyones if name in theirs]
        own_dtype = next((each.own_dtype for each in held if each.own_dtype is not None), None)
        parts: dict[str, Any] = {
            "loss_scale": 1.0 if scale is None else float(scale),
            "is_sparse": any(each.is_sparse for each in held),
            "is_held_back": own_dtype is not None and is_sharded(parameter),
        }
        if own_dtype is not None:
            # A whole parameter's `.grad` has both parts added up.
            gradient = own.get(id(parameter)) if is_sharded(parameter) else parameter.grad
            dense = _dense(gradient, parameter, own_dtype)
            parts["own"] = _piece_of_stack(dense, context.dims.gradients, context, dense.device)
        if id(parameter) in unaveraged:
            assert parameter.grad is not None
            parts["of_replicas"] = _piece_of_stack(parameter.grad, context.dims.replicate, context, context.device)
        elif any(each.has_averaged for each in held) and (is_sharded(parameter) or own_dtype is None):
            gradient = parameter.grad
            parts["averaged"] = gradient if is_sharded(gradient) else _dense(gradient, parameter, parameter.dtype)
        saved[name] = parts
    return saved


@torch.no_grad()
def load_gradients(
    model: ReplicatedModule | ShardedModel, names: Mapping[nn.Parameter, str], saved: Mapping[str, Mapping[str, Any]]
) -> None:
    """Give the parameters the gradients that `open_gradients` found, in any layout. Every rank calls it."""
    usage = model.usage
    ranks = model.context.dims.gradients
    scale = model.averager.loss_scale()
    holds_back = isinstance(model, ShardedModel) and not model.options.keep_gradients_sharded
    to_hold_back = {}
    for key, parameter in usage.parameters.items():
        parts = saved.get(names.get(parameter, ""))
        if parts is None or not _fits(parts, parameter):
            continue
        parameter.grad = None
        rescale = (1.0 if scale is None else float(scale)) / parts["loss_scale"]
        piece = piece_of(parameter)
        stack = parts.get("own")
        terms = [_read(parts["averaged"], piece.box)] if "averaged" in parts else []
        if "of_replicas" in parts:
            terms.append(_read_replicas(model, key, parts["of_replicas"], piece.box))
        is_apart = stack is not None and len(stack) == ranks.size
        has_plain_copy = TensorLayout.of(parameter).sliced_by != BY_HAND
        if stack is not None and is_apart and not is_sharded(parameter):
            terms.append(_read_row(stack, ranks.rank, piece.box))
        elif stack is not None and is_apart and holds_back and parts["is_held_back"] and has_plain_copy:
            to_hold_back[id(parameter)] = (stack, rescale)
        elif stack is not None:
            terms.append(_mean_of_rows(stack, piece.box))
        if terms:
            local = torch.empty_like(piece.local).copy_(sum(terms[1:], terms[0]).mul_(rescale))
            is_sparse = parts["is_sparse"] and not is_sharded(parameter)
            parameter.grad = local.to_sparse(1) if is_sparse else laid_out_like(parameter, local)
            usage.unspent.add(key)
        if stack is not None and not is_sharded(parameter):
            usage.since_sync.add(key)
    if isinstance(model, ShardedModel) and to_hold_back:
        _hold_back(model, to_hold_back)


def _held_back(model: ReplicatedModule | ShardedModel) -> dict[int, Tensor | None]:
    """The whole gradients of sharded parameters, by their ids. See Note [Held-back gradients]."""
    units = model.units if isinstance(model, ShardedModel) else ()
    return {
        id(service.parameter): unit.weights.whole_gradient(service, service.copy.grad)
        for unit in units
        for service in unit.weights.services
        if service.copy is not None and service.copy.grad is not None
    }


def _hold_back(model: ShardedModel, stacks: Mapping[int, tuple[Tensor, float]]) -> None:
    """Put this rank's row of each stack, times its factor, where a pass under no-sync would have left it."""
    model.start()
    for unit in model.units:
        if stacks.keys().isdisjoint(map(id, unit.weights.shards)):
            continue
        unit.gather()  # the first gather makes the copies
        for service, copy in zip(unit.weights.services, unit.weights.copies, strict=True):
            if id(service.parameter) in stacks:
                stack, rescale = stacks[id(service.parameter)]
                gradient = _read_row(stack, model.dims.gradients.rank, Box.whole(service.parameter.shape))
                if service in unit.weights.split:
                    gradient = unit.weights.split[service].own_gradient(gradient).contiguous()
                set_gradient(copy, gradient.mul_(rescale).to(copy.device))
        with torch_compat.without_subclass_hooks():
            unit.reduction.hold_back(unit.reduction.among(unit.reduction.unreduced()))
        unit.free_gathered()


def _piece_of_stack(gradient: Tensor, ranks: Ranks, context: ParallelContext, device: torch.device) -> Piece:
    """This rank's part of the stack of the ranks' gradients, or of their mean, which is taken on `device`."""
    piece = piece_of(gradient)
    origin = piece.box.offsets
    if ranks.size <= MOST_RANKS_APART:
        return Piece(piece.local.unsqueeze(0), (ranks.size, *piece.shape), (ranks.rank, *origin))
    mean = piece.local.to(device, memory_format=torch.contiguous_format, copy=True)
    context.group(ranks, device).all_reduce(mean, "mean")
    if not mean.ndim:
        return Piece(mean.unsqueeze(0), (1,), (0,))
    rows = own_rows(len(mean), ranks.size, ranks.rank)
    offsets = (0, origin[0] + rows.start, *origin[1:])
    return Piece(mean[rows.start : rows.stop].unsqueeze(0).clone(), (1, *piece.shape), offsets)


def _read_replicas(model: ReplicatedModule | ShardedModel, name: str, stack: Tensor, box: Box) -> Tensor:
    """Read this replica's row of a parameter's stack, or their mean if the model is now laid out in another way."""
    replicas = model.context.dims.replicate
    is_alike = replicas.size > 1 and len(stack) == replicas.size and is_sharded(model.usage.parameters[name])
    if not (isinstance(model, ShardedModel) and is_alike):
        return _mean_of_rows(stack, box)
    model.unaveraged.names.add(name)
    return _read_row(stack, replicas.rank, box)


def _dense(gradient: Tensor | None, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    if gradient is None:
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    return (gradient.detach().to_dense() if gradient.is_sparse else gradient.detach()).to(dtype)


def _fits(parts: Mapping[str, Any], parameter: Tensor) -> bool:
    """False if a hook has given the parameter another shape than it was saved with."""
    stack = parts.get("own", parts.get("of_replicas"))
    shape = parts["averaged"].shape if stack is None else stack.shape[1:]
    return tuple(shape) == tuple(parameter.shape)


def _read(tensor: Tensor, box: Box) -> Tensor:
    return read_box(tensor, box, torch.empty(box.sizes, dtype=tensor.dtype, device="cpu"))


def _read_row(stack: Tensor, row: int, box: Box) -> Tensor:
    return _read(stack, Box((row, *box.offsets), (1, *box.sizes)))[0]


def _mean_of_rows(stack: Tensor, box: Box) -> Tensor:
    total = torch.zeros(box.sizes, dtype=torch.promote_types(stack.dtype, torch.float32), device="cpu")
    for row in range(len(stack)):
        total += _read_row(stack, row, box)
    return total.div_(len(stack))

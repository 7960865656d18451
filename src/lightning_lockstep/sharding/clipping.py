"""Gradient clipping on shards."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.torch_compat import local_tensor


@torch.no_grad()
def clip_grad_norm_(
    context: ParallelContext,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch's function for any mixture of sharded and whole parameters, with one small collective a mesh."""
    norm_type = float(norm_type)
    by_mesh: defaultdict[Any, list[Tensor]] = defaultdict(list)
    with torch_compat.without_subclass_hooks():
        for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
            layout = (gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else (None, ())
            by_mesh[(*layout, gradient.device)].append(local_tensor(gradient))
    context.announce("clipping gradients")
    if not by_mesh:
        return torch.tensor(0.0)
    norms = [_norm(context, shards, norm_type, *layout) for layout, shards in by_mesh.items()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} of the gradients is non-finite, so it cannot be clipped. "
            "To scale the gradients by it anyway, pass error_if_nonfinite=False."
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for (_, _, device), shards in by_mesh.items():
        torch_compat.scale_(shards, factor.to(device))
    return total


def _norm(
    context: ParallelContext, shards: list[Tensor], order: float, mesh: Any, placements: Any, device: torch.device
) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (shard.dtype.to_real() for shard in shards), torch.float32)
    filled = [shard for shard in shards if shard.numel()] or [torch.zeros(1, dtype=dtype, device=device)]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(list(torch_compat.norms(filled, order))).to(dtype), order)
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            group = context.group(mesh.get_group(dim), device)
            everyones = norm.new_empty(group.size)
            group.all_gather(everyones, norm)
            norm = torch.linalg.vector_norm(everyones, order)
    return norm


@torch.no_grad()
def clip_grad_value_(parameters: Iterable[Tensor], limit: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local_tensor(parameter.grad).clamp_(-limit, limit)

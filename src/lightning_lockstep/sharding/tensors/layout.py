"""Between a whole tensor and this rank's part of it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.torch_compat import local_tensor


def like(sharded: Any, local: Tensor) -> DTensor:
    """`local` as this rank's part of a tensor laid out like `sharded`."""
    return torch_compat.wrap_like(sharded, local)


def own_part(sharded: DTensor, whole: Tensor) -> Tensor:
    """The part of `whole` that this rank holds of a tensor laid out like `sharded`."""
    for dim, placement in enumerate(sharded.placements):
        if isinstance(placement, Shard):
            length = whole.shape[placement.dim]
            rows = -(-length // sharded.device_mesh.size(dim))
            start = min(rows * sharded.device_mesh.get_local_rank(dim), length)
            whole = whole.narrow(placement.dim, start, min(rows, length - start))
    return whole


def padded_numel(tensor: Any) -> int:
    """How many values of a parameter each rank contributes to a gather. The last ranks add zeros."""
    shape, cut = list(tensor.shape), tensor.placements[-1]
    if isinstance(cut, Shard):
        shape[cut.dim] = -(-shape[cut.dim] // tensor.device_mesh.size(-1))
    return math.prod(shape)


def has_empty_shard(tensor: DTensor) -> bool:
    """On any rank."""
    cuts = [
        (tensor.shape[p.dim], tensor.device_mesh.size(d)) for d, p in enumerate(tensor.placements) if type(p) is Shard
    ]
    return any(-(-length // ranks) * (ranks - 1) >= length for length, ranks in cuts)


def gather_whole(tensor: DTensor) -> Tensor:
    """A new plain tensor with all of `tensor`'s values. The caller has made sure that every rank is here."""
    with torch_compat.without_subclass_hooks(), torch.inference_mode(False), torch.no_grad():
        mesh, (*outer, inner) = tensor.device_mesh, tensor.placements
        shard = local_tensor(tensor).to(mesh.device_type)  # it may be offloaded
        if inner != Shard(0) or not all(placement.is_replicate() for placement in outer):
            return local_tensor(like(tensor, shard).redistribute(mesh, [Replicate()] * mesh.ndim)).clone()
        group = ParallelContext.current().group(shard.device, mesh.get_group(mesh.ndim - 1))
        rows = -(-len(tensor) // group.size)
        padded = shard.new_empty((group.size, rows, *tensor.shape[1:]))
        padded[group.rank, : len(shard)] = shard
        group.all_gather(padded, padded[group.rank])
        return padded.flatten(0, 1)[: len(tensor)]

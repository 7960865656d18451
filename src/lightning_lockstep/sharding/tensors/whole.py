"""Gathers a sharded tensor."""

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import TensorLayout, is_sharded, padded_rows
from lightning_lockstep.torch_compat import local_tensor


def gather_whole(tensor: Tensor) -> Tensor:
    """Make a new plain tensor with all of `tensor`'s values. The caller has made sure that every rank is here."""
    if not is_sharded(tensor):
        return tensor.detach().clone()
    with torch_compat.without_subclass_hooks(), torch.inference_mode(False), torch.no_grad():
        mesh = tensor.device_mesh
        shard = local_tensor(tensor).to(mesh.device_type)  # it may be offloaded
        if not TensorLayout.of(tensor).is_cut_into_rows:
            on_device = torch_compat.wrap_like(tensor, shard)
            return local_tensor(on_device.redistribute(mesh, [Replicate()] * mesh.ndim)).clone()
        group = ParallelContext.current().group(mesh.get_group(mesh.ndim - 1), shard.device)
        padded = shard.new_empty((group.size, padded_rows(len(tensor), group.size), *tensor.shape[1:]))
        padded[group.rank, : len(shard)] = shard
        group.all_gather(padded, padded[group.rank])
        return padded.flatten(0, 1)[: len(tensor)]

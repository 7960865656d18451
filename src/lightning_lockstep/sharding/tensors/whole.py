"""Gathers a sharded tensor."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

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
        layout = TensorLayout.of(tensor)
        if layout.is_cut_into_rows:
            return _joined(shard, 0, len(tensor), mesh.get_group(mesh.ndim - 1))
        of_layer, *of_shard = layout.placements
        if layout.is_sliced and type(of_layer) is Shard and of_shard == [Shard(0)]:
            own_slice = _joined(shard, 0, layout.slice_box.sizes[0], mesh.get_group(1))
            return _joined(own_slice, of_layer.dim, tensor.shape[of_layer.dim], mesh.get_group(0)).contiguous()
        on_device = torch_compat.wrap_like(tensor, shard)
        return local_tensor(on_device.redistribute(mesh, [Replicate()] * mesh.ndim)).clone()


def _joined(part: Tensor, dim: int, length: int, process_group: dist.ProcessGroup) -> Tensor:
    """Join the ranks' parts along `dim`, where they have `length` values in all."""
    group = ParallelContext.current().group(process_group, part.device)
    rows = part.movedim(dim, 0)
    padded = rows.new_empty((group.size, padded_rows(length, group.size), *rows.shape[1:]))
    padded[group.rank, : len(rows)] = rows
    group.all_gather(padded, padded[group.rank])
    return padded.flatten(0, 1)[:length].movedim(0, dim)

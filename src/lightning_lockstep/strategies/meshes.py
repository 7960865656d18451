"""What `self.device_mesh` answers, for a module that shards or splits itself."""

import functools
from collections.abc import Callable

import torch
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep.context import ParallelContext

# Those of Lightning's `ModelParallelStrategy`.
_NAMES = ("data_parallel", "tensor_parallel")


class _DataMesh(DeviceMesh):
    """The replicas and shards, as `fully_shard` takes them. Lightning's names work on it too."""

    find_lightnings: Callable[[], DeviceMesh]

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        is_lightnings = set(_NAMES).issuperset([names] if isinstance(names, str) else names)
        return self.find_lightnings()[names] if is_lightnings else super().__getitem__(names)


def mesh_for_user(context: ParallelContext) -> DeviceMesh:
    if context.dims.layer.size > 1:
        return lightnings_mesh(context)
    mesh = object.__new__(_DataMesh)
    vars(mesh).update(vars(context.dims.mesh))
    mesh.find_lightnings = functools.partial(lightnings_mesh, context)
    return mesh


def lightnings_mesh(context: ParallelContext) -> DeviceMesh:
    """The mesh that `ModelParallelStrategy` would make. Every rank calls it."""
    dims = context.dims
    assert dims.gradients.process_group is not None
    groups = [dims.gradients.process_group, dims.layer.process_group or context.split(dims.layer.partition)]
    ranks = torch.arange(dims.model.size, device="cpu").view(-1, dims.layer.size)
    return DeviceMesh.from_group(groups, context.device.type, ranks, mesh_dim_names=_NAMES)

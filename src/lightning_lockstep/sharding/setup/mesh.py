"""Who shards with whom, who holds the same shards, and on which device."""

import os
import socket
import warnings
from collections.abc import Collection
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep.comm.backend import carries
from lightning_lockstep.context import Mesh, ParallelContext
from lightning_lockstep.sharding.setup.options import ShardingOptions


def with_mesh(context: ParallelContext, options: ShardingOptions) -> ParallelContext:
    """Every rank calls it. Groups that are made here get the run's timeout."""
    device, ranks_per_node = context.device, context.ranks_per_node or dist.get_world_size()
    given = options.device_mesh
    if isinstance(given, DeviceMesh):
        if given.device_type != device.type:
            raise ValueError(f"device_mesh is on {given.device_type}, but the model is to run on {device}.")
        layout = given.mesh.view(-1, given.shape[-1])
        check_shape(tuple(layout.shape), dist.get_world_size())
        shard_group, replica_group = given.get_group(given.ndim - 1), given.get_group(0)
    else:
        shape = mesh_shape(options, dist.get_world_size(), ranks_per_node)
        layout = torch.arange(dist.get_world_size(), device="cpu").view(shape)
        shard_group = context.subgroup(layout)
        replica_group = context.subgroup(layout.T) if len(layout) > 1 else shard_group
    shards = DeviceMesh.from_group(shard_group, device.type, mesh_dim_names=("shard",))
    size = size_after_forward(options, layout, ranks_per_node)
    secondary = context.subgroup(layout.reshape(-1, size), "secondary") if 1 < size < layout.shape[1] else None
    reshards = options.reshards_after_forward and (size > 1 or layout.shape[1] == 1)
    if len(layout) == 1:
        return replace(context, mesh=Mesh(shards, None, shards, reshards, secondary))
    groups, names = [replica_group, shard_group], ("replicate", "shard")
    whole = DeviceMesh.from_group(groups, device.type, layout, mesh_dim_names=names)
    return replace(context, mesh=Mesh(shards, replica_group, whole, reshards, secondary))


def mesh_shape(options: ShardingOptions, world_size: int, ranks_per_node: int) -> tuple[int, int]:
    """The numbers of replicas and of shards."""
    if options.device_mesh is not None:
        given = options.device_mesh
        replicas, shards = (1, *(given.shape if isinstance(given, DeviceMesh) else given))[-2:]
    else:
        shards = ranks_per_node if options.is_hybrid else 1 if options.mode.name == "NO_SHARD" else world_size
        replicas = world_size // shards
    check_shape((replicas, shards), world_size)
    return replicas, shards


def size_after_forward(options: ShardingOptions, layout: torch.Tensor, ranks_per_node: int) -> int:
    """Over how many ranks a unit is sharded between its two passes. `layout` has a row of ranks for each replica."""
    given, shards = options.reshard_after_forward, layout.shape[1]
    divisors = [size for size in range(1, shards + 1) if shards % size == 0]
    if given == "node":
        nodes = layout // ranks_per_node
        return max(size for size in divisors if not nodes.reshape(-1, size).diff().any())
    if given is None or isinstance(given, bool):
        return shards if options.reshards_after_forward else 1
    if given not in divisors:
        raise ValueError(
            f"reshard_after_forward={given} must divide the number of shards, which is {shards}. Pass 'node', or one "
            f"of {', '.join(map(str, divisors))}."
        )
    return int(given)


def check_shape(shape: tuple[int, ...], world_size: int) -> None:
    if shape[0] * shape[1] != world_size:
        fitting = [(world_size // shards, shards) for shards in range(1, world_size + 1) if world_size % shards == 0]
        raise ValueError(
            f"A device_mesh of {shape[0]} replicas by {shape[1]} shards needs {shape[0] * shape[1]} ranks, but there "
            f"are {world_size}. Pass one of device_mesh={', '.join(map(str, fitting))}."
        )


def count_ranks_per_node(context: ParallelContext) -> int:
    """Where no launcher of Lightning's tells us. Every rank calls it."""
    nodes = context.control.sync("counting the nodes", (socket.gethostname(), os.environ.get("GROUP_RANK")))
    return nodes.count(nodes[0])


def choose_device(
    device_id: int | str | torch.device | None, module_devices: Collection[torch.device], backend: str, rank: int
) -> torch.device:
    """Where a module will compute, given where its tensors are now."""
    on_accelerator = sorted((d for d in module_devices if d.type not in ("cpu", "meta")), key=str)
    if device_id is None:
        device = on_accelerator[0] if on_accelerator else torch.device("cpu")
    elif not isinstance(device_id, int):
        device = torch.device(device_id)
    elif (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        device = torch.device(accelerator.type, device_id)
    else:
        raise ValueError(f"device_id={device_id} is a GPU's index, and rank {rank} sees no GPU. Leave it out for CPU.")
    if device.type == "cpu":
        if not carries(backend, device):
            raise ValueError(
                f"The module is on CPU, but the {backend} backend cannot carry CPU tensors. "
                "Pass device_id to move it to this rank's GPU."
            )
        if device_id is None and torch.accelerator.is_available():
            warnings.warn("The module is on CPU and stays there. Pass device_id to train it on a GPU.", stacklevel=4)
        device = torch.device("cpu")
    elif device.index is None:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
        warnings.warn(
            f"device_id={device_id!r} has no index, so rank {rank} uses its current device, {device}. "
            "Pass an index, or set the current device first.",
            stacklevel=4,
        )
    for other in on_accelerator:
        if other != device:
            raise ValueError(
                f"On rank {rank} the module is on {other}, but it is to run on {device}. "
                "Leave the module on CPU, or make device_id and the module agree."
            )
    return device

"""Who shards with whom, who holds the same shards, and on which device."""

import os
import socket
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep.comm.backend import carries
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import MeshShape, grid_of, rows_along
from lightning_lockstep.sharding.setup.options import ShardingOptions


@dataclass(frozen=True)
class Resharding:
    """Whether units are resharded after their forward pass, and among whom: see Note [Secondary shards]."""

    after_forward: bool
    secondary: dist.ProcessGroup | None

    @classmethod
    def of(cls, options: ShardingOptions, context: ParallelContext) -> "Resharding":
        """Every rank calls it."""
        dims = context.dims
        rows = torch.tensor(dims.shard.rows, device="cpu")
        size = size_after_forward(options, rows, dims.ranks_per_node)
        secondary = None
        if 1 < size < dims.shard.size:
            secondary = context.split(rows_along(rows.view(-1, size), [1]), "secondary")
        return cls(options.reshards_after_forward and (size > 1 or dims.shard.size == 1), secondary)


def with_shards(context: ParallelContext, options: ShardingOptions) -> ParallelContext:
    """The context with the replicas and shards that the options ask for. Every rank calls it."""
    dims, given = context.dims, options.device_mesh
    shape = shape_of_mesh(options, dims.model.size, dims.ranks_per_node, dims.layer.size)
    if not isinstance(given, DeviceMesh):
        return context.sharded_on(grid_of(shape), {})
    if given.device_type != context.device.type:
        raise ValueError(f"device_mesh is on {given.device_type}, but the model is to run on {context.device}.")
    groups = {rows_along(given.mesh, [axis]): given.get_group(axis) for axis in range(given.ndim)}
    return context.sharded_on(given.mesh.reshape(shape), groups)


def shape_of_mesh(options: ShardingOptions, ranks: int, ranks_per_node: int, ranks_per_layer: int = 1) -> MeshShape:
    given = options.device_mesh
    ranks //= ranks_per_layer
    ranks_per_node = max(ranks_per_node // ranks_per_layer, 1)
    if given is not None:
        replicas, shards = (1, *(given.shape if isinstance(given, DeviceMesh) else given))[-2:]
    else:
        shards = ranks_per_node if options.is_hybrid else 1 if options.mode.name == "NO_SHARD" else ranks
        replicas = ranks // shards
    check_shape((replicas, shards), ranks)
    return MeshShape(replicas, shards, ranks_per_layer)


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

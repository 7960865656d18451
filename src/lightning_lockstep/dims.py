"""The groups of ranks, by the role that they have in training.

The ranks form a mesh with three axes, and each role is made of one or more of them:

    replicate  hold the same shards, and average their gradients. Under DDP all ranks lie on this axis.
    shard      divide the parameters between them.
    layer      work on the same batch, and each compute with a slice of a layer: tensor parallelism.

Context parallelism needs no axis. Neighbours on the first two share a batch, and still shard and average as before.

Code that computes asks for a role here. The world's rank and size serve only control, messages and files.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep.comm.subgroups import Partition

T = TypeVar("T")

AXES = ("replicate", "shard", "layer")
# The first axis of a sliced parameter's mesh. Its name says who has sliced it.
BY_PLAN = "layer"
BY_HAND = "layer_by_hand"


@dataclass(frozen=True)
class Ranks:
    """The ranks that have one role together with this one."""

    # All groups of this role, by the ranks' numbers in the world.
    partition: Partition
    # This rank's own group, and its place in it.
    members: tuple[int, ...]
    rank: int
    # A rank that is alone in its group needs none.
    process_group: dist.ProcessGroup | None

    @classmethod
    def among(cls, partition: Partition, process_group: dist.ProcessGroup | None) -> "Ranks":
        me = dist.get_rank()
        members = next(group for group in partition if me in group)
        return cls(partition, members, members.index(me), process_group)

    @property
    def size(self) -> int:
        return len(self.members)

    def pick(self, everyones: Sequence[T]) -> list[T]:
        """From a value of each rank in the world, take those of one group. All ranks take the same group's."""
        return [everyones[member] for member in self.partition[0]]

    def deal(self, values: Sequence[T]) -> list[T]:
        """From a value for each place in a group, make one for each rank in the world."""
        dealt = {member: value for group in self.partition for member, value in zip(group, values, strict=True)}
        return [dealt[member] for member in range(len(dealt))]


class MeshShape(NamedTuple):
    """The number of ranks on each axis."""

    replicate: int
    shard: int = 1
    layer: int = 1


@dataclass(frozen=True)
class ParallelDims:
    # It is named by `AXES`, and leaves out those that have no process group.
    mesh: DeviceMesh
    replicate: Ranks
    shard: Ranks
    layer: Ranks
    # They divide the tokens of one batch between them.
    tokens: Ranks
    # They read the same samples: tokens x layer.
    same_batch: Ranks
    # They read other samples, so they sum counts and logged values.
    batch: Ranks
    # They average their gradients: replicate x shard, which is also batch x tokens.
    gradients: Ranks
    # They hold the same part of a sharded parameter: replicate x layer.
    same_shard: Ranks
    # They hold the model between them, and each has all of a parameter that is not sharded: all three axes.
    model: Ranks
    ranks_per_node: int

    @classmethod
    def build(
        cls,
        grid: torch.Tensor,
        device_type: str,
        ranks_per_node: int,
        split: Callable[[Partition], dist.ProcessGroup],
        ranks_per_sequence: int = 1,
        is_sharded: bool = False,
    ) -> "ParallelDims":
        """Make the groups for a `grid` of ranks with the three axes. Every rank calls it.

        `split` returns this rank's process group in a partition.
        """

        def ranks_of(partition: Partition, is_needed: bool = False) -> Ranks:
            return Ranks.among(partition, split(partition) if is_needed or len(partition[0]) > 1 else None)

        def along(*axes: str, is_needed: bool = False) -> Ranks:
            return ranks_of(partition_along(grid, [AXES.index(axis) for axis in axes]), is_needed)

        # FSDP2, DDP and Lightning's collectives need a process group, even for a single rank.
        axes = {axis: along(axis, is_needed=axis == ("shard" if is_sharded else "replicate")) for axis in AXES}
        # Its axes are batch, tokens and layer.
        by_batch = torch.arange(grid.numel(), device="cpu").view(-1, ranks_per_sequence, grid.shape[-1])
        return cls(
            mesh=_named_mesh(grid, device_type, axes),
            **axes,
            tokens=ranks_of(partition_along(by_batch, [1])),
            same_batch=ranks_of(partition_along(by_batch, [1, 2])),
            batch=ranks_of(partition_along(by_batch, [0]), is_needed=True),
            gradients=along("replicate", "shard", is_needed=True),
            same_shard=along("replicate", "layer"),
            model=along(*AXES),
            ranks_per_node=ranks_per_node,
        )

    @property
    def shape(self) -> MeshShape:
        return MeshShape(self.replicate.size, self.shard.size, self.layer.size)

    @functools.cached_property
    def shard_mesh(self) -> DeviceMesh:
        """What FSDP2 is shown. The mean over the replicas is ours to take, so that it can be compressed."""
        assert self.shard.process_group is not None
        return DeviceMesh.from_group(self.shard.process_group, self.mesh.device_type, mesh_dim_names=("shard",))

    @functools.cached_property
    def sliced_mesh(self) -> DeviceMesh:
        """Where the parameters lie that a plan for tensor parallelism has sliced."""
        assert self.layer.process_group is not None and self.shard.process_group is not None
        return sliced_mesh(BY_PLAN, self.mesh.device_type, self.layer.process_group, self.shard.process_group)

    def nodes(self) -> Partition | None:
        """The ranks of each node. None unless there are several nodes, of several ranks each."""
        size = self.model.size
        if size % self.ranks_per_node or not 1 < self.ranks_per_node < size:
            return None
        return partition_along(torch.arange(size, device="cpu").view(-1, self.ranks_per_node), [1])


def grid_of(shape: MeshShape) -> torch.Tensor:
    """The ranks in their order. Those of one layer are neighbours, because they talk the most."""
    return torch.arange(shape.replicate * shape.shard * shape.layer, device="cpu").view(shape)


def sliced_mesh(name: str, device_type: str, layer: dist.ProcessGroup, shard: dist.ProcessGroup) -> DeviceMesh:
    """The mesh of a parameter that is sliced over the `layer` group, and whose slices are sharded."""
    of_layer, of_shard = (torch.tensor(dist.get_process_group_ranks(each), device="cpu") for each in (layer, shard))
    ranks = of_layer.unsqueeze(1) + of_shard - dist.get_rank()
    return DeviceMesh.from_group([layer, shard], device_type, ranks, mesh_dim_names=(name, "shard"))


def partition_along(grid: torch.Tensor, axes: Sequence[int]) -> Partition:
    """The groups of ranks that differ only in their places on `axes`. Each is in the order of a process group."""
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    size = torch.Size(grid.shape[axis] for axis in axes).numel()
    partition = grid.permute(*others, *axes).reshape(-1, size).tolist()
    return tuple(tuple(sorted(group)) for group in partition)


def _named_mesh(grid: torch.Tensor, device_type: str, axes: dict[str, Ranks]) -> DeviceMesh:
    groups = {name: ranks.process_group for name, ranks in axes.items() if ranks.process_group is not None}
    names = tuple(groups)
    if len(names) == 1:
        return DeviceMesh.from_group(groups[names[0]], device_type, mesh_dim_names=names)
    ranks = grid.reshape([axes[name].size for name in names])
    return DeviceMesh.from_group(list(groups.values()), device_type, ranks, mesh_dim_names=names)

"""Which part of a whole tensor a rank holds, and which other ranks hold the same part."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.dims import BY_HAND, BY_PLAN, ParallelDims, Ranks, partition_along


def padded_rows(rows: int, ranks: int) -> int:
    """How many of a tensor's rows each rank has room for. The last ranks hold fewer, or none."""
    return math.ceil(rows / ranks)


def own_rows(rows: int, ranks: int, rank: int) -> range:
    """The rows that one of several ranks holds, as torch deals them out."""
    step = padded_rows(rows, ranks)
    return range(min(step * rank, rows), min(step * (rank + 1), rows))


class Box(NamedTuple):
    """A block of a tensor's elements."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        offsets = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(end - offset for offset, end in zip(offsets, map(min, self.ends, other.ends), strict=True))
        return Box(offsets, sizes) if all(size > 0 for size in sizes) else None

    def view(self, tensor: Tensor, held: "Box | None" = None) -> Tensor:
        """This box's part of `tensor`, which is the whole, or the part of it that `held` says."""
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(dim, offset - (held.offsets[dim] if held else 0), size)
        return tensor

    def is_one_run(self, shape: Sequence[int]) -> bool:
        """Whether its elements follow each other in a contiguous tensor of `shape`."""
        first = next((dim for dim, size in enumerate(self.sizes) if size > 1), len(shape))
        return self.sizes[first + 1 :] == tuple(shape[first + 1 :])


@dataclass(frozen=True)
class TensorLayout:
    """How a tensor is spread over the ranks. A plain tensor has no mesh, and every rank holds all of it."""

    shape: torch.Size
    mesh: DeviceMesh | None = None
    placements: tuple[Placement, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        if not is_sharded(tensor):
            return cls(tensor.shape)
        return cls(tensor.shape, tensor.device_mesh, tensor.placements)

    @property
    def is_made_of_boxes(self) -> bool:
        """Whether each rank holds one block of the values. A sum that is not finished is an example of the opposite."""
        return all(type(placement) in (Shard, Replicate) for placement in self.placements)

    @property
    def is_cut_into_rows(self) -> bool:
        """Whether only its rows are divided, along the last axis of its mesh, as FSDP2 does by default."""
        return self.placements[-1:] == (Shard(0),) and all(each.is_replicate() for each in self.placements[:-1])

    @property
    def sliced_by(self) -> str | None:
        """`BY_PLAN` or `BY_HAND`, if the first axis of its mesh is that of tensor parallelism."""
        names = None if self.mesh is None else self.mesh.mesh_dim_names
        return names[0] if names and names[0] in (BY_PLAN, BY_HAND) else None

    @property
    def is_sliced(self) -> bool:
        return self.sliced_by is not None

    @property
    def differs_by_layer(self) -> bool:
        """Whether the ranks that split a layer hold different parts of it."""
        return self.is_sliced and not self.placements[0].is_replicate()

    @property
    def slice_box(self) -> Box:
        """The part that FSDP2 gathers on this rank: its slice, or all of it."""
        return self._box_after(self._cuts(axes=int(self.is_sliced)))

    @property
    def within_slice(self) -> "TensorLayout":
        """How `slice_box` is spread over the ranks that gather it."""
        if self.mesh is None or not self.is_sliced:
            return self
        return TensorLayout(torch.Size(self.slice_box.sizes), self.mesh["shard"], self.placements[1:])

    @property
    def box(self) -> Box:
        """The part that this rank holds."""
        return self._box_after(self._cuts())

    def boxes(self) -> dict[int, Box]:
        """The part that each rank of its mesh holds, by the rank's number in the world."""
        assert self.mesh is not None
        cuts = self._cuts()
        places = itertools.product(*map(range, self.mesh.shape))
        return {
            rank: self._box_after([cut._replace(rank=place[cut.axis]) for cut in cuts])
            for rank, place in zip(self.mesh.mesh.flatten().tolist(), places, strict=True)
        }

    def _box_after(self, cuts: list["_Cut"]) -> Box:
        offsets = [0] * len(self.shape)
        sizes = list(self.shape)
        for cut in cuts:
            rows = own_rows(sizes[cut.dim], cut.ranks, cut.rank)
            offsets[cut.dim] += rows.start
            sizes[cut.dim] = len(rows)
        return Box(tuple(offsets), tuple(sizes))

    @property
    def parts(self) -> int:
        """Into how many parts it is divided."""
        return math.prod(cut.ranks for cut in self._cuts())

    @property
    def padded_numel(self) -> int:
        """How many values each rank contributes to a gather. The last ranks fill their parts up with zeros."""
        sizes = list(self.slice_box.sizes)
        for cut in self._cuts()[len(self._cuts(axes=int(self.is_sliced))) :]:
            sizes[cut.dim] = padded_rows(sizes[cut.dim], cut.ranks)
        return math.prod(sizes)

    @property
    def leaves_a_rank_empty(self) -> bool:
        cuts = [cut._replace(rank=cut.ranks - 1) for cut in self._cuts()]
        sizes = self._box_after(cuts).sizes
        return any(not sizes[cut.dim] for cut in cuts)

    def own_part(self, whole: Tensor) -> Tensor:
        """The view of `whole` that this rank holds."""
        for cut in self._cuts():
            rows = own_rows(whole.shape[cut.dim], cut.ranks, cut.rank)
            whole = whole.narrow(cut.dim, rows.start, len(rows))
        return whole

    def holders(self, dims: ParallelDims) -> Ranks:
        """The ranks that hold the same part as this one. `dims` are those of the tensor's model."""
        if self.mesh is None:
            return dims.model
        if self.mesh.size() < dims.model.size:  # FSDP2 is not shown the replicas
            if self.differs_by_layer:
                return dims.replicate
            return dims.layer if self.within_slice.parts == dims.gradients.size else dims.same_shard
        axes = [axis for axis, placement in enumerate(self.placements) if placement.is_replicate()]
        if len(axes) == self.mesh.ndim:
            return dims.model
        return Ranks.among(partition_along(self.mesh.mesh, axes), self.mesh.get_group(axes[0]) if axes else None)

    def _cuts(self, axes: int | None = None) -> list["_Cut"]:
        """Those along its mesh's first `axes`, or along all."""
        if self.mesh is None:
            return []
        return [
            _Cut(placement.dim, axis, self.mesh.size(axis), self.mesh.get_local_rank(axis))
            for axis, placement in enumerate(self.placements[:axes])
            if type(placement) is Shard
        ]


class _Cut(NamedTuple):
    """One dimension of a tensor is divided between the `ranks` on a mesh's `axis`. This one has the place `rank`."""

    dim: int
    axis: int
    ranks: int
    rank: int


def is_sharded(value: object) -> TypeGuard[DTensor]:
    """Whether it is a tensor that is spread over a mesh."""
    return isinstance(value, DTensor)


def laid_out_like(tensor: Tensor, part: Tensor) -> Tensor:
    """A tensor with the layout of `tensor`, of which this rank holds `part`."""
    return torch_compat.wrap_like(tensor, part) if is_sharded(tensor) else part


def own_part(tensor: Tensor, whole: Tensor) -> Tensor:
    """The view of `whole` that this rank would hold if it were laid out like `tensor`."""
    return TensorLayout.of(tensor).own_part(whole)


def has_sharded_parameters(module: nn.Module, recurse: bool = True) -> bool:
    return any(map(is_sharded, module.parameters(recurse)))

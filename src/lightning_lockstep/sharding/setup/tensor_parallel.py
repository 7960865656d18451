"""Lays out the parameters that tensor parallelism has sliced: by a plan, or by the user's `parallelize_module`.

At rest both kinds lie on a mesh of (layer, shard), in that order. Each rank then holds one block of the whole tensor.
torch's own order makes the rows of a column layer strided. FSDP2 takes the new layout over.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.dims import BY_HAND, ParallelDims, sliced_mesh
from lightning_lockstep.layout import TensorLayout, is_sharded, own_rows
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.tensors.identity import become
from lightning_lockstep.sharding.tensors.sharded import ShardedTensor
from lightning_lockstep.torch_compat import local_tensor

_OTHER_RANKS = (
    "{name} is split over {ranks} ranks by tensor parallelism, and those ranks need the same batch. Pass "
    "FSDPStrategy(tensor_parallel_size={ranks}), and split the model on self.device_mesh['tensor_parallel']."
)
_BY_TRANSFORMERS = (
    "{name} is split over {ranks} ranks by tensor parallelism that Transformers has applied. Load it without tp_plan "
    "and tp_size, and pass FSDPStrategy(tensor_parallel_size={ranks})."
)
_OTHER_LAYOUT = (
    "{name} has the placements {placements}. A model that splits itself may use Shard or Replicate on "
    "self.device_mesh['tensor_parallel'], and fully_shard on self.device_mesh['data_parallel']."
)


class Slicing(NamedTuple):
    """What sharding must know of tensor parallelism."""

    # The ranks that split each layer with this one.
    ranks: tuple[int, ...]
    # The parameters to slice, each with its dimension.
    cuts: Mapping[nn.Parameter, int] = MappingProxyType({})
    # See Note [Slices].
    partial: Collection[nn.Parameter] = ()


def split_by_hand(root: nn.Module, layer_ranks: Collection[int] = ()) -> list[nn.Parameter]:
    """The parameters that the user has spread over the `layer_ranks`. It raises for one on any other ranks."""
    for path, module in root.named_modules():
        ranks = vars(module).get("_tp_size") or 1  # some versions of Transformers keep the parts in plain tensors
        if ranks > 1 and hasattr(type(module), "tp_plan"):
            raise ValueError(_BY_TRANSFORMERS.format(name=path or type(module).__name__, ranks=ranks))

    in_units = {id(each) for module in sharded_modules(root) for each in torch_compat.FsdpUnit(module).parameters}
    found: list[Any] = []
    for name, parameter in root.named_parameters():
        if not is_sharded(parameter) or isinstance(parameter, ShardedTensor):  # ours has been through this
            continue
        mesh = parameter.device_mesh
        data_axes = _count_data_parallel_axes(parameter.placements) if id(parameter) in in_units else 0
        if mesh.ndim == data_axes:
            continue
        ranks = math.prod(mesh.shape[data_axes:])
        if ranks > 1 and set(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))) != set(layer_ranks):
            raise ValueError(_OTHER_RANKS.format(name=name, ranks=ranks))
        is_known = data_axes < 2 and mesh.ndim == data_axes + 1 and type(parameter.placements[-1]) in (Shard, Replicate)
        if is_known:
            found.append(parameter)
        elif ranks > 1:
            raise ValueError(_OTHER_LAYOUT.format(name=name, placements=parameter.placements))
    return found


def _count_data_parallel_axes(placements: Sequence[Placement]) -> int:
    """`fully_shard` puts its axes first: perhaps one of replicas, and then the one along which it cuts."""
    return 2 if placements[0].is_replicate() else 1


@contextlib.contextmanager
def sharding_slices(
    parameters: Iterable[nn.Parameter], cuts: Mapping[nn.Parameter, int], dims: ParallelDims
) -> Iterator[None]:
    """Inside, the parameters in `cuts` are this rank's slices, to be sharded. Then they get their shapes back."""
    shapes = {parameter: parameter.shape for parameter in parameters if parameter in cuts}
    for parameter, shape in shapes.items():
        own = own_rows(shape[cuts[parameter]], dims.layer.size, dims.layer.rank)
        part = parameter.data.narrow(cuts[parameter], own.start, len(own))
        parameter.data = part.clone(memory_format=torch.contiguous_format)
    yield
    for parameter, shape in shapes.items():
        _lay_out(parameter, shape, dims.sliced_mesh, (Shard(cuts[parameter]), Shard(0)))


def reorder_axes(parameter: Tensor) -> None:
    """Put the layer's axis first, in a parameter that the user has split and that `fully_shard` has sharded."""
    layout = TensorLayout.of(parameter)
    assert layout.mesh is not None
    of_data, of_layer = layout.placements
    placements = (of_layer, Shard(of_data.dim))  # type: ignore[attr-defined]
    mesh = sliced_mesh(BY_HAND, layout.mesh.device_type, layout.mesh.get_group(1), layout.mesh.get_group(0))
    _lay_out(parameter, layout.shape, mesh, placements)


def _lay_out(parameter: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]) -> None:
    with torch_compat.without_subclass_hooks():
        stride = torch.empty(shape, device="meta").stride()
        laid_out = torch_compat.wrap_local(local_tensor(parameter).detach(), mesh, placements, shape, stride)
        become(parameter, nn.Parameter(laid_out, parameter.requires_grad))

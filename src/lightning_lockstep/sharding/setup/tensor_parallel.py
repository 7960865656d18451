"""Refuses a model that the user has split by tensor parallelism.

The ranks that split a layer must all work on one batch. Ours each get their own, so the layer would add up the partial
results of different samples.
"""

import math
from collections.abc import Sequence

from torch import nn
from torch.distributed.tensor import Placement

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.tensors.sharded import ShardedTensor

_REFUSAL = (
    "{} is split over {} ranks by tensor parallelism. Those ranks would need the same batch, and here each rank gets "
    "its own. Leave {} out and let FSDPStrategy shard the model, or use Lightning's ModelParallelStrategy."
)


def refuse_tensor_parallelism(root: nn.Module) -> None:
    """Raise if any parameter is spread over other ranks than those that `fully_shard` has spread it over."""
    for path, module in root.named_modules():
        ranks = vars(module).get("_tp_size") or 1  # some versions of Transformers keep the parts in plain tensors
        if ranks > 1 and hasattr(type(module), "tp_plan"):
            raise ValueError(_REFUSAL.format(path or type(module).__name__, ranks, "tp_plan and tp_size"))

    in_units = {id(each) for module in sharded_modules(root) for each in torch_compat.FsdpUnit(module).parameters}
    for name, parameter in root.named_parameters():
        if not is_sharded(parameter) or isinstance(parameter, ShardedTensor):  # ours has been through this
            continue
        sizes = parameter.device_mesh.shape
        if id(parameter) in in_units:
            sizes = sizes[_count_data_parallel_axes(parameter.placements) :]
        if math.prod(sizes) > 1:
            raise ValueError(_REFUSAL.format(name, math.prod(sizes), "parallelize_module or distribute_tensor"))


def _count_data_parallel_axes(placements: Sequence[Placement]) -> int:
    """`fully_shard` puts its axes first: perhaps one of replicas, and then the one along which it cuts."""
    return 2 if placements[0].is_replicate() else 1

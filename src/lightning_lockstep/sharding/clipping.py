"""Gradient clipping on shards."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.sharding.tensors.readers import readers
from lightning_lockstep.torch_compat import local_tensor


class _Spread(NamedTuple):
    """A gradient's layout without its shape, and its device. Gradients that have these in common get one norm."""

    mesh: DeviceMesh | None
    placements: tuple[Placement, ...]
    device: torch.device

    def dividing_groups(self) -> list[dist.ProcessGroup]:
        """The groups whose ranks hold different parts of such a gradient."""
        if self.mesh is None:
            return []
        return [self.mesh.get_group(axis) for axis, each in enumerate(self.placements) if not each.is_replicate()]


@torch.no_grad()
def clip_grad_norm_(
    context: ParallelContext,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clip by the total norm as torch's function does, for any mixture of sharded and whole parameters.

    It makes one small collective for each mesh axis that divides gradients.
    """
    norm_type = float(norm_type)
    by_spread: defaultdict[_Spread, list[Tensor]] = defaultdict(list)
    with torch_compat.without_subclass_hooks():
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None:
                layout = TensorLayout.of(gradient)
                by_spread[_Spread(layout.mesh, layout.placements, gradient.device)].append(local_tensor(gradient))
    context.announce("clipping gradients")
    if not by_spread:
        return torch.tensor(0.0)
    norms = [_norm(context, shards, norm_type, spread) for spread, shards in by_spread.items()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} of the gradients is non-finite, so it cannot be clipped. "
            "To scale the gradients by it anyway, pass error_if_nonfinite=False."
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for spread, shards in by_spread.items():
        torch_compat.scale_(shards, factor.to(spread.device))
    return total


def _norm(context: ParallelContext, shards: list[Tensor], order: float, spread: _Spread) -> Tensor:
    """The norm of all the whole gradients of which this rank holds `shards`."""
    dtype = functools.reduce(torch.promote_types, (shard.dtype.to_real() for shard in shards), torch.float32)
    filled = [shard for shard in shards if shard.numel()] or [torch.zeros(1, dtype=dtype, device=spread.device)]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(list(torch_compat.norms(filled, order))).to(dtype), order)
    for process_group in spread.dividing_groups():
        group = context.group(process_group, spread.device)
        everyones = norm.new_empty(group.size)
        group.all_gather(everyones, norm)
        norm = torch.linalg.vector_norm(everyones, order)
    return norm


@torch.no_grad()
def clip_grad_value_(parameters: Iterable[Tensor], limit: float) -> None:
    """Clamp this rank's part of each gradient to `limit`."""
    readers.before_edit("gradients")
    for parameter in parameters:
        if parameter.grad is not None:
            local_tensor(parameter.grad).clamp_(-limit, limit)

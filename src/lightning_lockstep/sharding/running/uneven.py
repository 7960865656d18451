"""A unit's reduction where not all ranks have come to the end of the unit's backward pass.

Note [Uneven reductions]
FSDP2 reduces a unit only as a backward pass leaves it. A rank that has skipped the unit still has shards that need the
others' gradients. It takes the same steps here, with zeros for those that it lacks. Where the ranks check the call, all
of them do so. Where they follow a schedule, this rank must send just what FSDP2 sends on the others.
"""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.control import Call, weak_replay
from lightning_lockstep.layout import TensorLayout, is_sharded, laid_out_like
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE
from lightning_lockstep.torch_compat import AVERAGED_DTYPES, first_divisor, local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

# For each of a unit's parameters, whether its gradient is reduced.
Wanted = tuple[bool, ...]


class UnevenReduction:
    """The service by which a rank takes part in a unit's reduction. See Note [Uneven reductions]."""

    def __init__(self, unit: "Unit") -> None:
        self.number = -1  # `Control` gives it one
        self._unit = unit
        self._calls: dict[Wanted, Call] = {}

    def call(self, wanted: Wanted) -> Call:
        """What a rank announces when it is about to reduce these gradients."""
        if wanted not in self._calls:
            self._calls[wanted] = Call(
                f"reducing the {sum(wanted)} gradients of {self._unit.label}",
                self.number,
                replay=weak_replay(self.replay, wanted),
                arguments=(wanted,),
            )
        return self._calls[wanted]

    def serve(self, wanted: Wanted) -> None:
        model = self._unit.model
        if not model.backward.is_unfinished:
            rank = model.dims.model.rank
            raise model.context.world.health.error(
                f"Other ranks reduce the gradients of {self._unit.label}, but the loss of rank {rank} does not "
                f"depend on that model at all. {UNITS_ADVICE}"
            )
        self._reduce(wanted, dtype=None)

    def replay(self, wanted: Wanted) -> bool:
        if not self._unit.model.backward.is_unfinished:  # `zero_grad` may be yet to come
            return False
        self._reduce(wanted, self._unit.reduction.last_dtype)
        return True

    @torch.no_grad()
    def _reduce(self, wanted: Wanted, dtype: torch.dtype | None) -> None:
        """Reduce the gradients that this rank has, in `dtype` or else in the one that the unit's policy names."""
        unit = self._unit
        model = unit.model
        shards = list(compress(unit.weights.shards, wanted))
        names = list(compress(unit.reduction.names, wanted))
        model.reductions.note_uneven(model.context)
        model.reductions.wait()
        model.reductions.wait_on_device(with_host=local_tensor(shards[0]).is_cpu)
        with torch_compat.without_subclass_hooks():
            unit.held_back.release(model.has_outside_gradients)
            gradients = self._take_gradients(wanted)
            used_here = model.backward.note_used(compress(names, (each is not None for each in gradients)))
            model.usage.before_zeros(name for name in names if name not in used_here)
            dtype = dtype or unit.fsdp.parameter_policies()[wanted.index(True)].reduce_dtype or shards[0].dtype
            rows = _pack(shards, gradients, unit.shard_group.size(), dtype, model.context.device)
            gradients.clear()
            _add_to_shards(shards, self._mean(wanted, rows))
        torch_compat.run_accumulation_hooks(shards)

    def _take_gradients(self, wanted: Wanted) -> list[Tensor | None]:
        """Take the whole gradients off the copies. A unit that this rank has never gathered has no copies."""
        copies = self._unit.weights.copies
        gradients = [_laid_out_like_copy(copy) for copy in copies] or [None] * len(wanted)
        for copy in compress(copies, wanted):
            copy.grad = None
        self._unit.reduction.sum_partial([each if has else None for each, has in zip(gradients, wanted, strict=True)])
        return list(compress(gradients, wanted))

    def _mean(self, wanted: Wanted, rows: Tensor) -> Tensor:
        """Make the collectives that FSDP2 makes, and return this rank's row of the mean."""
        unit = self._unit
        reduction = unit.reduction
        mesh = unit.device_mesh
        is_mean = rows.dtype in AVERAGED_DTYPES
        op = dist.ReduceOp.AVG if is_mean else dist.ReduceOp.SUM
        reduction.expect(wanted, may_be_in_background=False)
        if not is_mean:
            rows.div_(first_divisor(mesh.size()))
        mine = rows[0]
        if len(rows) > 1:
            mine = torch.empty_like(mine)
            reduction(mine, rows.flatten(), unit.shard_group, op)
        if mesh.ndim > 1:
            dist.all_reduce(mine, op, mesh.get_group(0))
        if reduction.ends_in_hook:
            reduction.after_scatter(mine)
        return mine if is_mean else mine.div_(mesh.size() / first_divisor(mesh.size()))


def _laid_out_like_copy(copy: Tensor) -> Tensor | None:
    """The copy's gradient. Where the user has split a layer, it may be a sum that is not finished."""
    gradient = copy.grad
    return gradient.redistribute(placements=copy.placements) if is_sharded(gradient) and is_sharded(copy) else gradient


def _pack(
    shards: Sequence[Tensor], gradients: Sequence[Tensor | None], ranks: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Lay whole gradients out as FSDP2 does: a row for each rank, with that rank's padded part of each gradient."""
    layouts = list(map(TensorLayout.of, shards))
    lengths = [layout.padded_numel for layout in layouts]
    rows = torch.zeros(ranks, sum(lengths), dtype=dtype, device=device)
    for layout, gradient, columns in zip(layouts, gradients, rows.split(lengths, 1), strict=True):
        if gradient is None:
            continue
        placement = layout.placements[-1]
        parts = local_tensor(gradient).chunk(ranks, placement.dim if isinstance(placement, Shard) else 0)
        for row, part in zip(columns, parts, strict=False):  # the last ranks may have no part
            row[: part.numel()].copy_(part.flatten())
    return rows


def _add_to_shards(shards: Sequence[Tensor], reduced: Tensor) -> None:
    lengths = [TensorLayout.of(shard).padded_numel for shard in shards]
    for shard, padded in zip(shards, reduced.split(lengths), strict=True):
        local = local_tensor(shard)
        add_gradient(shard, padded[: local.numel()].view(local.shape))


def add_gradient(shard: Tensor, part: Tensor) -> None:
    """Add this rank's part of a gradient to a sharded parameter's. The shard may keep its memory."""
    part = part.to(local_tensor(shard).device, shard.grad_dtype)
    if shard.grad is None:
        shard.grad = laid_out_like(shard, part)
    else:
        local_tensor(shard.grad).add_(part)

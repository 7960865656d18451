"""Splits a traced model's layers as tensor parallelism would, between ranks that send nothing."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_lockstep.layers.slices.exchange import LayerRanks
from lightning_lockstep.layers.slices.plans import plan_split
from lightning_lockstep.layers.slices.styles import split_layers
from lightning_lockstep.planner.meter import Meter

# The check of a plan computes in at least 32 bits.
_ITEMSIZE_IN_CHECKS = 4


class Slices:
    """The split of one model over `size` ranks, as the first rank sees it. A bad plan raises as it would in a run."""

    def __init__(self, root: nn.Module, given: Mapping[str, str] | None, size: int) -> None:
        self._plan = plan_split(root, given, size)
        self._size = size
        ranks = LayerRanks(size)
        # The first rank's slices are the largest.
        self.own_parts: dict[Tensor, Tensor] = {
            parameter: ranks.own_part(parameter.detach(), dim) for parameter, dim in self._plan.cuts.items()
        }
        self.partial = set(self._plan.partial)

    def split(self, meter: Meter) -> None:
        """Call it while the layers hold their `own_parts`, inside `with_tensors_replaced`."""
        split_layers(self._plan, _MeteredRanks(self._size, meter))

    def bytes_in_checks(self) -> dict[nn.Module, int]:
        """What the check of each scope holds at the scope's first call: see `layers/slices/check.py`.

        Those are whole copies of its weights, their gradients, and slices. A layer by itself has no check.
        """
        held = {}
        for scope in self._plan.scopes:
            if any(split.layer is scope.module for split in scope.layers):
                continue
            held[scope.module] = 0
            for parameter in scope.module.parameters():
                numel = parameter.numel() * (2 if parameter.requires_grad else 1)
                if parameter in self.own_parts:
                    numel += self.own_parts[parameter].numel()
                held[scope.module] += numel * max(parameter.itemsize, _ITEMSIZE_IN_CHECKS)
        return held


class _MeteredRanks(LayerRanks):
    def __init__(self, size: int, meter: Meter) -> None:
        super().__init__(size)
        self._meter = meter

    def all_reduce(self, tensor: Tensor) -> None:
        self._meter.note_sent(summed=2 * tensor.nbytes * (self.size - 1) / self.size)

    def all_gather(self, tensor: Tensor) -> Tensor:
        self._meter.note_sent(summed=tensor.nbytes * (self.size - 1))
        return super().all_gather(tensor)

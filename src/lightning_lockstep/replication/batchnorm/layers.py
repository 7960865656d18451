"""A model's BatchNorm layers, and how a rank takes part in the calls of one that it skips.

Note [Skipped layers]
In a sharded model, a rank that skips a layer serves its collectives with no samples. See Note [Requests]. It would be
wrong to do so for a call that the rank is yet to come to. So these requests are served after all others, and those of a
backward pass in the order in which autograd makes them. Which of a rank's calls belongs to which of another's is only
known if they make equally many. So in one step a rank either runs a layer or serves it, and anything else is an error.
"""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import NO_SERVICE, Call, weak_replay
from lightning_lockstep.replication.batchnorm.statistics import Statistics, join, track

if TYPE_CHECKING:
    from lightning_lockstep.replication.batchnorm.calls import NormCalls

PER_RANK = "Safeguards(sync_batchnorm=False) gives each rank statistics of its own."

StockLayer = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm

_LAST = 2**30  # as a call's deferral


class _Part(enum.Enum):
    """What this rank does for a layer in the current step."""

    OPEN = enum.auto()
    RUNS = enum.auto()
    SERVES = enum.auto()


class _LayerService:
    def __init__(self, serve: Callable[[torch.dtype], None]) -> None:
        self.number = NO_SERVICE  # `Control` gives it one, in a sharded model
        self.serve = serve


class NormLayer:
    """A layer with running statistics. Its model keeps it alive."""

    def __init__(self, path: str, module: StockLayer, context: ParallelContext, calls: "NormCalls") -> None:
        self.name = f"BatchNorm of {module.num_features} channels in {path}"
        self.module = module
        self.forward = _LayerService(self._serve_forward)
        self.backward = _LayerService(self._serve_backward)
        self._context = context
        self._calls = calls
        self._part = _Part.OPEN
        # The values that the calls had which this rank has served in this step. It stays on the device.
        self._values_served: Tensor | int = 0
        self._forward_calls: dict[torch.dtype, Call] = {}

    @property
    def can_be_skipped(self) -> bool:
        return self.forward.number != NO_SERVICE

    def end_step(self) -> None:
        self._part = _Part.OPEN
        self._values_served = 0

    def run_forward(self, dtype: torch.dtype) -> Call:
        """Note that this rank runs the layer, and return what it is to announce."""
        if self._part is _Part.SERVES and not self._values_served:  # all ranks have replayed a call that none made
            self._part = _Part.OPEN
        self._take(_Part.RUNS)
        if dtype not in self._forward_calls:
            self._forward_calls[dtype] = Call(
                self.name,
                self.forward.number,
                replay=weak_replay(self.replay, dtype),
                is_in_pass=True,
                arguments=(dtype,),
                deferral=_LAST,
            )
        return self._forward_calls[dtype]

    def backward_call(self, dtype: torch.dtype, position: int) -> Call:
        """`position` is that of the forward call, among those of all layers."""
        name = f"the backward pass of a {self.name}"
        return Call(name, self.backward.number, is_in_pass=True, arguments=(dtype,), deferral=_LAST - position)

    def replay(self, dtype: torch.dtype) -> bool:
        if self._part is _Part.RUNS:
            return False
        self._serve_forward(dtype)
        return True

    def _take(self, part: _Part) -> None:
        if self._part not in (_Part.OPEN, part):
            raise self._context.world.health.error(
                f"The ranks run a {self.name} unequally often or in different orders, so it cannot see the whole "
                f"batch. Run it alike on every rank, if only on an empty tensor. {PER_RANK}"
            )
        self._part = part

    @torch.no_grad()
    def _serve_forward(self, dtype: torch.dtype) -> None:
        self._take(_Part.SERVES)
        context = self._context
        layer = self.module
        self._calls.count_forward_call(context.control)
        group = context.group(context.dims.batch)
        nothing = torch.zeros(2 * layer.num_features + 1, dtype=dtype, device=context.device)
        rows = nothing.new_empty((group.size, len(nothing)))
        group.all_gather(rows, nothing)
        statistics = join(rows)
        self._values_served = self._values_served + statistics.total
        _track_if_any(statistics, layer)

    def _serve_backward(self, dtype: torch.dtype) -> None:
        self._take(_Part.SERVES)
        context = self._context
        nothing = torch.zeros(2, self.module.num_features, dtype=dtype, device=context.device)
        context.group(context.dims.batch).all_reduce(nothing)


def _track_if_any(statistics: Statistics, layer: StockLayer) -> None:
    """Update the layer's buffers as its own call would, unless no rank had a sample. The host does not wait."""
    assert layer.num_batches_tracked is not None and layer.running_mean is not None
    has_samples = statistics.total > 0
    batches = layer.num_batches_tracked.add_(has_samples)
    weight = has_samples.to(layer.running_mean.dtype)
    momentum = weight / batches.clamp(min=1) if layer.momentum is None else weight * layer.momentum
    track(statistics, layer.running_mean, layer.running_var, momentum)


def find_layers(root: nn.Module, context: ParallelContext, calls: "NormCalls") -> list[NormLayer]:
    return [
        NormLayer(path or "the root", module, context, calls)
        for path, module in root.named_modules()
        if isinstance(module, StockLayer) and module.track_running_stats
    ]

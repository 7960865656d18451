"""How fast the ranks compute and send, and how long a step takes at those speeds."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.planner.footprint import Footprint, Traffic
from lightning_lockstep.planner.meter import Measurement
from lightning_lockstep.planner.trace import Trace, TraceEvent, Update

_SECONDS_AN_OPERATION = 1e-5
# Of the shorter of two things that run side by side, this fraction still shows.
_NOT_HIDDEN = 0.2
_REPEATS = 3


@dataclass(frozen=True)
class Speeds:
    """Per second: flops, and the bytes of a rank's memory, of its link inside a node, and of a node's to the others.

    The defaults are round figures for a current GPU server.
    """

    flops: float = 400e12
    memory: float = 2e12
    link: float = 200e9
    network: float = 50e9

    def step_seconds(self, footprint: Footprint, trace: Trace | None, update: Update, accumulation: int) -> float:
        """The time of one optimizer step, with its `accumulation` batches."""
        computing_forward = 0.0
        computing_backward = 0.0
        for segment in trace or ():
            if segment.event in (TraceEvent.BACKWARD, TraceEvent.GRADIENT):
                computing_backward += self._computing(segment.measured)
            else:
                computing_forward += self._computing(segment.measured)

        def with_traffic(computing: float, *parts: Traffic) -> float:
            computing += sum(part.copied for part in parts) * 2 / self.memory  # a copy reads and writes
            sending = sum(map(self._sending, parts))
            not_hidden = _NOT_HIDDEN if footprint.overlaps else 1
            return max(computing, sending) + min(computing, sending) * not_hidden

        forward = with_traffic(computing_forward, footprint.forward)
        backward = with_traffic(computing_backward, footprint.backward, footprint.reduce_scatter, footprint.all_reduce)
        if footprint.holds_gradients:
            accumulating = with_traffic(computing_backward, footprint.backward)
        else:
            accumulating = with_traffic(computing_backward, footprint.backward, footprint.reduce_scatter)
        stepping = self._computing(update.measured._replace(operations=0)) / footprint.shards
        exchanging = self._sending(footprint.exchanges(trace))  # the layers wait for it
        return accumulation * (forward + exchanging) + (accumulation - 1) * accumulating + backward + stepping

    def _sending(self, traffic: Traffic) -> float:
        return max(traffic.sent / self.link, traffic.between_nodes / self.network)

    def _computing(self, measured: Measurement) -> float:
        return measured.flops / self.flops + measured.moved / self.memory + measured.operations * _SECONDS_AN_OPERATION


def measure_speeds(context: ParallelContext, dtype: torch.dtype, limit: int) -> Speeds:
    """Time the ranks, in a small part of `limit` bytes. Every rank calls it, and gets the medians of all."""
    device = context.device
    dims = context.dims
    everyone = context.group(dims.model)
    ranks_by_node = dims.nodes()
    node = everyone if ranks_by_node is None else context.group(context.split(ranks_by_node))
    nbytes = max(min(limit // 32, 2**23 if device.type == "cpu" else 2**26), everyone.size)
    side = min(int((nbytes / dtype.itemsize) ** 0.5) + 1, 256 if device.type == "cpu" else 4096)
    whole = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    other = torch.empty_like(whole)
    matrix = torch.ones(side, side, dtype=dtype, device=device)

    def seconds(action: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + _REPEATS):
            context.control.sync("timing the ranks")
            start = time.perf_counter()
            action()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times[1:])  # the first run warms up

    def gathering(group: Group) -> float:
        piece = nbytes // group.size
        return nbytes / seconds(lambda: group.all_gather(whole[: piece * group.size], other[:piece]))

    nodes = math.ceil(everyone.size / dims.ranks_per_node)
    mine = Speeds(
        flops=2 * side**3 / seconds(lambda: matrix @ matrix),
        memory=2 * nbytes / seconds(lambda: other.copy_(whole)),
        link=gathering(node) * max(node.size - 1, 1) / node.size,
        network=gathering(everyone) * max(nodes - 1, 1) / nodes,
    )
    everyones = context.control.sync("sharing speeds", mine)
    return Speeds(
        flops=statistics.median(speeds.flops for speeds in everyones),
        memory=statistics.median(speeds.memory for speeds in everyones),
        link=statistics.median(speeds.link for speeds in everyones),
        network=statistics.median(speeds.network for speeds in everyones),
    )

"""How fast the ranks compute and send, and how long a step takes at those speeds."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch

from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.planner.layout import Layout, Traffic
from lightning_lockstep.planner.meter import Reading
from lightning_lockstep.planner.rehearsal import Event, Trace, Update

_SECONDS_AN_OPERATION = 1e-5
# Of the shorter of two things that run side by side, this share still shows.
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

    def step_seconds(self, layout: Layout, trace: Trace | None, update: Update, accumulation: int) -> float:
        passes, in_backward = [0.0, 0.0], False
        for event, _, reading in trace or ():
            in_backward = event in (Event.BACKWARD, Event.GRADIENT)
            passes[in_backward] += self._computing(reading)

        def beside(computing: float, *parts: Traffic) -> float:
            computing += sum(part.copied for part in parts) * 2 / self.memory
            sending = sum(max(part.sent / self.link, part.between_nodes / self.network) for part in parts)
            return max(computing, sending) + min(computing, sending) * (_NOT_HIDDEN if layout.overlaps else 1)

        forward, backward = beside(passes[0], layout.forward), beside(passes[1], layout.backward, layout.reduction)
        accumulating = beside(passes[1], layout.backward) if layout.holds_gradients else backward
        stepping = self._computing(update.reading._replace(operations=0)) / layout.shards
        return accumulation * forward + (accumulation - 1) * accumulating + backward + stepping

    def _computing(self, reading: Reading) -> float:
        return reading.flops / self.flops + reading.moved / self.memory + reading.operations * _SECONDS_AN_OPERATION


def measure_speeds(context: ParallelContext, dtype: torch.dtype, limit: int) -> Speeds:
    """With a small part of `limit` bytes. Every rank calls it, and gets the same."""
    device, dims = context.device, context.dims
    everyone = context.group(dims.model)
    ranks_by_node = dims.nodes()
    node = everyone if ranks_by_node is None else context.group(context.split(ranks_by_node))
    nbytes = max(min(limit // 32, 2**23 if device.type == "cpu" else 2**26), everyone.size)
    side = min(int((nbytes / dtype.itemsize) ** 0.5) + 1, 256 if device.type == "cpu" else 4096)
    whole = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    other, matrix = torch.empty_like(whole), torch.ones(side, side, dtype=dtype, device=device)

    def seconds(action: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + _REPEATS):
            context.control.sync("timing the ranks")
            start = time.perf_counter()
            action()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times[1:])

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
    return Speeds(*map(statistics.median, zip(*context.control.sync("sharing speeds", astuple(mine)), strict=True)))

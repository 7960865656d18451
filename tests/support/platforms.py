"""Where a test's ranks compute, and how their tensors travel. The one-process oracle always runs on plain CPU.

A test that carries one of the marks below runs once on each of its platforms. It is written once: the helpers in
`ranks` and `training` ask `current()` for the device, the backend and Lightning's arguments.
"""

import contextlib
import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from tests.support import simulator


@dataclass(frozen=True)
class Platform:
    name: str
    device_type: str = "cpu"
    backend_name: str = "gloo"
    shared_memory: bool = True

    @property
    def _shares_one_gpu(self):
        """nccl takes one rank a GPU, so where they are too few the ranks share the first, on gloo."""
        return self.device_type == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count()

    @property
    def backend(self):
        return "gloo" if self._shares_one_gpu else self.backend_name

    def device(self, rank):
        if self.device_type == "cpu":
            return torch.device("cpu")
        return torch.device(self.device_type, 0 if self._shares_one_gpu else rank)

    def strategy_options(self):
        options = {} if self.shared_memory else {"shared_memory": False}
        if self.backend == "vendor" or self._shares_one_gpu:
            options["process_group_backend"] = self.backend
        if self.device_type != "cpu":
            # All nodes are one machine, so a later node has the later devices.
            per_node, node = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_RANK"])
            options["parallel_devices"] = [self.device(node * per_node + place) for place in range(per_node)]
        return options

    def enter(self):
        """The first thing that a rank does."""
        if self.device_type == "sim":
            simulator.install(self.backend)
        elif self.backend == "vendor":
            dist.Backend.register_backend("vendor", dist.ProcessGroupGloo, devices=["cpu"])

    def leave(self):
        if self.device_type == "sim":
            assert not simulator.hazards(), "\n".join(["Streams lack an order:", *simulator.hazards()])


PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("cpu"),
        Platform("network", shared_memory=False),
        # Under another name, gloo is a backend that we know nothing of, so tensors travel by torch's collectives.
        Platform("native", backend_name="vendor", shared_memory=False),
        Platform("sim", "sim", "nccl"),
        Platform("simccl", "sim", "simccl"),
        Platform("cuda", "cuda", "nccl"),
    )
}

on = pytest.mark.platforms.with_args
everywhere = on("cpu", "native", "sim", "cuda")
on_every_transport = on("cpu", "network", "native", "sim", "cuda")
on_cpu_and_native = on("cpu", "native")
on_devices = on("sim", "cuda")

_current = PLATFORMS["cpu"]


def current():
    return _current


def select(name):
    """Ranks that are forked from now on inherit it."""
    global _current
    _current = PLATFORMS[name]


@contextlib.contextmanager
def using(name):
    before = _current.name
    select(name)
    try:
        yield
    finally:
        select(before)

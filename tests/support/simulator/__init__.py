"""A simulated accelerator, "sim", on which code that is written for GPUs and nccl runs on a CPU. See README.md."""

import torch

from tests.support.simulator import autocast, backend, batchnorm, library, runtime
from tests.support.simulator.library import Unavailable, build, hazards, take_host_waits

__all__ = ["Unavailable", "build", "hazards", "install", "take_host_waits"]


def install(backend_name="nccl"):
    """Make "sim" this process's accelerator, for good. Call it in a rank, never in pytest's own process.

    Under the name "nccl", code takes its branches for nccl. Under any other, those for xccl, hccl and the like.
    """
    torch.utils.rename_privateuse1_backend("sim")
    library.load()
    runtime.install()
    autocast.install()
    batchnorm.install()
    # Forward-mode differentiation asks for zeros without memory, which could not be copied from the CPU's kernel.
    library.kernels("aten").impl("_efficientzerotensor", torch.zeros)
    backend.install(backend_name)

"""A module whose parameters every rank holds whole."""

from lightning_lockstep.replication.batchnorm import enable_cpu_sync_batchnorm
from lightning_lockstep.replication.bucket_gate import communicates_in_backward
from lightning_lockstep.replication.gradients import Averager, UsageTracker
from lightning_lockstep.replication.torch_hooks import TorchHook
from lightning_lockstep.replication.wrapper import ReplicatedModule

__all__ = [
    "Averager",
    "ReplicatedModule",
    "TorchHook",
    "UsageTracker",
    "communicates_in_backward",
    "enable_cpu_sync_batchnorm",
]

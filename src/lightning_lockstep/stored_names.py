"""Keeps the names that stored pickles hold loading, after their code has moved.

A checkpoint's hyperparameters, or a model that was saved whole, name classes and functions by their module.
`tests/checkpoint/test_stored_names.py` loads each such name from a file that a release wrote.
"""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_lockstep.control import Safeguards
from lightning_lockstep.data.resumable import ResumableLoader
from lightning_lockstep.numerics.metrics import sync_metric
from lightning_lockstep.replication.batchnorm.interception import serving_sync_batchnorm
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.strategies.fabric.checkpoints import FabricCheckpoints
from lightning_lockstep.strategies.fabric.strategy import SyncControl
from lightning_lockstep.strategies.options import StrategyOptions
from lightning_lockstep.strategies.planning.choosing import Planning
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.strategies.sharder import Sharder
from lightning_lockstep.strategies.trainer.checkpoints import TrainerCheckpoints


class _RunOfFormat2(Run):
    """A `Run` that is unpickled from the attributes that it had in format 2."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        Run.__init__(self, state["settings"])
        self.plan = state["plan"]


class _SyncBatchNormOfFormat1(nn.SyncBatchNorm):
    """It works on CPU ranks also outside a run, where torch's does not."""

    def forward(self, input: Tensor) -> Tensor:
        with serving_sync_batchnorm():
            return super().forward(input)


_MOVED: dict[str, object] = {
    # Of format 1.
    "agreement.safeguards.Safeguards": Safeguards,
    "replication.batchnorm.SyncBatchNorm": _SyncBatchNormOfFormat1,
    "adapters.lightning_compat.metrics._sync": sync_metric,
    "adapters.fabric._DDPSyncControl": SyncControl,
    "adapters.fabric._FSDPSyncControl": SyncControl,
    "sharding.options.ShardingOptions": ShardingOptions,
    # Of format 2: what a pickled strategy, or a loader that Fabric has set up, consists of.
    "adapters.arguments.Settings": StrategyOptions,
    "adapters.fabric._SyncControl": SyncControl,
    "adapters.fabric_checkpoints.FabricCheckpoints": FabricCheckpoints,
    "adapters.planning.Planning": Planning,
    "adapters.run.Run": _RunOfFormat2,
    "adapters.sharded.Sharding": Sharder,
    "adapters.trainer_checkpoints.TrainerCheckpoints": TrainerCheckpoints,
    "checkpoint.state.loaders.ResumableLoader": ResumableLoader,
}


def provide_old_modules() -> None:
    """Put a module that holds only those names in the place of each one that is gone."""
    for path, value in _MOVED.items():
        *packages, name = path.split(".")
        module_name = "lightning_lockstep"
        for package in packages:
            module_name += f".{package}"
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, name, value)

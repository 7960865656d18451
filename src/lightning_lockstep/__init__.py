"""DDP and fully sharded strategies for PyTorch Lightning that give one device's numbers on many."""

import importlib
from typing import TYPE_CHECKING

from lightning_lockstep import fabric, registry, stored_names
from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.compression import Compressor, PowerSGD
from lightning_lockstep.control import Safeguards
from lightning_lockstep.evaluation.gathers import all_gather_uneven
from lightning_lockstep.evaluation.predictions import gather_predictions
from lightning_lockstep.numerics.marking import weighted
from lightning_lockstep.optim.combined import CombinedOptimizer
from lightning_lockstep.pytorch import DDPStrategy, FSDPStrategy, TimeReport
from lightning_lockstep.registry import register, unregister
from lightning_lockstep.sharding.full_params import summon_full_params
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.setup.build import shard
from lightning_lockstep.sharding.setup.pretrained import load_pretrained
from lightning_lockstep.sharding.unshard import unshard
from lightning_lockstep.strategies.models import no_sync
from lightning_lockstep.strategies.planning.estimate import estimate

__all__ = [
    "CheckpointError",
    "CombinedOptimizer",
    "Compressor",
    "DDPStrategy",
    "FSDPStrategy",
    "LockstepError",
    "PowerSGD",
    "Safeguards",
    "TimeReport",
    "all_gather_uneven",
    "estimate",
    "fabric",
    "gather_predictions",
    "load_checkpoint",
    "load_pretrained",
    "no_sync",
    "register",
    "shard",
    "sharded_modules",
    "summon_full_params",
    "unregister",
    "unshard",
    "weighted",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These modules are missing only where their namespace is too old. Importing one says so."""
        if name in ("pytorch_lightning", "lightning_fabric"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


registry.add_own_names()
stored_names.provide_old_modules()

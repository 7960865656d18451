"""The sharded models of this process, for torch's calls that are handed a tensor and nothing else."""

import weakref
from typing import TYPE_CHECKING

from torch.optim import Optimizer

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel

living_models: "weakref.WeakSet[ShardedModel]" = weakref.WeakSet()
# The optimizers of sharded parameters that are inside their `step`.
stepping_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

"""The sharded models of this process, for torch's calls that are handed a tensor and nothing else."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel

living_models: "weakref.WeakSet[ShardedModel]" = weakref.WeakSet()

"""Keeps a run's numbers those of one process: it weighs losses, syncs metrics, and reports what it cannot mend."""

from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import ShardedModel

# A model that has been set up. A run may have several.
Parallel = ReplicatedModule | ShardedModel

"""One process's numbers: the order of the data, the weights of losses, and checks for what we cannot mend."""

from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import ShardedModel

Parallel = ReplicatedModule | ShardedModel

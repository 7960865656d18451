"""How far a backward pass reduces its gradients while they accumulate over several batches.

Note [Accumulating in shards]
Whole gradients take as much memory as the model that was sharded to fit. So a batch that only accumulates still
reduces them within the shard group. The mean over the replicas, which crosses the network, waits for the last batch.
Its reduction takes what the shards have collected along. Parameters that stay whole wait for that batch too.
"""

import enum


class Sync(enum.Enum):
    ALL = enum.auto()  # Over all ranks.
    WITHIN_SHARDS = enum.auto()  # See Note [Accumulating in shards].
    NONE = enum.auto()  # See Note [Held-back gradients].

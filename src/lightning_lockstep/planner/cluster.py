"""The ranks that a prediction is for."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    """`is_native` says that torch's collectives carry the tensors, as they do on GPUs."""

    world_size: int
    ranks_per_node: int
    is_accelerated: bool
    is_native: bool
    shares_memory: bool = True

    @property
    def nodes(self) -> int:
        return math.ceil(self.world_size / self.ranks_per_node)

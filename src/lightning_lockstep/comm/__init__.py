"""Moves tensors and messages between ranks.

The `World` makes a `Group` for each set of ranks, and picks its `Transport`: torch's own collectives, or one of ours
for the CPU. The `Health` that they all have in common says whether the ranks can still talk.
"""

from lightning_lockstep.comm.group import Group, Pending
from lightning_lockstep.comm.health import LockstepError, name_ranks
from lightning_lockstep.comm.stats import CommStats
from lightning_lockstep.comm.world import World

__all__ = ["CommStats", "Group", "LockstepError", "Pending", "World", "name_ranks"]

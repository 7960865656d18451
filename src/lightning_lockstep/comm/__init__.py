"""Moves tensors between ranks."""

from lightning_lockstep.comm.group import Group, Pending
from lightning_lockstep.comm.health import LockstepError, name_ranks
from lightning_lockstep.comm.stats import CommStats
from lightning_lockstep.comm.world import World

__all__ = ["CommStats", "Group", "LockstepError", "Pending", "World", "name_ranks"]

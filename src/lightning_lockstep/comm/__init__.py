"""Moves tensors between ranks."""

from lightning_lockstep.comm.backend import check_backend, choose_backend
from lightning_lockstep.comm.group import Group, Pending
from lightning_lockstep.comm.health import LockstepError, name_ranks
from lightning_lockstep.comm.host_link import usable_cores
from lightning_lockstep.comm.stats import CommStats
from lightning_lockstep.comm.world import World, current_world, existing_world, open_world

__all__ = [
    "CommStats",
    "Group",
    "LockstepError",
    "Pending",
    "World",
    "check_backend",
    "choose_backend",
    "current_world",
    "existing_world",
    "name_ranks",
    "open_world",
    "usable_cores",
]

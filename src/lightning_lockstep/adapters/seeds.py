"""The ranks' random streams."""

import os
from typing import Any

import torch

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.randomness import random_state, set_random_state

_HOST = torch.device("cpu")


def state_before_reseeding() -> dict[str, Any]:
    """After `seed_everything`, Lightning seeds the ranks again as they connect. One process would go on."""
    return random_state(_HOST)


def go_on_from(state: dict[str, Any], context: ParallelContext) -> None:
    """Ranks with one seed are left with one state, as in Lightning, but it is the one that rank 0 had."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    mine = (seed, seed and state) if context.world.rank == 0 else None
    first_seed, first_state = context.control.sync("agreeing on a random state", mine)[0]
    if seed is not None:
        set_random_state(first_state if seed == first_seed else state, _HOST)

"""The ranks' random streams.

After `seed_everything`, Lightning seeds the ranks again as they connect, where one process would go on. The `setup`
hooks must see that seed, or a `random_split` there would differ between `fit` and `test`.
"""

import os
import random

import numpy as np
import torch

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.randomness import digest_of, random_state, set_random_state

_HOST = torch.device("cpu")


class Reseeding:
    def __init__(self) -> None:
        self._before, self._after = random_state(_HOST), -1

    def has_happened(self) -> None:
        self._after = _digest()

    def undo(self, context: ParallelContext) -> None:
        """Unless numbers were drawn since. Ranks with one seed are left with one state, the one that rank 0 had."""
        seed = os.environ.get("PL_GLOBAL_SEED")
        mine = (seed, self._before if seed and self._after == _digest() else None) if context.world.rank == 0 else None
        first_seed, first_state = context.control.sync("agreeing on a random state", mine)[0]
        if seed is not None and first_state is not None:
            set_random_state(first_state if seed == first_seed else self._before, _HOST)


def _digest() -> int:
    return digest_of(random_state(_HOST))


def draws_like_rank_0(context: ParallelContext) -> bool:
    """Every rank calls it. Rank 0 keeps its streams, and so one process's order of the data."""
    mine = {name: digest_of(value) for name, value in random_state(context.device).items() if name != "loaders"}
    first = context.control.sync("comparing random states", mine if context.world.rank == 0 else None)[0]
    return context.world.rank != 0 and bool(mine.items() & first.items())


def take_own_seed(context: ParallelContext) -> None:
    seed = digest_of([random_state(context.device), context.world.rank])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if context.device.type != "cpu":
        torch.get_device_module(context.device).manual_seed(seed)

"""The ranks' random streams.

After `seed_everything`, Lightning seeds the ranks again as they connect, where one process would go on. The `setup`
hooks must see that seed, or a `random_split` there would differ between `fit` and `test`.
"""

import os
import pickle

import torch

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.randomness import random_state, set_random_state

_HOST = torch.device("cpu")


class Reseeding:
    def __init__(self) -> None:
        self._before, self._after = random_state(_HOST), b""

    def has_happened(self) -> None:
        self._after = _digest()

    def undo(self, context: ParallelContext) -> None:
        """Unless numbers were drawn since. Ranks with one seed are left with one state, the one that rank 0 had."""
        seed = os.environ.get("PL_GLOBAL_SEED")
        mine = (seed, self._before if seed and self._after == _digest() else None) if context.world.rank == 0 else None
        first_seed, first_state = context.control.sync("agreeing on a random state", mine)[0]
        if seed is not None and first_state is not None:
            set_random_state(first_state if seed == first_seed else self._before, _HOST)


def _digest() -> bytes:
    state = random_state(_HOST)
    return pickle.dumps((state["python"][1].tolist(), state["numpy"], state["torch"].tolist()))

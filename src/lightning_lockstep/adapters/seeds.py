"""The ranks' random streams.

After `seed_everything`, Lightning seeds the ranks again as they connect, where one process would go on. The `setup`
hooks must see that seed, or a `random_split` there would differ between `fit` and `test`.
"""

import os
import random
import zlib

import numpy as np
import torch

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.randomness import random_state, set_random_state
from lightning_lockstep.sharding.tensors.views import convert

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
    return _as_bytes(tuple(random_state(_HOST).values()))


def _as_bytes(state: object) -> bytes:
    return repr(convert(state, torch.Tensor, torch.Tensor.tolist)).encode()


def give_each_rank_its_own(context: ParallelContext) -> None:
    """Rank 0 keeps its streams, and so one process's order of the data. So do ranks that have their own already."""
    state = random_state(context.device)
    mine = {name: zlib.crc32(_as_bytes(value)) for name, value in state.items() if name != "loaders"}
    first = context.control.sync("giving each rank its own random numbers", mine if context.world.rank == 0 else None)[
        0
    ]
    if context.world.rank and mine.items() & first.items():
        seed = zlib.crc32(repr((mine, context.world.rank)).encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if context.device.type != "cpu":
            torch.get_device_module(context.device).manual_seed(seed)

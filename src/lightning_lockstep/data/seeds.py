"""The ranks' seeds at the start of a run. `streams.py` has what happens in its steps.

After `seed_everything`, Lightning seeds the ranks again as they connect, where one process would go on. The `setup`
hooks must see that seed, or a `random_split` there would differ between `fit` and `test`. So we undo it after them.
"""

import os
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.randomness import digest_of, global_state, random_state, set_global_state, set_random_state

_HOST = torch.device("cpu")


class _Seeding(NamedTuple):
    seed: str | None
    # The state before the ranks connected. None if numbers were drawn since.
    state: dict[str, Any] | None


def host_random_state() -> dict[str, Any]:
    return global_state(_HOST)


class Seeds:
    """Make one as soon as the ranks have connected. `before` is the `host_random_state` from before that.

    `per_rank` is the strategy's `seed_per_rank`.
    """

    def __init__(self, context: ParallelContext, before: dict[str, Any], per_rank: bool | None) -> None:
        self._context = context
        self._before: dict[str, Any] | None = before
        self._digest_after = digest_of(host_random_state())
        self._per_rank = per_rank
        self._needs_own_seed = False

    def after_setup_hooks(self) -> None:
        """Undo Lightning's second seeding, once. Every rank calls it."""
        before, self._before = self._before, None
        if before is None:
            return
        if self._context.safeguards.keep_order:
            self._undo_reseeding(before)
        self._follow_first_of_batch()

    def compare(self) -> None:
        """Find out whether this rank draws the same numbers as one that has other samples. Every rank calls it."""
        self._follow_first_of_batch()
        if self._per_rank is None and self._context.dims.model.size > 1:
            self._context.control.sync("comparing random states")  # see Note [Anchors]
        self._needs_own_seed = bool(self._per_rank) and self._draws_like_first_rank()

    def before_training(self) -> None:
        """Take a seed of this rank's own, if it needs one. Earlier, the ranks could split their data differently."""
        if not self._needs_own_seed:
            return
        self._needs_own_seed = False
        device = self._context.device
        seed = digest_of([global_state(device), self._context.dims.batch.rank])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _undo_reseeding(self, before: dict[str, Any]) -> None:
        """Ranks with one seed are left with one state: the one that rank 0 had."""
        context = self._context
        seed = os.environ.get("PL_GLOBAL_SEED")
        is_untouched = bool(seed) and self._digest_after == digest_of(host_random_state())
        mine = _Seeding(seed, before if is_untouched else None)
        first = context.control.broadcast("agreeing on a random state", mine)
        if seed is not None and first.state is not None:
            set_global_state(first.state if seed == first.seed else before, _HOST)

    def _follow_first_of_batch(self) -> None:
        """Ranks that work on one batch must draw the same dropout masks and augmentations."""
        context = self._context
        ranks = context.dims.same_batch
        if ranks.size > 1:
            mine = random_state(context.device) if ranks.rank == 0 else {}
            everyones = context.control.sync("sharing a random state within each batch", mine)
            set_random_state(everyones[ranks.members[0]], context.device)

    def _draws_like_first_rank(self) -> bool:
        """The first rank keeps its streams, and so one process's order of the data."""
        context = self._context
        batch = context.dims.batch
        mine = {name: digest_of(value) for name, value in global_state(context.device).items()}
        first = context.gather(batch, "comparing random states", mine if batch.rank == 0 else {})[0]
        return batch.rank != 0 and bool(mine.items() & first.items())

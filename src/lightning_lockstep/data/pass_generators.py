"""The random numbers that all ranks read a dealt stream with. See Note [Dealing]."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lockstep.comm import messages


class GlobalStates(NamedTuple):
    """The global generators' states, in the form that is quickest to take and to compare."""

    python: object
    numpy: bytes
    torch: bytes

    @classmethod
    def now(cls) -> "GlobalStates":
        return cls(random.getstate(), messages.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes())


class PassGenerators:
    """The random numbers of one pass over a stream. They are rank 0's, whatever each rank draws in its steps."""

    def __init__(self, state: GlobalStates) -> None:
        self._state = state

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A generator that is in the pass's state goes along with it, as it would in one process."""
        own = GlobalStates.now()
        others = [place for place in range(len(own)) if own[place] != self._state[place]]
        _set_generators(self._state, others)
        try:
            yield
        finally:
            self._state = GlobalStates.now()
            _set_generators(own, others)


def _set_generators(state: Any, places: list[int]) -> None:
    setters: tuple[Callable[[Any], object], ...] = (
        random.setstate,
        lambda saved: np.random.set_state(messages.loads(saved)),
        lambda saved: torch.set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8)),
    )
    for place in places:
        setters[place](state[place])

"""Tells a user who has run out of memory how to find settings that fit."""

import contextlib
import re
from collections.abc import Iterator

from lightning_lockstep.comm import LockstepError

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc")
_ADVICE = (
    "lockstep: `lockstep plan` shows which ways of sharding fit this model, and the largest batch of each. "
    'FSDPStrategy(sharding_strategy="auto") chooses one. If the activations are too large, pass defer_logits=True for '
    "a large vocabulary, context_parallel_size for long sequences, or activation_checkpointing_policy."
)


@contextlib.contextmanager
def pointing_to_planner() -> Iterator[None]:
    """Add the advice to an error that says that memory has run out."""
    try:
        yield
    except LockstepError:  # it tells of another rank's failure
        raise
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
        if is_memory and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        raise

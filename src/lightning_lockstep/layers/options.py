"""Parses the options of this package, from what people type."""

from lightning_lockstep.sharding.setup.mesh import divisors
from lightning_lockstep.sharding.setup.options import CONSTANTS


def checked_defer_logits(given: object) -> bool | str | None:
    """A switch, the name of the head, or None if it is left open."""
    if isinstance(given, str) and given.strip():
        return CONSTANTS.get(given.strip().lower(), given.strip())
    if given not in (True, False, None):
        raise ValueError(f"defer_logits must be True, False or the head's name, such as 'lm_head', not {given!r}.")
    return None if given is None else bool(given)


def checked_context_parallel_size(given: object) -> int:
    text = str(1 if given is None else given).strip()
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"context_parallel_size must be a whole number of ranks, at least 1, not {given!r}.")
    return int(text)


def check_divides_ranks(context_parallel_size: int, ranks: int) -> None:
    if ranks % context_parallel_size:
        sizes = ", ".join(map(str, divisors(ranks)))
        raise ValueError(
            f"context_parallel_size={context_parallel_size} does not divide the number of ranks, which is {ranks}. "
            f"Choose one of {sizes}, or use more devices."
        )

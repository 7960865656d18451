"""Parses the options of this package, from what people type."""

from collections.abc import Mapping

from lightning_lockstep.layers.slices.plans import EXAMPLE, parse_style
from lightning_lockstep.sharding.setup.mesh import divisors
from lightning_lockstep.sharding.setup.options import CONSTANTS


def checked_defer_logits(given: object) -> bool | str | None:
    """A switch, the name of the head, or None if it is left open."""
    if isinstance(given, str) and given.strip():
        return CONSTANTS.get(given.strip().lower(), given.strip())
    if given not in (True, False, None):
        raise ValueError(f"defer_logits must be True, False or the head's name, such as 'lm_head', not {given!r}.")
    return None if given is None else bool(given)


def checked_size(name: str, given: object) -> int:
    text = str(1 if given is None else given).strip()
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{name} must be a whole number of ranks, at least 1, not {given!r}.")
    return int(text)


def checked_tensor_parallel_plan(given: object, size: object) -> dict[str, str] | None:
    """Styles by their patterns, or None for the model's own plan. `size` is `tensor_parallel_size` as it was given."""
    if given is None or (isinstance(given, str) and given.strip().lower() in ("none", "auto")):
        return None
    if not (isinstance(given, Mapping) and given and all(isinstance(pattern, str) for pattern in given)):
        raise ValueError(f"tensor_parallel_plan must give layers their styles, as in {EXAMPLE}, and not be {given!r}.")
    if size is None:
        raise ValueError("tensor_parallel_plan needs tensor_parallel_size, the number of ranks that split each layer.")
    return {pattern.strip(): parse_style(pattern, style).value for pattern, style in given.items()}


def check_divides_ranks(ranks: int, context_parallel_size: int = 1, tensor_parallel_size: int = 1) -> None:
    if ranks % tensor_parallel_size:
        raise ValueError(
            f"tensor_parallel_size={tensor_parallel_size} does not divide the number of ranks, which is {ranks}. "
            f"Choose one of {', '.join(map(str, divisors(ranks)))}, or use more devices."
        )
    groups = ranks // tensor_parallel_size
    if groups % context_parallel_size:
        what = "ranks" if tensor_parallel_size == 1 else f"groups of tensor_parallel_size={tensor_parallel_size}"
        raise ValueError(
            f"context_parallel_size={context_parallel_size} does not divide the number of {what}, which is {groups}. "
            f"Choose one of {', '.join(map(str, divisors(groups)))}, or use more devices."
        )

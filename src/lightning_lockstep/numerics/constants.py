"""Tells a Python number that a person has chosen from one that was computed from the batch.

`0.5 * x.sum()` is a sum over the batch, and `0.5 / len(x) * x.sum()` is a mean, but torch shows only the number. People
choose round numbers, so we go by that. A doubtful one is taken for a count, which leaves the sum as Lightning has it.
"""

import math
from collections.abc import Collection

# An integer up to this may be a number of accumulated batches or of tasks.
_FEW = 16


def is_constant_divisor(divisor: float, sizes: Collection[int], rows: int) -> bool:
    """`sizes` are numbers that grow with the batch, which has so many `rows`."""
    if divisor in sizes or divisor == rows or (rows > 1 and divisor % rows == 0):
        return False
    if isinstance(divisor, int):
        return divisor <= _FEW or _digits(divisor) == 1 or divisor in (32, 64)
    return divisor == 2 or (divisor > 0 and math.log10(divisor).is_integer())  # `count.item()` is a float too


def as_divisor(factor: float, sizes: Collection[int], rows: int, ranks: int) -> float | None:
    """Return one over the factor if it seems to come from a count, and None if it is a constant."""
    factor = abs(factor)
    if isinstance(factor, int) or not 0 < factor < math.inf:
        return None
    digits = _digits(factor)
    if digits <= 2:
        is_rounder_with_rows = factor < 1 and _digits(factor * rows) < digits
        is_from_count = is_rounder_with_rows or (rows > 2 and math.isclose(factor * rows, 1))
    elif _is_whole(1 / factor):
        return round(1 / factor)
    else:
        products = [factor * size for size in (rows, *sizes) if size > 1]
        is_from_count = _is_whole(ranks / factor) or any(_digits(each) <= 2 or _is_whole(each) for each in products)
    if not is_from_count:
        return None
    return round(1 / factor) if _is_whole(1 / factor) else 1 / factor


def is_correction(factor: float, ranks: int) -> bool:
    """Whether a sum's factor makes up for the mean over the ranks. 2.0 is too common a scale to say so."""
    return factor == ranks and (isinstance(factor, int) or ranks > 2)


def _digits(number: float) -> int:
    """Its significant decimal digits, up to rounding."""
    mantissa, _, _ = f"{number:.9e}".partition("e")
    return len(mantissa.replace(".", "").strip("-0"))


def _is_whole(number: float) -> bool:
    return math.isclose(number, round(number), rel_tol=1e-9)

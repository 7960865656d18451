"""A number that comes from the batch's size is told from one that a person has chosen."""

import random

import pytest

from lightning_lockstep.numerics.constants import as_divisor, is_constant_divisor


@pytest.mark.parametrize("rows", [3, 6, 8, 16, 32, 64])
def test_factors_over_the_rows_are_counts_and_drawn_scales_are_not(rows):
    for coefficient in (1, 0.5, 0.1, 50_000):
        factor = coefficient / rows
        assert as_divisor(factor, (), rows, 2) == pytest.approx(1 / factor)
    dice = random.Random(rows)
    assert not any(as_divisor(dice.uniform(0, 2), (), rows, 2) for _ in range(200))
    assert not any(as_divisor(factor, (), rows, 2) for factor in (0.5, 1e-3, 2.0, 3, 1.5))


def test_divisors():
    assert all(is_constant_divisor(divisor, {42}, 6) for divisor in (2, 4, 50, 1000, 100.0))
    assert not any(is_constant_divisor(divisor, {42}, 6) for divisor in (6, 12, 42, 37, 3.5, 4.0, 6 + 1e-6))

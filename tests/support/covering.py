"""A few combinations of options, among which every value occurs, or every two or three meet."""

import itertools
import random

import pytest


def covering(axes, strength=2):
    """Seeded and greedy. `axes` maps each option to the names of its values."""
    dice, cases = random.Random(0), []

    def meetings(case):
        return set(itertools.combinations(case.items(), strength))

    unmet = {
        tuple(zip(names, values, strict=True))
        for names in itertools.combinations(axes, strength)
        for values in itertools.product(*(axes[name] for name in names))
    }
    while unmet:
        start = dict(min(unmet))
        tries = [{name: dice.choice(list(values)) for name, values in axes.items()} | start for _ in range(60)]
        cases.append(max(tries, key=lambda case: len(meetings(case) & unmet)))
        unmet -= meetings(cases[-1])
    return cases


def combinations(axes):
    """Every value by default, and every pair and triple of values under `-m slow`."""
    quick, pairs = covering(axes, 1), covering(axes)
    thorough = [case for case in pairs + [c for c in covering(axes, 3) if c not in pairs] if case not in quick]
    return [
        pytest.param(case, id="-".join(case.values()), marks=[pytest.mark.slow] * (case in thorough))
        for case in (*quick, *thorough)
    ]

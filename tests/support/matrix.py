"""Runs each marked test on its platforms, and leaves most of each matrix to `-m slow`."""

import itertools
import os
import zlib
from collections import defaultdict

import pytest
import torch

from tests.support import oracles, platforms, simulator

_IN_EVERY_FILE = ("sim", "native")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("platforms"):
        cases = [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in mark.args]
        metafunc.parametrize("platform", cases, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """CUDA is left alone, because a machine with a GPU should run all that it can."""
    files = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for item in items:
        if not any(map(item.get_closest_marker, ("slow", "cuda"))):
            name = item.callspec.params["platform"] if item.get_closest_marker("platforms") else "cpu"
            files[item.path][item.originalname][name].append(item)
    for tests in files.values():
        chosen = set(_choose(tests))
        for item in (item for on_platform in tests.values() for cases in on_platform.values() for item in cases):
            if item not in chosen:
                item.add_marker(pytest.mark.slow)


def _choose(tests):
    """One platform for each case of a file's tests, such that the file meets the device and the native path."""
    offers, turns = [], []
    for test, on_platform in tests.items():
        for case, items in enumerate(itertools.zip_longest(*map(_sample, on_platform.values()))):
            offers.append({name: item for name, item in zip(on_platform, items, strict=True) if item})
            turns.append(list(offers[-1])[_turn(test, case, len(offers[-1]))])
    for needed in _IN_EVERY_FILE:
        able = [index for index, offer in enumerate(offers) if needed in offer]
        if able and needed not in turns:
            spare = [index for index in able if turns[index] not in _IN_EVERY_FILE or turns.count(turns[index]) > 1]
            if spare:
                turns[spare[-1]] = needed
            else:
                yield offers[able[-1]][needed]
    yield from (offer[name] for offer, name in zip(offers, turns, strict=True))


def _sample(cases):
    """Evenly spread, from the first case to the last. A sample of one is the last."""
    mark = cases[0].get_closest_marker("sample")
    if not mark or (count := mark.args[0]) >= len(cases):
        return cases
    last = len(cases) - 1
    return [cases[place * last // (count - 1)] for place in range(count - 1)] + [cases[last]]


def _turn(test, case, choices):
    """The sum of the case's digits, so that no parameter's value stays with one platform. The name picks the start."""
    turn = zlib.crc32(test.encode())
    while case and choices > 1:
        case, digit = divmod(case, choices)
        turn += digit
    return turn % choices


@pytest.fixture(autouse=True)
def platform(request):
    chosen = platforms.PLATFORMS[getattr(request, "param", "cpu")]
    if chosen.device_type == "cuda" and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    if chosen.device_type == "sim":
        try:
            simulator.build()
        except simulator.Unavailable as reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
    oracles.begin(request.node)
    with platforms.using(chosen.name):
        yield chosen

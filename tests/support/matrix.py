"""Runs each marked test on its platforms, and leaves to `-m slow` what the default run covers pairwise."""

import os
import zlib
from collections import defaultdict

import pytest
import torch

from tests.support import oracles, platforms, simulator

_TURNS = ("sim", "native", "cpu")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("platforms"):
        cases = [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in mark.args]
        metafunc.parametrize("platform", cases, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """By default each case of a test meets a platform, and each platform a case. `-m slow` has the other pairs."""
    cases = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("platforms")
        if mark and {"sim", "native"} <= set(mark.args) and not item.get_closest_marker("slow"):
            cases[item.function, item.callspec.params["platform"]].append(item)
    for (function, name), group in cases.items():
        for index, item in enumerate(group if name in _TURNS else ()):
            if not _has_turn(name, index, len(group), function.__name__, (function, "cpu") in cases):
                item.add_marker(pytest.mark.slow)


def _has_turn(platform, case, cases, test, also_on_cpu):
    if cases >= 6 and also_on_cpu:  # enough for each value of a small parameter to meet all three
        return _TURNS[(case + case // 3) % 3] == platform
    parity = case.bit_count() + (zlib.crc32(test.encode()) if platform == "cpu" else platform == "sim")
    return cases == 1 or parity % 2 == 0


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

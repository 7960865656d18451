"""Runs each marked test on its platforms, and leaves to `-m slow` what the default run covers pairwise."""

import os
from collections import defaultdict

import pytest
import torch

from tests.support import oracles, platforms, simulator

_TAKE_TURNS = ("sim", "native")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("platforms"):
        cases = [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in mark.args]
        metafunc.parametrize("platform", cases, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Where a test also runs on CPU, its cases take turns on the two stand-ins for a GPU. It still meets both."""
    cases = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("platforms")
        if mark and {"cpu", *_TAKE_TURNS} <= set(mark.args) and not item.get_closest_marker("slow"):
            cases[item.function, item.callspec.params["platform"]].append(item)
    for (_, name), group in cases.items():
        for index, item in enumerate(group if name in _TAKE_TURNS and len(group) > 1 else ()):
            # By the parity of its bits, so that each value of a two-valued parameter meets both.
            if _TAKE_TURNS[index.bit_count() % 2] != name:
                item.add_marker(pytest.mark.slow)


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

"""Each xdist worker keeps its ranks on its own share of the cores.

Otherwise the ranks of both workers take every core for their own and spin on it, and each copy of an inherited page
interrupts the other cores. A test that needs its ranks to run at the same moment has the mark `all_cores`.
"""

import os

import pytest

from benchmarks.scheduling import take_own_cores


@pytest.fixture(autouse=True)
def own_cores(request):
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if not worker or not hasattr(os, "sched_setaffinity") or request.node.get_closest_marker("all_cores"):
        yield
        return
    cores, workers = os.sched_getaffinity(0), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    take_own_cores(int(worker.removeprefix("gw")), workers)
    yield
    os.sched_setaffinity(0, cores)

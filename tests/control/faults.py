"""Ways to make a rank go wrong, and to time what follows."""

import atexit
import math
import multiprocessing
import os
import signal
import threading
import time

from tests.support.ranks import launch, rank
from tests.support.training import Task, fit


class Fault:
    """The moment at which a rank went wrong."""

    def __init__(self):
        self._time = multiprocessing.Value("d", math.nan, lock=False)

    def happens(self):
        self._time.value = time.monotonic()

    def kills(self, task):
        self.happens()
        os.kill(os.getpid(), signal.SIGKILL)

    def seconds_until(self, outcome):
        return outcome.ended - self._time.value

    def assert_ended_in_time(self, outcomes, seconds=10):
        assert all(outcome.exit_code != 0 for outcome in outcomes)
        assert all(0 < self.seconds_until(outcome) < seconds for outcome in outcomes)


def acting(action, on_rank=1):
    """A task in which one rank does something at the end of the second batch."""

    class Acting(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (rank(), batch_idx) == (on_rank, 1):
                action(self)

    return Acting


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


def as_script(function, *args):
    """Run it in a rank, and then end as Python does. Lightning destroys nccl's groups in a handler for the exit."""
    atexit._clear()  # pytest's
    try:
        return function(*args)
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()


def across(link, build, options=None):
    def work():
        return fit("fsdp", build, options, num_nodes=2, devices=2)

    return launch(4, work, init=False, nodes=2, before=lambda rank: link.hosts[rank // 2].enter())

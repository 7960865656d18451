"""The processes of a job: their threads, and how they end."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch

from lightning_lockstep.comm.ending import background_saves, ending_exception, foreground_saves
from lightning_lockstep.comm.transport import usable_cores
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import wrap_for_good

_THREADS_AT_IMPORT = torch.get_num_threads()
_EXIT_SECONDS = 7.0
_LAUNCHER = "LOCKSTEP_LAUNCHER_PID"

_children: dict[int, set[subprocess.Popen[bytes]]] = {}


class ProcessId(NamedTuple):
    """Tells a process from all others, on any node."""

    host: str
    pid: int

    @classmethod
    def current(cls) -> "ProcessId":
        return cls(socket.gethostname(), os.getpid())


@contextlib.contextmanager
def environment_for_launch(starts_scripts: bool) -> Iterator[None]:
    """Set the variables that the launcher and the new ranks read, and take them out again.

    `starts_scripts` says that this process is to be the first rank of its node, and to start the others.
    """
    added = {}
    if starts_scripts:
        added[_LAUNCHER] = str(os.getpid())
    # Lightning's launchers override `torch.set_num_threads`, unless the environment names a number.
    if torch.get_num_threads() != _THREADS_AT_IMPORT and "OMP_NUM_THREADS" not in os.environ:
        added["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def divide_cores(local_ranks: int) -> None:
    """Give each rank its part of the node's cores, unless a launcher of Lightning's or the user has chosen."""
    threads = torch.get_num_threads()
    if not _environment_chooses_threads() and threads == _THREADS_AT_IMPORT:
        threads = max(1, threads // local_ranks)
    # Even unchanged: after a fork, autograd's threads would race to rebuild the pool.
    torch.set_num_threads(threads)


def _environment_chooses_threads() -> bool:
    """`fabric run` fills in `OMP_NUM_THREADS` with all the cores, for every rank. That is nobody's choice."""
    filled_in = str(usable_cores()) if os.environ.get("LT_CLI_USED") == "1" else None
    return os.environ.get("OMP_NUM_THREADS") not in (None, filled_in)


def answer_for_children(launcher: object) -> None:
    """Note the ranks that this one started. It must not leave one behind after a failure, or exit with 0 over one."""
    procs = getattr(launcher, "procs", None) or ()
    _children.setdefault(os.getpid(), set()).update(child for child in procs if isinstance(child, subprocess.Popen))
    for thread in threading.enumerate():
        if thread.name == "child-process-observer":  # Lightning's: once a child has failed, it kills all ranks
            wrap_for_good(thread, "_terminate_all", _terminate_after_saves)


def _terminate_after_saves(terminate_all: Callable[[], None]) -> None:
    """Leave a run the time to end by itself, and any save the time to finish."""
    context = ParallelContext.latest
    if context is not None:
        deadline = time.monotonic() + _EXIT_SECONDS
        last_deadline = deadline + context.world.timeout.total_seconds()
        while time.monotonic() < last_deadline:
            if foreground_saves or background_saves:
                deadline = time.monotonic() + _EXIT_SECONDS  # another may follow, as `last.ckpt` does
            elif not context.control.has_watchdog or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    terminate_all()


@contextlib.contextmanager
def ending_with_launcher(enabled: bool) -> Iterator[None]:
    """End this process if the rank that started it ends. It covers the time before the watchdog runs."""
    launcher = int(os.environ.pop(_LAUNCHER, 0))
    connected = threading.Event()
    is_child = os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" not in os.environ

    def watch() -> None:
        while _is_alive(launcher):
            if connected.wait(0.2):
                return
        os.write(2, b"The rank that started this one ended during start-up, so this one ends too.\n")
        os._exit(1)

    thread = threading.Thread(target=watch, name="lockstep-start-up", daemon=True)
    is_watching = enabled and launcher and is_child
    if is_watching:
        thread.start()
    try:
        yield
    finally:
        connected.set()
        if is_watching:
            thread.join()


def _is_alive(process: int) -> bool:
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@atexit.register  # early, so that it runs after the watchdog has said goodbye and background saves have ended
def _end_process() -> None:
    """The last thing that a rank does. It has failed if an exception ends it: one that was caught does not count."""
    has_failed = ending_exception() is not None
    context = ParallelContext.latest
    children = _children.get(os.getpid(), set())
    if children and context is not None:
        context.world.health.fail("Rank 0 has exited.")  # releases ranks that wait for this one
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(0.05)
    if has_failed:
        for child in children:
            child.kill()
        # torch's destructors would wait for an abort that has not returned.
        must_exit_at_once = context is not None and context.world.aborts.is_blocked
    else:
        must_exit_at_once = any(child.poll() for child in children)
    if must_exit_at_once:
        sys.stdout.flush()
        os._exit(1)

"""Ends the process of a failed rank that cannot end by itself. The saves that are under way are finished first."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

_POLL_SECONDS = 0.05


class Saves:
    """The saves that this process has begun and not finished."""

    def __init__(self) -> None:
        self._unfinished: set[object] = set()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._unfinished.clear)

    def __bool__(self) -> bool:
        return bool(self._unfinished)

    def begin(self, save: object) -> None:
        self._unfinished.add(save)

    def end(self, save: object) -> None:
        self._unfinished.discard(save)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        save = object()
        self.begin(save)
        try:
            yield
        finally:
            self.end(save)

    def wait(self, seconds: float) -> None:
        """Give them this long to finish."""
        if not self:
            return
        _say(f"The job has failed. A checkpoint is being written, and gets up to {seconds:g} s to finish.")
        deadline = time.monotonic() + seconds
        while self and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


# A foreground save reads the device, so it cannot finish if the device is stuck. A background save has its own copy.
foreground_saves = Saves()
background_saves = Saves()


def end_process(reason: str, seconds_for_saves: float) -> NoReturn:
    """Exit with code 1, whatever the other threads are doing."""
    _say(reason)
    background_saves.wait(seconds_for_saves)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(1)


def ending_exception() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the process. `sys.exit(0)` is none."""
    error = sys.exc_info()[1]
    if error is None and not threading.main_thread().is_alive():  # the handlers for the exit are running
        error = getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    return error


def _say(text: str) -> None:
    """A thread that is stuck may hold the lock of `sys.stderr`, or of a logger."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode())

"""Background threads that notice dead, failed and late ranks, whatever the main thread is doing.

Each rank listens to the ranks 1, 2, 4, ... places away, so bad news reaches all in log N hops without a server, and a
healthy step sends nothing. Only a closed connection counts as death: silence may be a long save or a debugger.
"""

import atexit
import contextlib
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections import deque
from datetime import timedelta
from typing import Any

import torch

from lightning_lockstep.comm import World, name_ranks
from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.network import abort_gloo

log = logging.getLogger(__name__)

_GOODBYE, _BAD_NEWS, _ARE_YOU_WAITING, _WAITING = b"g", b"n", b"?", b"w"
_MESSAGE_BYTES = 4096
_FOREVER = timedelta(days=3650)
_TICK_SECONDS = 0.2
_REPLY_SECONDS = 1.0
# Ranks often raise the same error at nearly the same time: each gets a moment to raise its own.
_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0


class Watch:
    """Every rank starts one. It runs until `stop`, or until the process exits."""

    def __init__(self, world: World, warn_after: float) -> None:
        self._world = world
        self._warn_after = min(warn_after, world.timeout.total_seconds() / 2)
        _, self._gloo = world.new_gloo("watch", range(world.size))
        hops = [2**power for power in range((world.size - 1).bit_length())]
        self._neighbours = {(world.rank + sign * hop) % world.size for hop in hops for sign in (1, -1)}
        self._gone: set[int] = set()
        self._waiting: set[int] = set()
        self._late: set[int] = set()
        self._news: str | None = None
        self._has_news, self._stopped = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._sends: deque[Any] = deque(maxlen=256)  # a send that is dropped too early is never delivered
        self._pid = os.getpid()
        self._threads = [threading.Thread(target=self._listen, args=(peer,)) for peer in self._neighbours]
        self._threads.append(threading.Thread(target=self._monitor))
        for thread in self._threads:
            thread.name, thread.daemon = "lockstep-watch", True
            thread.start()
        world.health.diagnose = self._diagnose
        atexit.register(self._at_exit)
        # Processes that multiprocessing started do not run atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def announce(self, error: BaseException) -> None:
        """Tell the others what this rank raised."""
        self._world.health.noticed = True
        self._spread(f"Rank {self._world.rank} raised {type(error).__name__}: {error}")
        self._world.note_exception()

    def stop(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._world.health.diagnose = str
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._tell_neighbours(_GOODBYE)
        deadline = time.monotonic() + _REPLY_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        abort_gloo(self._gloo)  # frees the listeners of neighbours that do not answer
        for thread in self._threads:
            thread.join(_REPLY_SECONDS)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = (error.__context__ or error) if error.code else None
        if error is not None:
            self.announce(error)
        self.stop()

    def _listen(self, peer: int) -> None:
        while True:
            message = bytearray(_MESSAGE_BYTES)
            try:
                self._gloo.recv([torch.frombuffer(message, dtype=torch.uint8)], peer, 0).wait(_FOREVER)
            except RuntimeError:
                self._gone.add(peer)
                if not self._stopped.is_set():
                    self._spread(f"Rank {peer} died without an exception: it was killed, crashed or ran out of memory.")
                return
            kind, text = message[:1], message[1:].rstrip(b"\0").decode(errors="ignore")
            if kind == _GOODBYE:
                if not self._stopped.is_set():
                    self._send(peer, _GOODBYE)
                self._gone.add(peer)
                return
            if kind == _BAD_NEWS:
                self._spread(text)
            elif kind == _WAITING:
                self._waiting.add(peer)
            elif self._world.health.waiting_since is not None:
                self._send(peer, _WAITING)

    def _spread(self, news: str) -> None:
        with self._lock:
            if self._news is None:
                self._news = news
                self._tell_neighbours(_BAD_NEWS + news.encode(errors="replace"))
                self._has_news.set()

    def _tell_neighbours(self, message: bytes) -> None:
        for peer in self._neighbours - self._gone:
            self._send(peer, message)

    def _send(self, peer: int, message: bytes) -> None:
        padded = bytearray(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        with contextlib.suppress(RuntimeError):  # its listener reports a dead peer
            self._sends.append(self._gloo.send([torch.frombuffer(padded, dtype=torch.uint8)], peer, 0))

    def _monitor(self) -> None:
        health = self._world.health
        watched, patience = None, self._warn_after
        while not self._stopped.wait(_TICK_SECONDS):
            if self._has_news.is_set():
                self._end_job()
                return
            since = health.waiting_since
            if since != watched:
                watched, patience, self._late = since, self._warn_after, set()
            if since is not None and time.monotonic() - since >= patience:
                self._name_late_ranks(since)
                patience *= 2

    def _name_late_ranks(self, since: float) -> None:
        health = self._world.health
        self._waiting = set()
        self._tell_neighbours(_ARE_YOU_WAITING)
        self._stopped.wait(min(_REPLY_SECONDS, self._warn_after / 2))
        if health.waiting_since != since:
            return
        self._late = self._neighbours - self._waiting
        if self._late:
            log.warning(
                f"Rank {self._world.rank} has waited {time.monotonic() - since:.0f} s for {name_ranks(self._late)} in "
                f"{health.call}. It gives up after the timeout of {self._world.timeout.total_seconds():g} s."
            )

    def _end_job(self) -> None:
        assert self._news is not None
        health = self._world.health
        if self._stopped.wait(_GRACE_SECONDS):
            return
        health.fail(self._news)
        if self._stopped.wait(_KILL_SECONDS - _GRACE_SECONDS) or health.noticed:
            return
        with contextlib.suppress(OSError):
            os.write(2, f"{self._news} Rank {self._world.rank} is busy elsewhere, and is ended with it.\n".encode())
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)

    def _diagnose(self, cause: LinkError) -> str:
        """A broken connection is often only the echo of a failure on another rank."""
        if not cause.timed_out:
            self._has_news.wait(_REPLY_SECONDS)
        if self._news is not None:
            return self._news
        if cause.timed_out and self._late:
            return f"The timeout ran out while waiting for {name_ranks(self._late)}."
        return str(cause)

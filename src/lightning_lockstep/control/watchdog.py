"""Two background threads that notice dead, failed, late and deadlocked ranks, whatever the main thread is doing.

Each rank talks to the ranks 1, 2, 4, ... places away, so news reaches all in log N hops without a server, and a healthy
step sends nothing. Only a broken connection counts as death: silence may be a long save or a debugger.
"""

import atexit
import contextlib
import json
import logging
import multiprocessing
import multiprocessing.util
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from lightning_lockstep.comm import World, name_ranks
from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.native import release_from_collectives
from lightning_lockstep.comm.sockets import keep_alive
from lightning_lockstep.control.call_log import ADVICE, CallLog, describe_places
from lightning_lockstep.control.deadlock import Standstill, describe_stall

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_REPLY_SECONDS = 1.0
_STALL_SECONDS = 2.0
_VANISHED_SECONDS = 20
# Ranks often raise the same error at nearly the same time: each gets a moment to raise its own.
_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0
_LONGEST_NEWS = 4096


class Watchdog:
    """Every rank starts one. It runs until `stop`, or until the process exits.

    Without `warn_after`, it only looks for deadlocks.
    """

    def __init__(self, world: World, calls: CallLog, warn_after: float | None, finds_deadlocks: bool) -> None:
        self._world, self._health, self._calls = world, world.health, calls
        self._watches_ranks, self._finds_deadlocks = warn_after is not None, finds_deadlocks
        self._warn_after = float("inf") if warn_after is None else min(warn_after, world.timeout.total_seconds() / 2)
        self._sockets = world.new_sockets("watchdog", range(world.size))
        for connection in self._sockets.values():
            keep_alive(connection, _VANISHED_SECONDS)
        self._waiting: set[int] = set()
        self._late: set[int] = set()
        self._places: dict[int, str] = {}
        self._still_since = time.monotonic()
        self._news: str | None = None
        self._has_news, self._stopped, self._lock = threading.Event(), threading.Event(), threading.RLock()
        self._pid = os.getpid()
        jobs = (self._listen, self._monitor)
        self._threads = [threading.Thread(target=job, name="lockstep-watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        self._health.diagnose = self._diagnose
        atexit.register(self._at_exit)
        # Processes that multiprocessing started do not run atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def announce(self, error: BaseException) -> None:
        """Tell the others what this rank raised."""
        self._health.noticed = True
        self._spread(f"Rank {self._world.rank} raised {type(error).__name__}: {error}"[:_LONGEST_NEWS])

    def stop(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._health.diagnose = str
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._tell(self._sockets, "goodbye")
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(_REPLY_SECONDS)
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):  # frees the listener from neighbours that do not answer
                connection.shutdown(socket.SHUT_RDWR)
        for thread in others:
            thread.join(_REPLY_SECONDS)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = (error.__context__ or error) if error.code else None
        if error is not None:
            self.announce(error)
            self._world.note_exception()
        self.stop()

    def _tell(self, peers: Iterable[int], *message: Any) -> None:
        with self._lock:
            for peer in peers:
                with contextlib.suppress(OSError):  # the listener reports a dead peer
                    self._sockets[peer].sendall(json.dumps(message).encode() + b"\n")

    def _listen(self) -> None:
        unread = dict.fromkeys(self._sockets, b"")
        with selectors.DefaultSelector() as selector:
            for peer, connection in self._sockets.items():
                selector.register(connection, selectors.EVENT_READ, peer)
            while unread:
                for key, _ in selector.select():
                    peer, data = key.data, self._receive(key.data)
                    *lines, unread[peer] = (unread[peer] + data).split(b"\n")
                    if not all(self._hear(peer, *json.loads(line)) for line in lines) or not data:
                        del unread[peer]
                        selector.unregister(key.fileobj)
                        with self._lock:
                            self._sockets[peer].close()

    def _receive(self, peer: int) -> bytes:
        fate = "died without an exception: it was killed, crashed or ran out of memory"
        try:
            if data := self._sockets[peer].recv(2**16):
                return data
        except ConnectionError:
            pass
        except OSError:
            fate = f"has vanished: its host has not answered for {_VANISHED_SECONDS} s. Check that host and the network"
        if not self._stopped.is_set():
            self._spread(f"Rank {peer} {fate}.")
        return b""

    def _hear(self, peer: int, kind: str, *content: Any) -> bool:
        """Whether the peer is still there."""
        if kind == "goodbye":
            self._tell([peer], "goodbye")
        elif kind == "news":
            self._spread(*content)
        elif kind == "are you waiting" and self._health.waiting_since is not None:
            self._tell([peer], "waiting")
        elif kind == "waiting":
            self._waiting.add(peer)
        elif kind == "stalled" and time.monotonic() - self._still_since >= _STALL_SECONDS:
            if Standstill.of(self._health, self._calls).is_deadlocked_with(Standstill(*content)):
                self._spread_place(self._world.rank, describe_stall(self._health))
        elif kind == "place":
            self._spread_place(*content)
            self._spread_place(self._world.rank, self._places.get(self._world.rank) or describe_stall(self._health))
        return kind != "goodbye"

    def _spread(self, news: str) -> None:
        with self._lock:
            if self._news is None and self._watches_ranks and not self._places:
                self._news = news
                self._tell(self._sockets, "news", news)
                self._has_news.set()

    def _spread_place(self, rank: int, place: str) -> None:
        """Two ranks are deadlocked. Now every rank tells all others where it is."""
        with self._lock:
            if rank not in self._places:
                self._places[rank] = place
                self._tell(self._sockets, "place", rank, place)

    def _monitor(self) -> None:
        position, next_look, next_warning = None, 0.0, 0.0
        while not (self._stopped.wait(_TICK_SECONDS) or self._news or self._places):
            if self._world.was_destroyed:
                self.stop()
                self._world.end_threads()
            since, now = self._health.waiting_since, time.monotonic()
            if position != (position := self._position()):
                self._still_since, self._late, next_look, next_warning = now, set(), _STALL_SECONDS, self._warn_after
            if self._finds_deadlocks and now - self._still_since >= next_look:
                self._tell(self._sockets, "stalled", *Standstill.of(self._health, self._calls))
                next_look *= 2
            if since is not None and now - since >= next_warning:
                self._name_late_ranks(since)
                next_warning *= 2
        if self._news is None and self._places:
            self._report_deadlock()
        elif self._stopped.wait(_GRACE_SECONDS):
            return
        self._end_job()

    def _position(self) -> object:
        """It changes whenever the main thread gets any further."""
        if (since := self._health.waiting_since) is not None:
            return since
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return self._health.rounds, self._calls.unchecked, frame and (id(frame), frame.f_lasti)

    def _name_late_ranks(self, since: float) -> None:
        self._waiting = set()
        self._tell(self._sockets, "are you waiting")
        self._stopped.wait(min(_REPLY_SECONDS, self._warn_after / 2))
        if self._health.waiting_since == since and (late := self._sockets.keys() - self._waiting):
            self._late = late
            log.warning(
                f"Rank {self._world.rank} has waited {time.monotonic() - since:.0f} s for {name_ranks(late)} in "
                f"{self._health.call}. It gives up after the timeout of {self._world.timeout.total_seconds():g} s."
            )

    def _report_deadlock(self) -> None:
        deadline = time.monotonic() + 2 * _REPLY_SECONDS
        while len(self._places) < self._world.size and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        with self._lock:
            places = dict.fromkeys(range(self._world.size), "does not answer") | self._places
        self._news = f"{describe_places(places)}\n{ADVICE}"
        self._has_news.set()
        if self._health.waiting_since is None:  # the main thread gets torch's error, perhaps from a peer's exit already
            log.error(self._news)

    def _end_job(self) -> None:
        assert self._news is not None
        health = self._health
        health.fail(self._news)
        if not health.noticed:
            release_from_collectives(self._news if health.waiting_since is None and not self._places else None)
        if self._stopped.wait(_KILL_SECONDS - _GRACE_SECONDS) or health.noticed or not self._watches_ranks:
            return
        with contextlib.suppress(OSError):
            os.write(2, f"{self._news} Rank {self._world.rank} is busy elsewhere, and is ended with it.\n".encode())
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)

    def _diagnose(self, cause: LinkError) -> str:
        """A broken connection is often only the echo of a failure on another rank."""
        if not cause.timed_out:
            self._has_news.wait(_REPLY_SECONDS * (3 if self._places else self._watches_ranks))
        if self._news is not None:
            return self._news
        if cause.timed_out and self._late:
            return f"The timeout ran out while waiting for {name_ranks(self._late)}."
        return str(cause)

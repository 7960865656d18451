"""Two background threads that notice dead, failed, late and deadlocked ranks, whatever the main thread is doing.

Each rank talks to the ranks 1, 2, 4, ... places away, so a message reaches all in log N hops without a server. A
healthy step sends nothing. Only a broken connection counts as death: silence may be a long save or a debugger.

One thread listens to those neighbours and answers them. The other monitors the main thread, and ends the job.
"""

import atexit
import contextlib
import enum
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
from lightning_lockstep.control.call_log import ADVICE, CallLog
from lightning_lockstep.control.deadlock import Standstill, describe_stall
from lightning_lockstep.control.places import describe_places

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_REPLY_SECONDS = 1.0
_STALL_SECONDS = 2.0
_VANISHED_SECONDS = 20
# Ranks often raise the same error at nearly the same time: each gets a moment to raise its own.
_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0
_LONGEST_FAILURE = 4096  # characters


class _Message(str, enum.Enum):
    """The kinds of message. Each is a line of JSON: a list of its kind and its content."""

    GOODBYE = "goodbye"  # the sender stops its watchdog, and is not dead
    FAILURE = "failure"  # with the text that says why the job must end
    ARE_YOU_WAITING = "are you waiting"
    WAITING = "waiting"  # the answer, from a rank that waits too and so is not the late one
    STALLED = "stalled"  # with the sender's `Standstill`
    PLACE = "place"  # after a deadlock: with a rank, and the call that it is in


class Watchdog:
    """Watches the other ranks. Every rank starts one, and it runs until `stop`, or until the process exits.

    Without `warn_after`, it only looks for deadlocks.
    """

    def __init__(self, world: World, calls: CallLog, warn_after: float | None, finds_deadlocks: bool) -> None:
        self._world = world
        self._health = world.health
        self._calls = calls
        self._watches_ranks = warn_after is not None
        self._finds_deadlocks = finds_deadlocks
        self._warn_after = float("inf") if warn_after is None else min(warn_after, world.timeout.total_seconds() / 2)
        self._sockets = world.new_sockets("watchdog", range(world.size))
        for connection in self._sockets.values():
            keep_alive(connection, _VANISHED_SECONDS)
        self._waiting: set[int] = set()  # the neighbours that have said that they wait too
        self._late: set[int] = set()  # those that have not
        self._still_since = time.monotonic()  # when the main thread last got any further
        self._places: dict[int, str] = {}  # where each rank is, once a deadlock has been found
        self._failure: str | None = None  # why the job must end
        self._has_failure = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        jobs = (self._listen, self._monitor)
        self._threads = [threading.Thread(target=job, name="lockstep-watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        self._health.diagnose = self._diagnose
        atexit.register(self._at_exit)
        # Processes that multiprocessing started do not run atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def report_exception(self, error: BaseException) -> None:
        """Tell the others what this rank raised."""
        self._health.noticed = True
        self._spread_failure(f"Rank {self._world.rank} raised {type(error).__name__}: {error}"[:_LONGEST_FAILURE])

    def stop(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._health.diagnose = str
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._tell(self._sockets, _Message.GOODBYE)
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(_REPLY_SECONDS)
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):  # frees the listener from neighbours that do not answer
                connection.shutdown(socket.SHUT_RDWR)
        for thread in others:
            thread.join(_REPLY_SECONDS)

    def _at_exit(self) -> None:
        """Report the exception that ends the process, if one does, and say goodbye."""
        if os.getpid() != self._pid:  # a forked child
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = (error.__context__ or error) if error.code else None
        if error is not None:
            self.report_exception(error)
            self._world.note_exception()
        self.stop()

    def _tell(self, peers: Iterable[int], kind: _Message, *content: object) -> None:
        line = json.dumps([kind, *content]).encode() + b"\n"
        with self._lock:
            for peer in peers:
                with contextlib.suppress(OSError):  # the listener reports a dead peer
                    self._sockets[peer].sendall(line)

    # The listening thread.

    def _listen(self) -> None:
        """Handle the neighbours' messages, until each has said goodbye or is gone."""
        unread = dict.fromkeys(self._sockets, b"")
        with selectors.DefaultSelector() as selector:
            for peer, connection in self._sockets.items():
                selector.register(connection, selectors.EVENT_READ, peer)
            while unread:
                for key, _ in selector.select():
                    peer = key.data
                    data = self._receive(key.data)
                    *lines, unread[peer] = (unread[peer] + data).split(b"\n")
                    stays = all(self._handle(peer, *json.loads(line)) for line in lines)
                    if not stays or not data:
                        del unread[peer]
                        selector.unregister(key.fileobj)
                        with self._lock:
                            self._sockets[peer].close()

    def _receive(self, peer: int) -> bytes:
        """Read what a peer has sent. If its connection has broken, report that and return nothing."""
        fate = "died without an exception: it was killed, crashed or ran out of memory"
        try:
            data = self._sockets[peer].recv(2**16)
            if data:
                return data
        except ConnectionError:
            pass
        except OSError:
            fate = f"has vanished: its host has not answered for {_VANISHED_SECONDS} s. Check that host and the network"
        if not self._stopped.is_set():
            self._spread_failure(f"Rank {peer} {fate}.")
        return b""

    def _handle(self, peer: int, kind: str, *content: Any) -> bool:
        """Act on one message, and return whether the peer is still there."""
        rank = self._world.rank
        match kind:
            case _Message.GOODBYE:
                self._tell([peer], _Message.GOODBYE)
                return False
            case _Message.FAILURE:
                self._spread_failure(*content)
            case _Message.ARE_YOU_WAITING if self._health.waiting_since is not None:
                self._tell([peer], _Message.WAITING)
            case _Message.WAITING:
                self._waiting.add(peer)
            case _Message.STALLED if time.monotonic() - self._still_since >= _STALL_SECONDS:
                if Standstill.of(self._health, self._calls).is_deadlocked_with(Standstill(*content)):
                    self._spread_place(rank, describe_stall(self._health))
            case _Message.PLACE:
                self._spread_place(*content)
                self._spread_place(rank, self._places.get(rank) or describe_stall(self._health))
        return True

    def _spread_failure(self, failure: str) -> None:
        """Keep the first failure, and pass it on. After a deadlock, a failure is only its consequence."""
        with self._lock:
            if self._failure is None and self._watches_ranks and not self._places:
                self._failure = failure
                self._tell(self._sockets, _Message.FAILURE, failure)
                self._has_failure.set()

    def _spread_place(self, rank: int, place: str) -> None:
        """Keep a rank's place, and pass it on. Once two ranks are deadlocked, every rank learns where all are."""
        with self._lock:
            if rank not in self._places:
                self._places[rank] = place
                self._tell(self._sockets, _Message.PLACE, rank, place)

    # The monitoring thread.

    def _monitor(self) -> None:
        """Speak up when the main thread stands still, at doubling intervals. End the job after a failure."""
        last_position = None
        next_look = 0.0
        next_warning = 0.0
        while not (self._stopped.wait(_TICK_SECONDS) or self._failure or self._places):
            if self._world.was_destroyed:
                self.stop()
                self._world.end_threads()
            since = self._health.waiting_since
            now = time.monotonic()
            position = self._position()
            if position != last_position:
                last_position = position
                self._still_since = now
                self._late = set()
                next_look = _STALL_SECONDS
                next_warning = self._warn_after
            if self._finds_deadlocks and now - self._still_since >= next_look:
                self._tell(self._sockets, _Message.STALLED, *Standstill.of(self._health, self._calls))
                next_look *= 2
            if since is not None and now - since >= next_warning:
                self._name_late_ranks(since)
                next_warning *= 2
        if self._failure is None and self._places:
            self._report_deadlock()
        elif self._stopped.wait(_GRACE_SECONDS):
            return
        self._end_job()

    def _position(self) -> object:
        """Return a value that changes whenever the main thread gets any further."""
        since = self._health.waiting_since
        if since is not None:
            return since
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return self._health.rounds, self._calls.unchecked, frame and (id(frame), frame.f_lasti)

    def _name_late_ranks(self, since: float) -> None:
        """Warn of the neighbours that are not waiting too, if this rank is still in the wait that began at `since`."""
        self._waiting = set()
        self._tell(self._sockets, _Message.ARE_YOU_WAITING)
        self._stopped.wait(min(_REPLY_SECONDS, self._warn_after / 2))
        late = self._sockets.keys() - self._waiting
        if self._health.waiting_since == since and late:
            self._late = late
            log.warning(
                f"Rank {self._world.rank} has waited {time.monotonic() - since:.0f} s for {name_ranks(late)} in "
                f"{self._health.call}. It gives up after the timeout of {self._world.timeout.total_seconds():g} s."
            )

    def _report_deadlock(self) -> None:
        """Wait a moment for every rank's place, and make the failure's text from them."""
        deadline = time.monotonic() + 2 * _REPLY_SECONDS
        while len(self._places) < self._world.size and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        with self._lock:
            places = dict.fromkeys(range(self._world.size), "does not answer") | self._places
        self._failure = f"{describe_places(places)}\n{ADVICE}"
        self._has_failure.set()
        if self._health.waiting_since is None:  # the main thread gets torch's error, perhaps from a peer's exit already
            log.error(self._failure)

    def _end_job(self) -> None:
        """Make the main thread raise the failure. If it does not notice in time, end the process."""
        assert self._failure is not None
        health = self._health
        health.fail(self._failure)
        if not health.noticed:
            # Our own waits raise the failure, and a deadlock has been logged. torch's error gives no reason.
            needs_logging = health.waiting_since is None and not self._places
            release_from_collectives(self._failure if needs_logging else None)
        if self._stopped.wait(_KILL_SECONDS - _GRACE_SECONDS) or health.noticed or not self._watches_ranks:
            return
        with contextlib.suppress(OSError):
            os.write(2, f"{self._failure} Rank {self._world.rank} is busy elsewhere, and is ended with it.\n".encode())
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)

    def _diagnose(self, cause: LinkError) -> str:
        """Say why a connection broke or timed out. A break is often only the echo of a failure on another rank."""
        if not cause.timed_out:
            if self._places:
                self._has_failure.wait(3 * _REPLY_SECONDS)
            elif self._watches_ranks:
                self._has_failure.wait(_REPLY_SECONDS)
        if self._failure is not None:
            return self._failure
        if cause.timed_out and self._late:
            return f"The timeout ran out while waiting for {name_ranks(self._late)}."
        return str(cause)

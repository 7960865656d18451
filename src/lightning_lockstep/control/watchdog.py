"""Two background threads that notice dead, failed, late and deadlocked ranks, whatever the main thread is doing.

Each rank talks to the ranks 1, 2, 4, ... places away, so a message reaches all in log N hops without a server. A rank
that keeps moving sends nothing. Only a broken connection counts as death: silence may be a long save or a debugger.

One thread listens to those neighbours and answers them. The other monitors the main thread, and ends the job.
"""

import contextlib
import enum
import json
import logging
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import World, name_ranks
from lightning_lockstep.comm.ending import end_process, foreground_saves
from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.sockets import keep_alive
from lightning_lockstep.control.call_log import ADVICE, CallLog
from lightning_lockstep.control.deadlock import Standstill, describe_stall
from lightning_lockstep.control.places import describe_places
from lightning_lockstep.control.safeguards import Safeguards

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_REPLY_SECONDS = 1.0
_STALL_SECONDS = 2.0
# Ranks often raise the same error at nearly the same time: each gets a moment to raise its own.
_GRACE_SECONDS = 1.0
_KILL_SECONDS = 5.0
_LONGEST_FAILURE = 4096  # characters
_LONE_PASS_ADVICE = "If one rank runs a model alone, as to generate, have the others wait in the strategy's barrier()."


class _Message(str, enum.Enum):
    """The kinds of message. Each is a line of JSON: a list of its kind and its content."""

    GOODBYE = "goodbye"  # the sender stops its watchdog, and is not dead. The first to say it adds its `Standstill`.
    FAILURE = "failure"  # with the text that says why the job must end
    ARE_YOU_WAITING = "are you waiting"
    WAITING = "waiting"  # the answer, from a rank that waits too and so is not the late one
    STALLED = "stalled"  # with the sender's `Standstill`
    PLACE = "place"  # after a deadlock: with a rank, and the call that it is in


class Watchdog:
    """Watches the other ranks. Every rank starts one, and it runs until `stop`.

    Without `watch_ranks`, it only looks for deadlocks.
    """

    def __init__(self, world: World, calls: CallLog, safeguards: Safeguards) -> None:
        self._world = world
        self._health = world.health
        self._calls = calls
        self._watches_ranks = safeguards.watch_ranks
        self._finds_deadlocks = safeguards.match_calls
        self._timeout = world.timeout.total_seconds()
        self._warn_after = min(safeguards.warn_after, self._timeout / 2) if self._watches_ranks else float("inf")
        self._vanished_after = safeguards.vanished_after
        self._sockets = world.new_sockets("watchdog", range(world.size))
        for connection in self._sockets.values():
            keep_alive(connection, self._vanished_after)
        self._goodbyes: dict[int, Standstill] = {}  # how far the neighbours had come that have stopped watching
        self._last_look: tuple[float, Standstill] | None = None
        self._waiting: set[int] = set()  # the neighbours that have said that they wait too
        self._late: set[int] = set()  # those that have not
        self._still_since = time.monotonic()  # when the main thread last got any further
        self._places: dict[int, str] = {}  # where each rank is, once a deadlock has been found
        self._failure: str | None = None  # why the job must end
        self._has_failure = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.RLock()
        jobs = (self._listen, self._monitor)
        self._threads = [threading.Thread(target=job, name="lockstep-watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        self._health.diagnose = self._diagnose

    def report_failure(self, failure: str) -> None:
        """Tell the others why this rank, which knows it, cannot go on."""
        self._health.noticed = True
        self._spread_failure(failure[:_LONGEST_FAILURE])

    def stop(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._health.diagnose = str
        self._tell(self._sockets, _Message.GOODBYE, *Standstill.of(self._health, self._calls))
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(_REPLY_SECONDS)
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):  # frees the listener from neighbours that do not answer
                connection.shutdown(socket.SHUT_RDWR)
        for thread in others:
            thread.join(_REPLY_SECONDS)

    def _tell(self, peers: Iterable[int], kind: _Message, *content: object) -> None:
        line = json.dumps([kind, *content]).encode() + b"\n"
        with self._lock:
            for peer in peers:
                with contextlib.suppress(OSError):  # the listener reports a dead peer
                    self._sockets[peer].sendall(line)

    def _standstill(self) -> Standstill:
        """Where this rank stands. A look into the flight recorder asks the device, so each serves for a moment."""
        now = time.monotonic()
        look = self._last_look
        if look is None or look[0] < max(self._still_since, now - _REPLY_SECONDS):
            look = self._last_look = now, Standstill.of(self._health, self._calls)
        return look[1]

    def _waiting_since(self) -> float | None:
        """When this rank began to wait for others. A host that is ahead of a collective waits inside the device."""
        if self._health.waiting_since is not None:
            return self._health.waiting_since
        return self._still_since if self._standstill().unfinished else None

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
            fate = (
                f"has vanished: its host has not answered for {self._vanished_after:g} s. Check that host and the "
                "network, or bear longer silences with lockstep.Safeguards(vanished_after=...)"
            )
        if not self._stopped.is_set():
            self._spread_failure(f"Rank {peer} {fate}.")
        return b""

    def _handle(self, peer: int, kind: str, *content: Any) -> bool:
        """Act on one message, and return whether the peer is still there."""
        rank = self._world.rank
        match kind:
            case _Message.GOODBYE:
                if content:
                    self._goodbyes[peer] = Standstill(*content)
                self._tell([peer], _Message.GOODBYE)
                return False
            case _Message.FAILURE:
                self._spread_failure(*content)
            case _Message.ARE_YOU_WAITING if self._waiting_since() is not None:
                self._tell([peer], _Message.WAITING)
            case _Message.WAITING:
                self._waiting.add(peer)
            case _Message.STALLED if time.monotonic() - self._still_since >= _STALL_SECONDS:
                if self._standstill().is_deadlocked_with(Standstill(*content)):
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
            now = time.monotonic()
            position = self._position()
            if position != last_position:
                last_position = position
                self._still_since = now
                self._late = set()
                next_look = _STALL_SECONDS
                next_warning = self._warn_after
            stood = now - self._still_since
            if self._finds_deadlocks and stood >= next_look:
                self._tell(self._sockets, _Message.STALLED, *self._standstill())
                next_look *= 2
            if stood >= _STALL_SECONDS:
                self._name_ranks_that_left()
            if stood >= next_warning:
                self._name_late_ranks()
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

    def _name_ranks_that_left(self) -> None:
        """Fail if this rank waits for one that has gone for good. Inside the device it would never find out."""
        for peer, theirs in list(self._goodbyes.items()):
            if self._world.has_left(peer) and self._standstill().waits_for(theirs):
                place = describe_stall(self._health)
                self._spread_failure(f"Rank {peer} has exited, but rank {self._world.rank} waits for it in {place}.")

    def _name_late_ranks(self) -> None:
        """If this rank is waiting, warn of the neighbours that are not."""
        position = self._position()
        since = self._waiting_since()
        if since is None:
            return
        self._waiting = set()
        self._tell(self._sockets, _Message.ARE_YOU_WAITING)
        self._stopped.wait(min(_REPLY_SECONDS, self._warn_after / 2))
        late = self._sockets.keys() - self._waiting
        if self._position() == position and late:
            self._late = late
            log.warning(
                f"Rank {self._world.rank} has waited {time.monotonic() - since:.0f} s for {name_ranks(late)} in "
                f"{describe_stall(self._health)}. It gives up after the timeout of {self._timeout:g} s."
            )

    def _report_deadlock(self) -> None:
        """Wait a moment for every rank's place, and make the failure's text from them."""
        deadline = time.monotonic() + 2 * _REPLY_SECONDS
        while len(self._places) < self._world.size and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        with self._lock:
            places = dict.fromkeys(range(self._world.size), "does not answer") | self._places
        self._failure = f"{describe_places(places)}\n{ADVICE} {_LONE_PASS_ADVICE}"
        self._has_failure.set()
        if self._health.waiting_since is None:  # the main thread gets torch's error, perhaps from a peer's exit already
            log.error(self._failure)

    def _end_job(self) -> None:
        """Make the main thread raise the failure, and keep it from getting stuck. If it never notices, end it."""
        assert self._failure is not None
        health = self._health
        aborts = self._world.aborts
        deadline = time.monotonic() + _KILL_SECONDS - _GRACE_SECONDS
        health.fail(self._failure)
        if not health.noticed:
            # Our own waits raise the failure, and a deadlock has been logged. torch's error gives no reason.
            needs_logging = health.waiting_since is None and not self._places
            aborts.wake_host(self._failure if needs_logging else None)
        aborts.free_device(self._failure)
        deadline = max(deadline, time.monotonic() + _GRACE_SECONDS)  # the main thread may have waited for the device
        while not self._stopped.wait(_TICK_SECONDS):
            if aborts.devices and not aborts.has_spoiled and torch_compat.unfinished_collectives():
                aborts.free_device(self._failure)  # the main thread has begun another
            if self._watches_ranks and not health.noticed and time.monotonic() > deadline:
                self._end_busy_rank()

    def _end_busy_rank(self) -> None:
        """A save that is under way is finished first. The rank then notices the failure by itself."""
        if foreground_saves:
            foreground_saves.wait(self._timeout)
            self._stopped.wait(_GRACE_SECONDS)
        if not (self._health.noticed or self._stopped.is_set()):
            reason = f"{self._failure} Rank {self._world.rank} is busy elsewhere, and is ended with it."
            end_process(reason, self._timeout)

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

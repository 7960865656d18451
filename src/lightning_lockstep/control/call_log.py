"""The log of a rank's collective calls, and the schedules that spare a steady step from checking each one.

Note [Schedules]
    check     The ranks' hosts wait for each other, and compare the call that each is about to make.
    interval  All that lies between two sync points.
    schedule  The calls of an interval, once the ranks have made the same ones in it twice running.

At first the ranks check each call. A call that is next on a schedule is only logged: it goes into a hash, which the
next check compares. Any other call is checked before anything is sent. So two different collectives are never paired:
either all ranks leave the schedule at the same call and go on, or the others wait for one that has left, and it is
named. Schedules are made only of what all ranks have agreed on, so they are the same everywhere. An interval is not
recorded any further once the ranks do different things in it, or once DDP has sent buckets, which nothing announces.

Note [Catching up]
    lone pass    One rank runs a sharded model without the others, who serve it: see Note [Requests].
    side effect  An edit of the shards, or a collective that was not made through us.

A rank may leave a schedule for a lone pass, while the others have already begun to gather for their next forward pass.
It then catches up: it replays those gathers, sending its shards and dropping the result, which takes the others to
their next check. They serve it there, first for its lone pass and then for the gathers that it has replayed.

Only gathers can be replayed. So beside a sharded model any other call is checked, unless no code of the user's can have
run since the last sync point. Nor can a rank catch up past a side effect: that is an error. So an interval's first
gather is checked if the interval has had side effects before, and in all intervals once there has been a lone pass.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from lightning_lockstep.control.places import call_site

ADVICE = "Every rank must make the same collective calls in the same order: move them out of rank-dependent branches."
NO_SERVICE = -1

_REPEATS_FOR_A_SCHEDULE = 2
_REMEMBERED_INTERVALS = 256
_LONGEST_INTERVAL = 20_000  # calls in an interval. A loop that only predicts may never come to a sync point.
_UNUSUAL_INTERVAL = 0  # as a key


class Call(NamedTuple):
    """A collective that a rank is about to make."""

    name: str
    # The number of the service by which the others can take part in it. See Note [Requests].
    service: int = NO_SERVICE
    # The others need not make this call themselves: they are asked for the service.
    alone: bool = False
    # Takes this rank's part in the call without using its result. Only a gather has one.
    replay: Callable[[], None] | None = None
    # It is part of a forward pass, and cannot be replayed. It goes unchecked until there has been a lone pass.
    is_in_pass: bool = False


@dataclass
class _Interval:
    """The calls that all ranks have made in an interval."""

    calls: list[Call] = field(default_factory=list)
    # The user's line for each call.
    sites: list[str] = field(default_factory=list)
    # How many times running the interval has had just these calls.
    repeats: int = 1
    # It had no side effects in any of those times.
    can_catch_up: bool = False

    def has_next(self, call: Call, so_far: "_Interval") -> bool:
        """Whether `call` comes right after as many calls as `so_far` has."""
        position = len(so_far.calls)
        return position < len(self.calls) and self.calls[position] == call


class CallLog:
    """Records each interval's calls, and says which calls need no check. It never talks to another rank itself."""

    def __init__(self) -> None:
        # Without this there are no schedules, and every call is checked.
        self.learns = False
        # A model is sharded, and the user's code may have run since the last sync point.
        self.may_have_lone_pass = True

        # Since the last check: the hash and the number of the unchecked calls, and whether some were replayed.
        self.hash = 0
        self.unchecked = 0
        self.has_caught_up = False

        # The current interval. `_recording` is None once it is not recorded any further.
        self._key = _UNUSUAL_INTERVAL
        self._opening_sync_point = ""
        self._recording: _Interval | None = None
        self._schedule: _Interval | None = None
        self._replayed: list[Call] = []  # gathers whose results this rank has yet to ask for

        # The latest recording of each interval, the oldest first.
        self._history: dict[int, _Interval] = {}
        self._has_seen_lone_pass = False

    @property
    def is_in_step(self) -> bool:
        """Whether the ranks' last check found them all doing the same."""
        return self._recording is not None or self.has_caught_up

    def follow(self, call: Call) -> bool:
        """Log the call and return True, if it is next on the schedule and needs no check. See Note [Schedules]."""
        schedule = self._schedule
        recording = self._recording
        if schedule is None or recording is None or not schedule.has_next(call, recording):
            return False
        may_be_away = self.may_have_lone_pass and (self._has_seen_lone_pass or not call.is_in_pass)
        all_ranks_will_come = not call.alone and not may_be_away
        if not (all_ranks_will_come or self._may_gather_ahead(call, schedule, recording)):
            return False
        self.add_unchecked(call)
        recording.sites.append(schedule.sites[len(recording.calls)])
        recording.calls.append(call)
        return True

    def _may_gather_ahead(self, call: Call, schedule: _Interval, recording: _Interval) -> bool:
        """Whether the call is a gather that may go unchecked although a rank may be away. See Note [Catching up]."""
        if call.replay is None:
            return False
        if schedule.can_catch_up and not self._has_seen_lone_pass:
            return True
        # Otherwise only the first of a series of gathers is checked.
        if not recording.calls:
            return False
        previous = recording.calls[-1]
        return (previous.replay is not None or previous.is_in_pass) and not previous.alone and not call.alone

    def add_checked(self, call: Call) -> None:
        """Record a call that all ranks have come to."""
        recording = self._recording
        if recording is None:
            return
        if self._schedule is not None and not self._schedule.has_next(call, recording):
            self._schedule = None
        recording.calls.append(call)
        recording.sites.append(call_site())
        if len(recording.calls) > _LONGEST_INTERVAL:
            self.stop_recording()

    def add_unchecked(self, call: Call) -> None:
        """Put a call into the hash, so that the next check finds a rank that has missed it."""
        self.hash = zlib.crc32(call.name.encode(), self.hash)
        self.unchecked += 1

    def clear_unchecked(self) -> None:
        """Start the hash anew, after a check has found it equal on all ranks."""
        self.hash = 0
        self.unchecked = 0
        self.has_caught_up = False

    def describe_unchecked(self) -> list[str]:
        """List the calls since the last check with their sites, for an error."""
        recording = self._recording or _Interval()
        places = [f"{call.name}, at {site}" for call, site in zip(recording.calls, recording.sites, strict=True)]
        return places[len(places) - self.unchecked :]

    def catch_up(self) -> None:
        """Replay the gathers that come next on the schedule, if any do. See Note [Catching up]."""
        schedule = self._schedule
        recording = self._recording
        if schedule is None or recording is None or not schedule.can_catch_up:
            return
        gathers = list(takewhile(lambda call: call.replay, schedule.calls[len(recording.calls) :]))
        if not gathers:
            return
        self.stop_recording()
        self.has_caught_up = True
        self._replayed = [call for call in gathers if not call.alone]
        for call in gathers:
            assert call.replay is not None
            self.add_unchecked(call)
            call.replay()

    def pop_replayed(self, call: Call) -> bool:
        """Tick the call off and return True, if it is the next that this rank has replayed. The others are past it."""
        if not self._replayed or self._replayed[0] != call:
            return False
        del self._replayed[0]
        return True

    def note_lone_pass(self) -> None:
        """From now on, have the first gather of every interval checked. See Note [Catching up]."""
        self._has_seen_lone_pass = True

    def stop_recording(self) -> None:
        """Have the rest of this interval's calls checked, and forget its schedule when it ends."""
        self._recording = None
        self._schedule = None

    def skip_interval(self) -> None:
        """Like `stop_recording`, but keep the schedule for the next time. All ranks know that this time is unusual."""
        self._key = _UNUSUAL_INTERVAL
        self.stop_recording()

    def begin_interval(self, sync_point: str, had_side_effects: bool, may_have_lone_pass: bool) -> None:
        """End an interval at `sync_point`, and begin the next, with its schedule if it has one.

        `had_side_effects` is about the interval that ends, on any rank.
        """
        ended = self._recording
        self._remember(ended, had_side_effects)

        # What came before tells one use of a sync point from another, as the first batch of an accumulation.
        calls_before = "".join(call.name for call in ended.calls) if ended is not None else ""
        self._key = zlib.crc32(f"{self._opening_sync_point}{calls_before}{sync_point}".encode())
        self._opening_sync_point = sync_point

        last_time = self._history.get(self._key)
        is_steady = last_time is not None and last_time.repeats >= _REPEATS_FOR_A_SCHEDULE
        self._schedule = last_time if self.learns and is_steady else None
        self._recording = _Interval() if self.learns else None
        self._replayed = []
        self.may_have_lone_pass = may_have_lone_pass

    def _remember(self, ended: _Interval | None, had_side_effects: bool) -> None:
        """Replace what the history has of the interval that ends."""
        last_time = self._history.pop(self._key, None)
        if ended is None or not ended.calls:
            return
        ended.can_catch_up = not had_side_effects
        if last_time is not None and last_time.calls == ended.calls:
            ended.repeats = last_time.repeats + 1
            ended.can_catch_up &= last_time.can_catch_up
        self._history[self._key] = ended
        if len(self._history) > _REMEMBERED_INTERVALS:
            del self._history[next(iter(self._history))]

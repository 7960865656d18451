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
    lone pass    One rank runs a sharded model without gradients and without the others.
    detour       The ranks train different units, or the same ones unequally often.
    replay       Take part in a collective without needing it: send shards to a gather, or zeros to a reduction.
    side effect  An edit of the shards, or a collective that was not made through us.

A rank may leave a schedule for a lone pass or a detour, while the others follow it without looking back. It then
catches up: it replays the scheduled calls, one by one, until its own comes next. If that never happens, it has taken
the others to their next check, where they serve it: see Note [Requests].

Only the collectives of units can be replayed. So beside a sharded model any other call is checked, unless no code of
the user's can have run since the last sync point, or it is part of a pass and no rank has ever left one. Nor can a rank
catch up past a side effect: that is an error. So an interval's first gather is checked if the interval has had side
effects before, and in all intervals once there has been a lone pass.
"""

import weakref
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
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
    # It may be part of a lone pass.
    alone: bool = False
    # Replays the call, or returns False if this rank cannot do so now.
    replay: Callable[[], bool] | None = None
    # It is part of a forward or backward pass, and not every rank that is away could replay it.
    is_in_pass: bool = False
    # What the service is called with.
    arguments: tuple[Hashable, ...] = ()
    # It is served only while no rank asks for one with less of this.
    deferral: int = 0


def weak_replay(method: Callable[..., bool], *args: object) -> Callable[[], bool]:
    """Make a call's `replay` of a bound method. A schedule must not keep a model alive."""
    reference = weakref.WeakMethod(method)

    def replay() -> bool:
        alive = reference()
        return alive is not None and alive(*args)

    return replay


class _Entry(NamedTuple):
    """A call that all ranks have made."""

    call: Call
    may_have_lone_pass: bool
    # The user's line.
    site: str
    # How many collectives that were not made through us came before it in its interval.
    foreign_collectives: int


@dataclass
class _Interval:
    """The calls that all ranks have made in an interval."""

    entries: list[_Entry] = field(default_factory=list)
    # How many times running the interval has had just these calls.
    repeats: int = 1
    # It had side effects in any of those times.
    has_side_effects: bool = True

    @property
    def calls(self) -> list[Call]:
        return [entry.call for entry in self.entries]


class CallLog:
    """Records each interval's calls, and says which calls need no check. It never talks to another rank itself."""

    def __init__(self, count_foreign_collectives: Callable[[], int]) -> None:
        # Without this there are no schedules, and every call is checked.
        self.learns = False
        # A model is sharded, and the user's code may have run since the last sync point.
        self.may_have_lone_pass = True
        # The edits of weights since the last sync point, which all ranks count alike.
        self.edits = 0

        # Since the last check: the hash and the number of the unchecked calls, and the hash of the replayed ones.
        self.hash = 0
        self.unchecked = 0
        self.replayed = 0
        self._edits_at_calls = 0  # a hash of `edits` at each unchecked call

        # The current interval. `_recording` is None once it is not recorded any further.
        self._key = _UNUSUAL_INTERVAL
        self._opening_sync_point = ""
        self._recording: _Interval | None = None
        self._schedule: _Interval | None = None
        self._count_foreign_collectives = count_foreign_collectives
        self._foreign_collectives_before = 0

        # The latest recording of each interval, the oldest first.
        self._history: dict[int, _Interval] = {}
        # See Note [Catching up]. All ranks learn of either at the same check.
        self.has_seen_lone_pass = False
        self.has_seen_detour = False

    @property
    def is_in_step(self) -> bool:
        """Whether the ranks' last check found them all doing the same."""
        return self._recording is not None

    @property
    def edits_hash(self) -> int:
        """It is equal on ranks that have the same weights now, and had them at each call since the last check."""
        return (31 * self._edits_at_calls + self.edits) % 2**32

    def follow(self, call: Call | None) -> bool:
        """Log the call and return True if it needs no check. Otherwise replay the calls that the others do not check.

        See Note [Schedules] and Note [Catching up]. None stands for a call that is always checked.
        """
        schedule = self._schedule
        recording = self._recording
        if schedule is None or recording is None:
            return False
        for position in range(len(recording.entries), len(schedule.entries)):
            if self._is_checked(schedule, position):
                break
            entry = schedule.entries[position]
            is_own = self._matches(entry, call)
            if not (is_own or self._replay(entry)):
                break
            self.add_unchecked(entry.call)
            recording.entries.append(entry)
            if is_own:
                return True
        return False

    def _matches(self, entry: _Entry, call: Call | None) -> bool:
        return entry.call == call and entry.may_have_lone_pass == self.may_have_lone_pass

    def _is_checked(self, schedule: _Interval, position: int) -> bool:
        """Whether the ranks check a call although it is scheduled, because one may be away and unable to catch up."""
        entry = schedule.entries[position]
        call = entry.call
        if call.is_in_pass:
            return self.has_seen_detour or (entry.may_have_lone_pass and self.has_seen_lone_pass)
        if not (call.alone or entry.may_have_lone_pass):
            return False
        if call.replay is None:
            return True
        if not (schedule.has_side_effects or self.has_seen_lone_pass):
            return False
        # Only the first of a series of gathers is checked.
        if position == 0:
            return True
        previous = schedule.entries[position - 1].call
        return call.alone or previous.alone or not (previous.replay or previous.is_in_pass)

    def _replay(self, entry: _Entry) -> bool:
        """Replay a call if it can be, and if the others make no collective before it that this rank has not made."""
        replay = entry.call.replay
        if replay is None or entry.foreign_collectives != self._foreign_collectives() or not replay():
            return False
        self.replayed = zlib.crc32(entry.call.name.encode(), self.replayed)
        return True

    def _foreign_collectives(self) -> int:
        return self._count_foreign_collectives() - self._foreign_collectives_before

    def add_checked(self, call: Call) -> None:
        """Record a call that all ranks have come to."""
        recording = self._recording
        if recording is None:
            return
        if self._schedule is not None:
            scheduled = self._schedule.entries
            position = len(recording.entries)
            if position >= len(scheduled) or not self._matches(scheduled[position], call):
                self._schedule = None
        recording.entries.append(_Entry(call, self.may_have_lone_pass, call_site(), self._foreign_collectives()))
        if len(recording.entries) > _LONGEST_INTERVAL:
            self.stop_recording()

    def add_unchecked(self, call: Call) -> None:
        """Put a call into the hash, so that the next check finds a rank that has missed it."""
        self.hash = zlib.crc32(call.name.encode(), self.hash)
        self.unchecked += 1
        if self.edits:
            self._edits_at_calls = self.edits_hash

    def clear_unchecked(self) -> None:
        """Start the hashes anew, after a check has found that all ranks made the same calls."""
        self.hash = 0
        self.unchecked = 0
        self.replayed = 0
        self._edits_at_calls = 0

    def describe_unchecked(self) -> list[str]:
        """List the calls since the last check with their sites, for an error."""
        recording = self._recording or _Interval()
        places = [f"{entry.call.name}, at {entry.site}" for entry in recording.entries]
        return places[len(places) - self.unchecked :]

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
        self.may_have_lone_pass = may_have_lone_pass
        self.edits = 0
        if self.learns and may_have_lone_pass:
            self._foreign_collectives_before = self._count_foreign_collectives()

    def _remember(self, ended: _Interval | None, had_side_effects: bool) -> None:
        """Replace what the history has of the interval that ends."""
        last_time = self._history.pop(self._key, None)
        if ended is None or not ended.entries:
            return
        ended.has_side_effects = had_side_effects
        if last_time is not None and last_time.calls == ended.calls:
            ended.repeats = last_time.repeats + 1
            ended.has_side_effects |= last_time.has_side_effects
        self._history[self._key] = ended
        if len(self._history) > _REMEMBERED_INTERVALS:
            del self._history[next(iter(self._history))]

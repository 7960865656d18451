"""The log of a rank's collective calls, and the schedules that spare a steady step from checking each one.

Note [Schedules]
A stretch is what lies between two sync points. At first the ranks check each of its calls with each other. Once they
have made the same calls twice running, that is the stretch's schedule, and a call that is next on it is only logged.
A call that is not goes to be checked, before anything is sent. So two different collectives are never paired: either
all ranks leave the schedule at the same call and go on, or the others wait for one that has left, and it is named.
Schedules are made only of what all ranks have agreed on, so they are the same everywhere. DDP's buckets leave without
an announcement, so a stretch that has them gets no schedule.

Note [Catching up]
A rank may leave a schedule to run the model alone, while the others have already begun to gather for their next
forward pass. It then gives its shards to all those gathers, which takes the others to their next check. They serve it
there, first for its lone pass and then for the gathers that it had given away. No other kind of call can be given away,
so beside a sharded model those are checked, unless no hook can have run since the last sync point. Nor does it work
past an edit of the shards, or a collective that we do not see: that is an error. So a stretch's first gather is checked
if it has had those before, and in all stretches once a rank has run the model alone.
"""

import os
import sys
import threading
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from lightning_lockstep.comm import name_ranks

ADVICE = "Every rank must make the same collective calls in the same order: move them out of rank-dependent branches."
NO_SERVICE = -1
_REPEATS = 2
_REMEMBERED = 256
_LONGEST = 20_000  # a loop that only predicts may never come to a sync point
_LIBRARIES = ("torch", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities")
_PLUMBING = {*_LIBRARIES, "lightning_lockstep", "typing_extensions", *sys.stdlib_module_names}


class Call(NamedTuple):
    """`service` numbers what the others must do to take part in it. With `alone`, they do so on request.

    `replay` takes this rank's part in the call without using its result.
    """

    name: str
    service: int = NO_SERVICE
    alone: bool = False
    replay: Callable[[], None] | None = None


@dataclass
class _Stretch:
    calls: list[Call] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)
    repeats: int = 1
    can_catch_up: bool = False

    def has_next(self, call: Call, so_far: "_Stretch") -> bool:
        return len(so_far.calls) < len(self.calls) and self.calls[len(so_far.calls)] == call


class CallLog:
    def __init__(self) -> None:
        self.learns = False
        self.is_direct = False  # no hook can have run since the last sync point
        # The running hash and the number of the calls that were not checked, since the ranks last compared them.
        self.hash = self.unchecked = 0
        self.has_caught_up = self._has_seen_lone_pass = False
        self._schedules: dict[int, _Stretch] = {}
        self._key, self._opened_by = 0, ""
        self._stretch: _Stretch | None = None  # None once the ranks have done different things in it
        self._schedule: _Stretch | None = None
        self._given_away: list[Call] = []

    def follow(self, call: Call) -> bool:
        """Log the call if it is the next on the schedule, and needs no check. See Note [Schedules]."""
        schedule, stretch = self._schedule, self._stretch
        if schedule is None or stretch is None or not schedule.has_next(call, stretch):
            return False
        last = stretch.calls[-1] if stretch.calls else None
        is_amid_gathers = last is not None and last.replay is not None and not (last.alone or call.alone)
        may_run_ahead = is_amid_gathers or (schedule.can_catch_up and not self._has_seen_lone_pass)
        if not (call.replay and may_run_ahead) and (call.alone or not self.is_direct):
            return False
        self._log(call)
        stretch.sites.append(schedule.sites[len(stretch.calls)])
        stretch.calls.append(call)
        return True

    def catch_up(self) -> None:
        """Replay the gathers that come next on the schedule, if any do. See Note [Catching up]."""
        schedule, stretch = self._schedule, self._stretch
        if schedule is None or stretch is None or not schedule.can_catch_up:
            return
        if not (left := list(takewhile(lambda call: call.replay, schedule.calls[len(stretch.calls) :]))):
            return
        self.mark_irregular()
        self.has_caught_up = True
        self._given_away = [call for call in left if not call.alone]
        for call in left:
            assert call.replay is not None
            self._log(call)
            call.replay()

    def take_back(self, call: Call) -> bool:
        """Whether this rank has replayed the call, so that the others have it behind them."""
        return self._given_away[:1] == [call] and bool(self._given_away.pop(0))

    def add_checked(self, call: Call) -> None:
        """All ranks have come to this call."""
        if (stretch := self._stretch) is not None:
            if self._schedule is not None and not self._schedule.has_next(call, stretch):
                self._schedule = None
            stretch.calls.append(call)
            stretch.sites.append(call_site())
            if len(stretch.calls) > _LONGEST:
                self.mark_irregular()

    def add_unchecked(self, call: Call) -> None:
        """For a call among DDP's buckets, which have no schedule. The next sync point finds a rank that missed it."""
        self._log(call)

    @property
    def is_regular(self) -> bool:
        """Whether the ranks' last check found them all doing the same."""
        return self._stretch is not None or self.has_caught_up

    def note_requests(self, is_surprise: bool) -> None:
        """Only some ranks ask for a gather. In evaluation that is no surprise, as nothing is expected of it."""
        self._has_seen_lone_pass |= is_surprise
        self.mark_irregular()

    def mark_irregular(self) -> None:
        self._stretch = self._schedule = None

    def expect_nothing(self) -> None:
        """All ranks know that what follows is not the usual stretch. Its schedule is kept for the next time."""
        self._key = 0
        self.mark_irregular()

    def begin_stretch(self, sync_point: str, was_disturbed: bool, is_direct: bool) -> None:
        """`was_disturbed` tells of foreign collectives or edits in the last stretch, on any rank."""
        last, known = self._stretch, self._schedules.pop(self._key, None)
        if last is not None and last.calls:
            last.can_catch_up = not was_disturbed
            if known is not None and known.calls == last.calls:
                last.repeats, last.can_catch_up = known.repeats + 1, last.can_catch_up and known.can_catch_up
            self._schedules[self._key] = last
            if len(self._schedules) > _REMEMBERED:
                del self._schedules[next(iter(self._schedules))]
        # What came before tells one use of a sync point from another, as the first batch of an accumulation.
        before = "".join(call.name for call in last.calls) if last is not None else ""
        self._key = zlib.crc32(f"{self._opened_by}{before}{sync_point}".encode())
        known, self._opened_by = self._schedules.get(self._key), sync_point
        self._schedule = known if self.learns and known is not None and known.repeats >= _REPEATS else None
        self._stretch, self.is_direct, self._given_away = _Stretch() if self.learns else None, is_direct, []

    def unchecked_calls(self) -> list[str]:
        """With their sites, for an error."""
        stretch = self._stretch or _Stretch()
        places = [f"{call.name}, at {site}" for call, site in zip(stretch.calls, stretch.sites, strict=True)]
        return places[len(places) - self.unchecked :]

    def _log(self, call: Call) -> None:
        self.hash = zlib.crc32(call.name.encode(), self.hash)
        self.unchecked += 1


def call_site() -> str:
    """The innermost line that is the user's own. On a device, a backward pass runs beside the thread that began it."""
    # Not from this frame: it would hold itself, and so its callers' tensors until the next garbage collection.
    for innermost in (sys._getframe(1), sys._current_frames().get(threading.main_thread().ident or 0)):
        for frame, line in traceback.walk_stack(innermost):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
                return f"{os.path.abspath(frame.f_code.co_filename)}:{line}"
    return "an unknown line"


def describe_places(places: dict[int, str]) -> str:
    """Where each rank is, with those in one place on one line."""
    ranks_at: dict[str, list[int]] = {}
    for rank, place in sorted(places.items()):
        ranks_at.setdefault(place, []).append(rank)
    lines = [f"  {name_ranks(ranks)}: {place}" for place, ranks in ranks_at.items()]
    return "\n".join(["The ranks are in different collective calls.", *lines])

"""The protocol of a check: the ranks' hosts exchange headers, in rounds, until they have all come for the same thing.

Note [Requests]
    service  A collective of a sharded model that a rank can take part in at any time, such as the gather of one unit.
             Each has a number, which is the same on all ranks.
    request  The number of a service, in a rank's header.

Evaluation may be uneven: a rank can have more batches, or generate more tokens, than the others. Under sharding it
still needs their shards. So a rank can come to a check with a request. The ranks that came for anything else serve it,
and then go into another round. Of several requests the lowest number is served first, so that a rank catches up.
"""

import functools
import hashlib
import struct
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lightning_lockstep.comm import LockstepError, World
from lightning_lockstep.control.call_log import ADVICE, NO_SERVICE, CallLog
from lightning_lockstep.control.places import call_site, describe_places
from lightning_lockstep.control.side_effects import SideEffects

# The name of a check by which a rank only looks where the others are. Those that are in another call stay in it.
PEEKING = "standing by"

_HEADER = struct.Struct("<8sqI???")
_SIDE_EFFECT_ADVICE = (
    "A rank ran the model alone while the others edited weights or called torch.distributed. Put a barrier after its "
    "lone pass."
)


class Service(Protocol):
    number: int

    def serve(self) -> None:
        """Take this rank's part in the collective that another rank asked for."""


class Services:
    """The living services, by their numbers."""

    def __init__(self) -> None:
        self.next_number = 0
        self.by_number: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()

    @property
    def has_sharded_a_model(self) -> bool:
        return self.next_number > 0

    def add(self, services: Sequence[Service], first_number: int) -> None:
        self.next_number = first_number + len(services)
        for number, service in enumerate(services, first_number):
            service.number = number
            self.by_number[number] = service


class Header(NamedTuple):
    """What a rank says in each round. The last four fields come from its `CallLog`: see Note [Catching up]."""

    tag: bytes  # of the call's name
    request: int
    log_hash: int
    had_side_effects: bool
    has_caught_up: bool
    is_in_step: bool


class Round(NamedTuple):
    """The distinct headers of all ranks, and what each rank sent after its header."""

    headers: set[Header]
    payloads: list[bytes]

    @property
    def tags(self) -> set[bytes]:
        return {header.tag for header in self.headers}


class Checker:
    """Makes the checks of one run."""

    def __init__(self, world: World, log: CallLog, services: Services, side_effects: SideEffects) -> None:
        self._world = world
        self._log = log
        self._services = services
        self._side_effects = side_effects

    def count_side_effects(self) -> int:
        """Count this rank's side effects, if a rank may have to catch up: beside a sharded model with schedules."""
        if self._log.learns and self._services.has_sharded_a_model:
            return self._side_effects.count(self._world)
        return 0

    def check(
        self,
        name: str,
        *,
        request: int = NO_SERVICE,
        payload: bytes = b"",
        had_side_effects: bool = False,
        detail: str = "",
        advice: str = ADVICE,
    ) -> Round:
        """Wait until all ranks have come to the call `name`, or until they serve `request`. Return the last round.

        Meanwhile this rank serves the others' requests. If the ranks are in different calls, all raise.
        """
        place = name + detail
        while True:
            self._world.health.call = place
            self._log.catch_up()
            mine = self._header(name, request, had_side_effects)
            latest = self._exchange(mine, payload)
            self._compare_logs(latest, place, advice)
            first_request = self._first_request(latest)
            self._log.clear_unchecked()
            if any(header.has_caught_up for header in latest.headers):
                self._compare_side_effects(mine, place)

            if first_request != request:
                self._serve(first_request)
                continue
            is_served = request != NO_SERVICE
            tags = latest.tags
            if is_served or len(tags) == 1 or name == PEEKING:
                return latest
            if tag_of(PEEKING) not in tags:  # a rank that only peeks comes again, with its next call
                self._log.stop_recording()
                raise LockstepError(self._describe_mismatch(place, advice))

    def _header(self, name: str, request: int, had_side_effects: bool) -> Header:
        log = self._log
        is_in_step = log.is_in_step
        return Header(tag_of(name), request, log.hash, is_in_step and had_side_effects, log.has_caught_up, is_in_step)

    def _exchange(self, header: Header, payload: bytes) -> Round:
        """Make one round. `Health.rounds` shows it to the watchdog."""
        health = self._world.health
        health.rounds += 1
        try:
            messages = self._world.channel.exchange(_HEADER.pack(*header) + payload)
        finally:
            health.rounds += 1
        size = _HEADER.size
        headers = {Header(*_HEADER.unpack(packed)) for packed in {message[:size] for message in messages}}
        return Round(headers, [message[size:] for message in messages])

    def _compare_logs(self, latest: Round, place: str, advice: str) -> None:
        """End the run if the ranks have made different unchecked calls. Those wait on the device, for good."""
        if len({header.log_hash for header in latest.headers}) > 1:
            raise self._world.health.error(self._describe_mismatch(place, advice))

    def _first_request(self, latest: Round) -> int:
        """Return the request to serve now, if any, and tell the log if only some ranks have made it."""
        requests = {header.request for header in latest.headers}
        if len(requests) > 1:
            # In evaluation no rank is in step, and uneven requests are no reason to check more in training.
            if any(header.is_in_step for header in latest.headers):
                self._log.note_lone_pass()
            self._log.stop_recording()
        return min(requests - {NO_SERVICE}, default=NO_SERVICE)

    def _compare_side_effects(self, mine: Header, place: str) -> None:
        """End the run if a rank has caught up past side effects that only the others have had."""
        self._log.stop_recording()
        count = self.count_side_effects() - self._side_effects.baseline if mine.is_in_step else 0
        if len(set(self._world.channel.gather_objects(count))) > 1:
            raise self._world.health.error(self._describe_mismatch(place, _SIDE_EFFECT_ADVICE))

    def _serve(self, number: int) -> None:
        service = self._services.by_number.get(number)
        if service is None:
            world = self._world
            raise world.health.error(f"A rank runs a sharded module that rank {world.rank} has already deleted.")
        service.serve()

    def _describe_mismatch(self, place: str, advice: str) -> str:
        """Name each rank's first call that not all have made. Every rank calls it."""
        place = f"{place}, at {call_site()}"
        handled = sys.exc_info()[1]
        if handled is not None:
            place += f", while handling {handled!r}"
        places = [*self._log.describe_unchecked(), place]
        channel = self._world.channel
        fewest = min(channel.gather_objects(len(places)))
        reports: list[_Mismatch] = channel.gather_objects(_Mismatch(places[fewest - 1], advice))
        where = describe_places({rank: report.place for rank, report in enumerate(reports)})
        return "\n".join([where, *dict.fromkeys(report.advice for report in reports)])


class _Mismatch(NamedTuple):
    place: str
    advice: str


@functools.lru_cache(maxsize=4096)
def tag_of(name: str) -> bytes:
    """The eight bytes that stand for a call's name in a header."""
    return hashlib.blake2b(name.encode(), digest_size=8).digest()

"""The protocol of a check: the ranks' hosts exchange headers, in rounds, until they have all come for the same thing.

Note [Requests]
    service  A collective of a sharded model that a rank can take part in without needing it, such as the gather of
             one unit, or its reduction. Each has a number, which is the same on all ranks.
    request  The number of a service, in a rank's header.

The ranks need not run the same units: a batch may skip one, a loop may be longer on one rank, and one rank may evaluate
alone. But each needs the others' shards, and they need its gradients. So a rank comes to the check for such a
collective with a request. The ranks that came for anything else serve it, and then go into another round.

Note [Direct calls]
On a device, a `torch.distributed` call on one rank does not block its host, and would be paired with the others' next
collective. So the ranks count such calls, and compare the counts at a sync point. If they differ, each waits for its
stream, which blocks where a CPU would have. Then either all is well, or the watchdog finds the deadlock. A
backward pass is left out, because there DDP sends its buckets at each rank's own pace.
"""

import functools
import hashlib
import struct
import sys
from collections.abc import Hashable
from typing import NamedTuple

import torch

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError, World, messages
from lightning_lockstep.control.call_log import ADVICE, NO_SERVICE, Call, CallLog
from lightning_lockstep.control.places import call_site, describe_places
from lightning_lockstep.control.services import Services
from lightning_lockstep.control.side_effects import SideEffects

# The name of a check by which a rank only looks where the others are. Those that are in another call stay in it.
PEEKING = "standing by"

NOT_COUNTED = -1

_HEADER = struct.Struct("<8sq?IqIIqIII??")
_SIDE_EFFECT_ADVICE = (
    "Some ranks ran a sharded module while others edited weights or called torch.distributed. Put a barrier between "
    "the two, on every rank."
)
_LONE_EDIT_ADVICE = (
    "A rank has edited sharded weights without the others, and is about to use them. It holds only some rows of each, "
    "so make the edit on every rank, such as the swap of a moving average, and put a barrier before the next edit."
)
_MIXED_COPIES = (
    "The ranks have loaded different copies into sharded weights, such as the best weights by each rank's own loss. "
    "Each rank holds only some rows of a copy, so the model is now a mixture. Keep and load copies at the same steps "
    "on every rank: decide by a value that all ranks share, such as a metric that is logged with sync_dist=True."
)


class Header(NamedTuple):
    """What a rank says in each round. From `log_hash` on, the fields come from its `CallLog`."""

    tag: bytes  # of the call
    request: int
    alone: bool
    deferral: int
    stamp: int  # of the tensor that it is about to gather. See Note [Stamps].
    loaded: int
    posted: int  # on the bulletin. See Note [Mail].
    direct_calls: int  # its collectives that were not made through us. See Note [Direct calls].
    log_hash: int
    replayed: int
    edits_hash: int
    had_side_effects: bool
    is_in_step: bool


class Round(NamedTuple):
    """The distinct headers of all ranks, each with the payload of one rank that sent it, and every rank's payload."""

    headers: dict[Header, bytes]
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
        # Since the last sync point: the sum of the stamps of the copies that were written into weights,
        self.loaded = 0
        # and whether a rank has asked for something alone. All ranks learn of that in the same round.
        self.has_served_lone_rank = False
        # How many collectives that were not made through us had begun, when the ranks last compared that.
        self._direct_calls = 0

    def count_side_effects(self) -> int:
        """Count this rank's side effects, if a rank may have to catch up: beside a sharded model with schedules."""
        if self._log.learns and self._services.has_sharded_a_model:
            return self._side_effects.count(self._world)
        return 0

    def compare_direct_calls(self, latest: Round) -> None:
        """Make sure that no rank is ahead by a collective of its own. It follows a sync point's last round."""
        counts = {header.direct_calls for header in latest.headers}
        if NOT_COUNTED in counts:
            return
        self._direct_calls = self._world.count_foreign_collectives()
        if len(counts) > 1:
            for device in self._world.aborts.devices:
                torch.accelerator.current_stream(device).synchronize()
            self._exchange(next(iter(latest.headers)), b"")

    def _count_direct_calls(self) -> int:
        if not (self._log.learns and self._world.aborts.devices) or torch_compat.in_backward():
            return NOT_COUNTED
        return self._world.count_foreign_collectives() - self._direct_calls

    def check(
        self,
        call: Call,
        *,
        payload: bytes = b"",
        stamp: int = 0,
        had_side_effects: bool = False,
        detail: str = "",
        advice: str = ADVICE,
    ) -> Round:
        """Wait until all ranks have come to the call, or until they serve it. Return the last round.

        Meanwhile this rank serves the others' requests. If the ranks are in calls that conflict, all raise.
        """
        place = call.name + detail
        if call.arguments:
            payload = messages.dumps(call.arguments)
        while True:
            self._world.health.call = place
            self._log.follow(None)
            mine = self._header(call, stamp, had_side_effects)
            latest = self._exchange(mine, payload)
            self._compare_logs(latest, place, advice)
            first = self._first_request(latest)
            self._note_differences(latest, first, mine, place)
            if call.name != PEEKING:
                self._compare_loaded(latest)

            if first is not None:
                self.has_served_lone_rank |= first.alone and len(latest.tags) > 1
                self._services.note_served(first.request)
                if (first.request, first.tag) == (mine.request, mine.tag):
                    return latest
                self._serve(first.request, latest.headers[first])
                continue
            tags = latest.tags
            if len(tags) == 1 or call.name == PEEKING:
                return latest
            if tag_of(PEEKING) not in tags:  # a rank that only peeks comes again, with its next call
                self._log.stop_recording()
                raise LockstepError(self._describe_mismatch(place, advice))

    def _header(self, call: Call, stamp: int, had_side_effects: bool) -> Header:
        log = self._log
        return Header(
            tag=tag_of(call.name, call.service, call.arguments),
            request=call.service,
            alone=call.alone,
            deferral=call.deferral,
            stamp=stamp,
            loaded=self.loaded % 2**32,
            posted=self._world.bulletin.posted,
            direct_calls=self._count_direct_calls(),
            log_hash=log.hash,
            replayed=log.replayed,
            edits_hash=log.edits_hash,
            had_side_effects=log.is_in_step and had_side_effects,
            is_in_step=log.is_in_step,
        )

    def _exchange(self, header: Header, payload: bytes) -> Round:
        """Make one round. `Health.rounds` shows it to the watchdog."""
        health = self._world.health
        health.rounds += 1
        try:
            everyones = self._world.channel.exchange(_HEADER.pack(*header) + payload)
        finally:
            health.rounds += 1
        size = _HEADER.size
        payload_of = {message: message[size:] for message in dict.fromkeys(everyones)}  # most ranks send the same
        distinct = {message[:size]: sent for message, sent in payload_of.items()}
        payloads = list(map(payload_of.__getitem__, everyones))
        return Round({Header(*_HEADER.unpack(packed)): sent for packed, sent in distinct.items()}, payloads)

    def _compare_logs(self, latest: Round, place: str, advice: str) -> None:
        """End the run if the ranks have made different unchecked calls. Those wait on the device, for good."""
        if len({header.log_hash for header in latest.headers}) > 1:
            raise self._world.health.error(self._describe_mismatch(place, advice))
        self._log.clear_unchecked()

    def _compare_loaded(self, latest: Round) -> None:
        """End the run if ranks that have come to the same call have written different copies into their weights."""
        if len({header.loaded for header in latest.headers} - {0}) > 1 and len(latest.tags) == 1:
            raise self._world.health.error(_MIXED_COPIES)

    def _first_request(self, latest: Round) -> Header | None:
        """Choose the request to serve now, if there is any.

        A lone pass comes first. Its rank may have an optimizer's step still to make, which the others have made.
        """
        requests = [header for header in latest.headers if header.request != NO_SERVICE]
        turn_of = self._services.turn_of
        return min(requests, key=lambda each: (not each.alone, each.deferral, turn_of(each.request)), default=None)

    def _note_differences(self, latest: Round, first: Header | None, mine: Header, place: str) -> None:
        """Tell the log if the ranks have parted or left its schedule. End the run if that has mixed up weights."""
        headers = latest.headers
        is_uneven = first is not None and len(latest.tags) > 1
        replayed = {header.replayed for header in headers}
        has_replayed = any(replayed)
        if not (is_uneven or has_replayed):
            return
        is_lone_pass = is_uneven and first is not None and first.alone
        # In evaluation no rank is in step, and uneven requests are no reason to check more in training.
        if any(header.is_in_step for header in headers):
            if is_lone_pass:
                self._log.has_seen_lone_pass = True
            elif is_uneven or len(replayed) > 1:
                self._log.has_seen_detour = True
        self._log.stop_recording()

        have_other_weights = len({header.edits_hash for header in headers}) > 1
        if have_other_weights and (has_replayed or not is_lone_pass):
            raise self._world.health.error(self._describe_mismatch(place, _SIDE_EFFECT_ADVICE))
        if first is not None and first.edits_hash > min(header.edits_hash for header in headers):
            raise self._world.health.error(self._describe_mismatch(place, _LONE_EDIT_ADVICE))
        if has_replayed:
            self._compare_side_effects(mine, place)

    def _compare_side_effects(self, mine: Header, place: str) -> None:
        """End the run if a rank has caught up past side effects that only the others have had."""
        count = self.count_side_effects() - self._side_effects.baseline if mine.is_in_step else 0
        if len(set(self._world.channel.gather_objects(count))) > 1:
            raise self._world.health.error(self._describe_mismatch(place, _SIDE_EFFECT_ADVICE))

    def _serve(self, number: int, payload: bytes) -> None:
        service = self._services.by_number.get(number)
        if service is None:
            world = self._world
            raise world.health.error(f"A rank runs a sharded module that rank {world.rank} has already deleted.")
        service.serve(*messages.loads(payload) if payload else ())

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
def tag_of(name: str, service: int = NO_SERVICE, arguments: tuple[Hashable, ...] = ()) -> bytes:
    """The eight bytes that stand for a call in a header."""
    return hashlib.blake2b(f"{name} {service} {arguments}".encode(), digest_size=8).digest()

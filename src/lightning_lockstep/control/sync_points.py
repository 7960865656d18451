"""Sync points, where the ranks' hosts wait for each other and check that they have come for the same thing.

Note [Requests]
Evaluation may be uneven: a rank can have more batches, or generate more tokens, than the others. Under sharding it
still needs their shards. So a rank can come with a request, and the ranks that came for anything else serve it and
then compare notes again.
"""

import functools
import hashlib
import pickle
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from lightning_lockstep.comm import LockstepError, World, name_ranks
from lightning_lockstep.control.call_log import ADVICE, NO_SERVICE, Call, CallLog, call_site, describe_places
from lightning_lockstep.control.watchdog import Watchdog

T = TypeVar("T")

_HEADER = struct.Struct("<8sqI???")
_STANDING_BY = "standing by"
_DISTURBED = (
    "A rank ran the model alone while the others edited weights or called torch.distributed. Put a barrier after its "
    "lone pass."
)


class Service(Protocol):
    number: int

    def serve(self) -> None:
        """Take this rank's part in the collective that another rank asked for."""


class Sharded(Protocol):
    def count_new_writes(self) -> int:
        """To its shards, since the last call. It sees those that bypass our tensors, as through `to_local`."""


class _Header(NamedTuple):
    tag: bytes
    request: int
    log_hash: int
    was_disturbed: bool
    has_caught_up: bool
    is_regular: bool


class Control:
    """It outlives a run, because a sharded model does. Each run gives it a new `world`."""

    def __init__(self, world: World) -> None:
        self.world, self.log = world, CallLog()
        self.watchdog: Watchdog | None = None
        self.stretches = 0
        self.steps_next = False  # whether an optimizer step follows this backward pass, with no hook in between
        self.sharded: weakref.WeakSet[Sharded] = weakref.WeakSet()
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._next_service = self._edits = self._undisturbed = 0

    def reconnect(self, connect: Callable[[], World]) -> None:
        last = self.world
        if last.health.failure is None and not last.health.saw_exception:
            self.sync("starting a run")
        self.stop_watchdog()
        if last.health.saw_exception:
            last.close()  # releases ranks that still wait for this one
        self.world, self.log, self.steps_next = connect(), CallLog(), False
        last.close()

    def start_watchdog(self, warn_after: float | None, matches_calls: bool) -> None:
        """Every rank calls it. Without `warn_after` it leaves late, failed and dead ranks alone."""
        if self.watchdog is None and self.world.size > 1:
            # Over our own transports the hosts wait for each other anyway, so checking each call costs little.
            self.log.learns = matches_calls and self.world.is_native
            if warn_after is not None or self.log.learns:
                self.watchdog = Watchdog(self.world, self.log, warn_after, matches_calls)

    def stop_watchdog(self) -> None:
        if self.watchdog is not None:
            self.watchdog.stop()
        self.watchdog, self.log.learns = None, False

    def report_exception(self, error: BaseException) -> None:
        """`sys.exit(0)` is no failure. Lightning ends a run that way after SIGTERM."""
        if self.watchdog is not None and not (isinstance(error, SystemExit) and not error.code):
            self.watchdog.announce(error)
        self.world.note_exception()

    def sync(
        self, name: str, value: Any = None, *, direct: bool = False, detail: str = "", advice: str = ADVICE
    ) -> list[Any]:
        """Wait for all ranks and return each one's picklable `value`. If they are in different calls, all raise.

        `direct` promises that no hook of the user's runs until `end_direct_calls`, so that no rank can run the
        model alone there. `detail` and `advice` go into the error, and need not be the same on all ranks.
        """
        count = self._count_disturbances()
        headers, notes = self._attend(name, NO_SERVICE, pickle.dumps(value), detail, advice, count)
        was_disturbed = any(header.was_disturbed for header in headers)
        self.log.begin_stretch(name, was_disturbed, direct or not self._next_service)
        self.stretches += 1
        self._undisturbed = count
        return [pickle.loads(note[_HEADER.size :]) for note in notes]

    def announce(self, call: Call | str, advice: str = ADVICE) -> None:
        """Say which collective comes next. In a steady step that sends nothing: see Note [Schedules]."""
        call = Call(call) if isinstance(call, str) else call
        self.world.health.call = call.name
        if not self.log.follow(call):
            self.log.catch_up()
            is_request = call.alone or self.log.take_back(call)
            if is_request and not call.alone and call.service == NO_SERVICE:  # it needs nothing from the others
                return
            self._attend(call.name, call.service if is_request else NO_SERVICE, b"", "", advice)
            self.log.add_checked(call)

    def stand_by(self, name: str) -> bool:
        """Serve requests until the others come to a call, and leave them waiting in it. True unless it is `name`."""
        headers, _ = self._attend(_STANDING_BY, NO_SERVICE, b"", "", ADVICE)
        return bool({header.tag for header in headers} - {_tag(_STANDING_BY), _tag(name)})

    def meet(self, name: str, value: Any) -> list[Any] | None:
        """Each rank's `value`, or None if the others have come to another call, in which they are left waiting.

        It is for what a program that finishes under Lightning may do on some ranks only. It begins no stretch.
        """
        headers, notes = self._attend(_STANDING_BY, NO_SERVICE, _tag(name) + pickle.dumps(value), "", ADVICE)
        bodies = [note[_HEADER.size :] for note in notes]
        if len({header.tag for header in headers}) > 1 or not all(body.startswith(_tag(name)) for body in bodies):
            return None
        return [pickle.loads(body.removeprefix(_tag(name))) for body in bodies]

    def together(self, name: str, action: Callable[[], T]) -> T:
        """Run an action that makes no collective call. If it raises on any rank, it raises on all."""
        try:
            result = action()
        except Exception as error:
            self.sync(name, f"{type(error).__name__}: {error}")
            raise
        if errors := {rank: error for rank, error in enumerate(self.sync(name)) if error is not None}:
            raise LockstepError(f"{name} failed on {name_ranks(errors)}. {errors[min(errors)]}")
        return result

    def offer(self, services: Sequence[Service]) -> None:
        """Number services alike on all ranks. Lower numbers are served first, so that a rank behind catches up."""
        first = max(self.sync("sharding a module", self._next_service))
        self._next_service = first + len(services)
        for number, service in enumerate(services, first):
            service.number, self._services[number] = number, service

    def end_direct_calls(self) -> None:
        """The user's hooks may run from here on."""
        self.log.is_direct, self.steps_next = not self._next_service, False

    def note_edit(self) -> None:
        """Shards are being changed. See Note [Catching up]."""
        self._edits += 1

    def forgive_edits(self) -> None:
        """No rank can have left the stretch before the edits so far."""
        self._undisturbed = self._count_disturbances()

    def _count_disturbances(self) -> int:
        if not (self.log.learns and self._next_service):
            return 0
        self._edits += sum(model.count_new_writes() for model in self.sharded)
        return self._edits + self.world.count_foreign_collectives()

    def _attend(
        self, name: str, wanted: int, value: bytes, detail: str, advice: str, count: int | None = None
    ) -> tuple[set[_Header], list[bytes]]:
        """`count` is that of the disturbances. It walks all parameters, so only a sync point brings it."""
        world, log, health = self.world, self.log, self.world.health
        while True:
            health.call = name + detail
            log.catch_up()
            is_regular = log.is_regular
            was_disturbed = is_regular and count not in (None, self._undisturbed)
            mine = _Header(_tag(name), wanted, log.hash, was_disturbed, log.has_caught_up, is_regular)
            notes = self._exchange(_HEADER.pack(*mine) + value)
            headers = {_Header(*_HEADER.unpack(header)) for header in {note[: _HEADER.size] for note in notes}}
            if len({header.log_hash for header in headers}) > 1:  # collectives wait on the device, for good
                raise health.error(self._describe_mismatch(name + detail, advice))
            requests = {header.request for header in headers}
            if len(requests) > 1:
                log.note_requests(is_surprise=any(header.is_regular for header in headers))
            log.hash, log.unchecked, log.has_caught_up = 0, 0, False
            if any(header.has_caught_up for header in headers):
                log.mark_irregular()
                disturbances = self._count_disturbances() - self._undisturbed if is_regular else 0
                if len(set(world.channel.gather_objects(disturbances))) > 1:
                    raise health.error(self._describe_mismatch(name + detail, _DISTURBED))
            first = min(requests - {NO_SERVICE}, default=NO_SERVICE)
            if first == wanted == NO_SERVICE and len(tags := {header.tag for header in headers}) > 1:
                if name == _STANDING_BY:
                    return headers, notes
                if _tag(_STANDING_BY) in tags:
                    continue
                log.mark_irregular()
                raise LockstepError(self._describe_mismatch(name + detail, advice))
            if first == wanted:
                return headers, notes
            if first not in self._services:
                raise health.error(f"A rank runs a sharded module that rank {world.rank} has already deleted.")
            self._services[first].serve()

    def _exchange(self, note: bytes) -> list[bytes]:
        health = self.world.health
        health.rounds += 1
        try:
            return self.world.channel.exchange(note)
        finally:
            health.rounds += 1

    def _describe_mismatch(self, name: str, advice: str) -> str:
        """Each rank's first call that not all have made."""
        place = f"{name}, at {call_site()}"
        if (handled := sys.exc_info()[1]) is not None:
            place += f", while handling {handled!r}"
        channel, places = self.world.channel, [*self.log.unchecked_calls(), place]
        reports = channel.gather_objects((places[min(channel.gather_objects(len(places))) - 1], advice))
        fixes = dict.fromkeys(advice for _, advice in reports)
        return "\n".join([describe_places({rank: place for rank, (place, _) in enumerate(reports)}), *fixes])


@functools.lru_cache(maxsize=4096)
def _tag(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()

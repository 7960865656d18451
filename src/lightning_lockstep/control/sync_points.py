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

from lightning_lockstep.comm import LockstepError, World
from lightning_lockstep.comm.together import own_result
from lightning_lockstep.control.call_log import ADVICE, NO_SERVICE, Call, CallLog, call_site, describe_places
from lightning_lockstep.control.phases import Hooks, Phase
from lightning_lockstep.control.safeguards import Safeguards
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
    """Decides when the ranks check a call with each other, and makes the check.

    It outlives a run, because a sharded model does. Each run gives it a new `world`.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.is_in_run = False
        self.sync_points = 0  # how many have passed
        # What will, or may, make collective calls in a backward pass. See Note [Late buckets].
        self.backward_traffic: weakref.WeakSet[object] = weakref.WeakSet()
        self._log = CallLog()
        self._watchdog: Watchdog | None = None
        self._phase = Phase.USER_CODE
        self._hooks = Hooks.ANYWHERE
        self._has_forward_pass = False  # of a sharded model, since the last sync point
        self._sharded: weakref.WeakSet[Sharded] = weakref.WeakSet()
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._next_service = 0
        self._edits = 0
        self._undisturbed = 0

    def reconnect(self, connect: Callable[[], World]) -> None:
        """Replace the last run's connections."""
        last = self.world
        if last.health.failure is None and not last.health.saw_exception:
            self.sync("starting a run")
        self.stop_watchdog()
        if last.health.saw_exception:
            last.close()  # releases ranks that still wait for this one
        self.world = connect()
        self._log = CallLog()
        self._hooks = Hooks.ANYWHERE
        last.close()

    def begin_run(self, safeguards: Safeguards) -> None:
        """Every rank calls it."""
        self.is_in_run = True
        self.start_watchdog(safeguards.warn_after if safeguards.watch_ranks else None, safeguards.match_calls)

    def end_run(self) -> None:
        """End all threads. The connections stay, for a model that stays sharded."""
        self.is_in_run = False
        self.stop_watchdog()
        self.world.end_threads()

    def start_watchdog(self, warn_after: float | None, matches_calls: bool) -> None:
        """Every rank calls it. Without `warn_after` it leaves late, failed and dead ranks alone."""
        if self._watchdog is None and self.world.size > 1:
            # Over our own transports the hosts wait for each other anyway, so checking each call costs little.
            self._log.learns = matches_calls and self.world.is_native
            if warn_after is not None or self._log.learns:
                self._watchdog = Watchdog(self.world, self._log, warn_after, matches_calls)

    def stop_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        self._watchdog = None
        self._log.learns = False

    def report_exception(self, error: BaseException) -> None:
        """`sys.exit(0)` is no failure. Lightning ends a run that way after SIGTERM."""
        if self._watchdog is not None and not (isinstance(error, SystemExit) and not error.code):
            self._watchdog.announce(error)
        self.world.note_exception()

    def sync(self, name: str, value: Any = None, *, detail: str = "", advice: str = ADVICE) -> list[Any]:
        """Wait for all ranks and return each one's picklable `value`. If they are in different calls, all raise.

        `detail` and `advice` go into the error, and need not be the same on all ranks.
        """
        count = self._count_disturbances()
        headers, notes = self._attend(name, NO_SERVICE, pickle.dumps(value), detail, advice, count)
        was_disturbed = any(header.was_disturbed for header in headers)
        self._log.begin_stretch(name, was_disturbed, is_direct=not self._next_service)
        self._phase = Phase.USER_CODE
        self._has_forward_pass = False
        self._undisturbed = count
        self.sync_points += 1
        return [pickle.loads(note[_HEADER.size :]) for note in notes]

    def announce(self, call: Call | str, advice: str = ADVICE) -> None:
        """Say which collective comes next. In a steady step that sends nothing: see Note [Schedules]."""
        call = Call(call) if isinstance(call, str) else call
        self.world.health.call = call.name
        if not self._log.follow(call):
            self._log.catch_up()
            is_request = call.alone or self._log.take_back(call)
            if is_request and not call.alone and call.service == NO_SERVICE:  # it needs nothing from the others
                return
            self._attend(call.name, call.service if is_request else NO_SERVICE, b"", "", advice)
            self._log.add_checked(call)

    def announce_in_backward(self, name: str, advice: str, is_reducing: bool) -> None:
        """Announce a collective of a sharded model's backward pass.

        A rank cannot catch up with such a pass, so a sync point comes before it. The one after the loss will do.
        """
        if self._has_forward_pass and self._log.learns:
            self.sync("the start of the backward pass" + ("" if is_reducing else " under no_sync"), advice=advice)
            self.enter(Phase.BACKWARD)
        self.announce(name, advice)

    def announce_among_buckets(self, name: str, advice: str) -> None:
        """Announce a collective of a replicated model's backward pass, which has no schedule to follow."""
        if self._log.learns:
            self._log.add_unchecked(Call(name))
        else:
            self.announce(name, advice)

    def try_sync(self, name: str, value: Any) -> list[Any] | None:
        """Like `sync`, but return None if the others have come to another call. They are left waiting in it.

        It is for what a program that finishes under Lightning may do on some ranks only. It is no sync point.
        """
        headers, notes = self._attend(_STANDING_BY, NO_SERVICE, _tag(name) + pickle.dumps(value), "", ADVICE)
        bodies = [note[_HEADER.size :] for note in notes]
        if len({header.tag for header in headers}) > 1 or not all(body.startswith(_tag(name)) for body in bodies):
            return None
        return [pickle.loads(body.removeprefix(_tag(name))) for body in bodies]

    def others_call_before(self, name: str) -> bool:
        """Whether the other ranks make a collective call before the sync point `name`. They are left waiting in it."""
        headers, _ = self._attend(_STANDING_BY, NO_SERVICE, b"", "", ADVICE)
        return bool({header.tag for header in headers} - {_tag(_STANDING_BY), _tag(name)})

    def together(self, name: str, action: Callable[[], T]) -> T:
        """Run an action that makes no collective call. If it raises on any rank, it raises on all."""
        return own_result(functools.partial(self.sync, name), name, action, LockstepError)

    def add_sharded(self, model: Sharded, services: Sequence[Service]) -> None:
        """Number a model's services alike on all ranks. Lower numbers are served first, so that a rank catches up."""
        first = max(self.sync("sharding a module", self._next_service))
        self._next_service = first + len(services)
        for number, service in enumerate(services, first):
            service.number = number
            self._services[number] = service
        self._sharded.add(model)

    def remove_sharded(self, model: Sharded) -> None:
        self._sharded.discard(model)

    def enter(self, phase: Phase, hooks: Hooks | None = None) -> None:
        """Report what all ranks do next. `hooks` says where the user's code runs in the rest of this step."""
        if self._phase is Phase.UPDATE and not self._phase.runs_user_code(self._hooks):
            self._undisturbed = self._count_disturbances()  # no rank can have left before the optimizer's edits
        if phase in (Phase.USER_CODE, Phase.BETWEEN_STEPS):
            self._hooks = Hooks.ANYWHERE
        elif hooks is not None:
            self._hooks = hooks
        if phase is Phase.BETWEEN_STEPS:
            self._log.expect_nothing()
        self._phase = phase
        self._log.is_direct = not self._next_service or not phase.runs_user_code(self._hooks)

    @property
    def step_has_hooks(self) -> bool:
        """Whether the user's code may run between this step's loss and its end."""
        return self._hooks != Hooks.NONE

    def note_forward_pass(self) -> None:
        """A sharded model is running with gradients."""
        self._has_forward_pass = True

    def note_buckets(self) -> None:
        """DDP has sent gradients, which torch does without an announcement. See Note [Schedules]."""
        self._log.mark_irregular()

    def note_edit(self) -> None:
        """Shards are being changed. See Note [Catching up]."""
        self._edits += 1

    def _count_disturbances(self) -> int:
        if not (self._log.learns and self._next_service):
            return 0
        self._edits += sum(model.count_new_writes() for model in self._sharded)
        return self._edits + self.world.count_foreign_collectives()

    def _attend(
        self, name: str, wanted: int, value: bytes, detail: str, advice: str, count: int | None = None
    ) -> tuple[set[_Header], list[bytes]]:
        """`count` is that of the disturbances. It walks all parameters, so only a sync point brings it."""
        world, log, health = self.world, self._log, self.world.health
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
        channel, places = self.world.channel, [*self._log.unchecked_calls(), place]
        reports = channel.gather_objects((places[min(channel.gather_objects(len(places))) - 1], advice))
        fixes = dict.fromkeys(advice for _, advice in reports)
        return "\n".join([describe_places({rank: place for rank, (place, _) in enumerate(reports)}), *fixes])


@functools.lru_cache(maxsize=4096)
def _tag(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()

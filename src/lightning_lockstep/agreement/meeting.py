"""Before ranks move data they meet, on the CPU, and check that they have come for the same thing.

Note [Requests]
Evaluation may be uneven: a rank can have more batches, or generate more tokens, than the others. Under sharding it
still needs their shards. So a rank can come to a meeting with a request, and the ranks that came for anything else
serve it and then meet again.
"""

import functools
import hashlib
import os
import struct
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from lightning_lockstep.comm import LockstepError, current_world, name_ranks

T = TypeVar("T")

_NOTE = struct.Struct("<8sqq")
_NO_REQUEST = -1
_LIBRARIES = ("torch", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities")
_PLUMBING = (*_LIBRARIES, "lightning_lockstep", "contextlib", "functools")
_ADVICE = "Every rank must make the same collective calls in the same order: move them out of rank-dependent branches."


class Service(Protocol):
    number: int

    def serve(self) -> None:
        """Take this rank's part in the collective that another rank asked for."""


_services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
_next_service = 0


def meet(call: str, value: int = 0, *, detail: str = "", advice: str = _ADVICE) -> list[int]:
    """Wait for all ranks and return each one's `value`. If they are in different calls, every rank raises.

    `detail` and `advice` go into that error, and need not be the same on all ranks.
    """
    tag = _tag(call)
    notes = _attend(call, _NOTE.pack(tag, _NO_REQUEST, value), _NO_REQUEST)
    if any(theirs != tag for theirs, _, _ in notes):
        raise _mismatch(call + detail, advice)
    return [value for _, _, value in notes]


def gather(call: str, value: T) -> list[T]:
    """Meet, and return every rank's picklable value."""
    meet(call)
    return current_world().control.gather_objects(value)


def used_anywhere(call: str, used: Sequence[bool], *, advice: str = _ADVICE) -> list[bool]:
    """Meet, and return for each flag whether any rank has it set."""
    complete = meet(call, all(used), advice=advice)
    if any(complete):
        return [True] * len(used)
    flags = torch.tensor(used, dtype=torch.uint8, device="cpu")
    current_world().control.all_reduce(flags, "max")
    return [bool(flag) for flag in flags.tolist()]


def together(call: str, action: Callable[[], T]) -> T:
    """Run an action that makes no collective call. If it raises on any rank, it raises on all."""
    try:
        result = action()
    except Exception as error:
        meet(call, 1)
        current_world().control.gather_objects(f"{type(error).__name__}: {error}")
        raise
    if any(meet(call)):
        errors = current_world().control.gather_objects(None)
        failed = [rank for rank, error in enumerate(errors) if error is not None]
        raise LockstepError(f"{call} failed on {name_ranks(failed)}. {errors[failed[0]]}")
    return result


def offer(services: Sequence[Service]) -> None:
    """Number services alike on all ranks. Lower numbers are served first, so that a rank behind catches up."""
    global _next_service
    first = max(meet("sharding a module", _next_service))
    _next_service = first + len(services)
    for number, service in enumerate(services, first):
        service.number, _services[number] = number, service


def request(call: str, service: int) -> None:
    """Return when all other ranks are making the collective of `service`. See Note [Requests]."""
    _attend(call, _NOTE.pack(_tag(call), service, 0), service)


def _attend(call: str, note: bytes, wanted: int) -> list[tuple[Any, ...]]:
    world = current_world()
    world.health.call = call
    while True:
        notes = [_NOTE.unpack(theirs) for theirs in world.control.exchange(note)]
        first = min((service for _, service, _ in notes if service != _NO_REQUEST), default=_NO_REQUEST)
        if first == wanted:
            return notes
        if first not in _services:
            raise world.health.error(f"A rank runs a sharded module that rank {world.rank} has already deleted.")
        _services[first].serve()


@functools.lru_cache(maxsize=4096)
def _tag(call: str) -> bytes:
    return hashlib.blake2b(call.encode(), digest_size=8).digest()


def _mismatch(call: str, advice: str) -> LockstepError:
    world = current_world()
    place = f"{call}, at {call_site()}"
    if (handled := sys.exc_info()[1]) is not None:
        place += f", while handling {handled!r}"
    reports = world.control.gather_objects((place, advice))
    ranks_at = defaultdict(list)
    for rank, (place, _) in enumerate(reports):
        ranks_at[place].append(rank)
    lines = [f"  {name_ranks(ranks)}: {place}" for place, ranks in ranks_at.items()]
    fixes = dict.fromkeys(advice for _, advice in reports)
    return LockstepError("\n".join(["The ranks are in different collective calls.", *lines, *fixes]))


def call_site() -> str:
    """The innermost line that is the user's own. On a device, a backward pass runs beside the thread that began it."""
    for innermost in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        for frame, line in traceback.walk_stack(innermost):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
                return f"{os.path.abspath(frame.f_code.co_filename)}:{line}"
    return "an unknown line"

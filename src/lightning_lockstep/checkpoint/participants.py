"""The ranks that save or load together: all of them, or one process alone."""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch.distributed as dist

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.comm import CommStats, Group, World, messages
from lightning_lockstep.comm.device_star import DeviceStar
from lightning_lockstep.comm.health import Health
from lightning_lockstep.comm.star import PeerLeft, Star
from lightning_lockstep.comm.together import own_result, results_of_all
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.context import ParallelContext

T = TypeVar("T")

_ARRIVAL_SECONDS = 10.0
_POLL_SECONDS = 0.05


def alone() -> Group:
    """A group of this process alone. It needs no process group."""
    return Group([0], 0, None, Health(), CommStats())


def all_ranks(call: str, context: ParallelContext | None = None) -> Group:
    """The group that carries a checkpoint between all ranks, or this process alone if there is no process group.

    It is a sync point named `call`, so ranks whose calls do not match never reach a checkpoint.
    """
    if not dist.is_initialized():
        return alone()
    context = context or ParallelContext.current()
    context.control.sync(call)
    group = context.world.group(context.device)
    return group if group.transport_is_ours else context.world.channel


def on_rank_0_alone(world: World, action: Callable[[], None]) -> None:
    """Run an action on rank 0 of a world that has failed, through nothing but the store.

    The other ranks wait for it, since a launcher kills all ranks once one has exited.
    """
    store = world.process_group.get_group_store()

    def count(name: object, step: int = 0) -> int:
        with contextlib.suppress(RuntimeError):  # the store has gone, and rank 0 with it
            return int(store.add(f"lockstep/alone/{name}", step))
        return 0

    turn = count(world.rank, 1)  # how often this rank has been here
    start = time.monotonic()
    if world.rank == 0:
        try:
            return action()
        finally:
            count("done", 1)
    while turn and (waited := time.monotonic() - start) < world.timeout.total_seconds():
        done = count("done")
        begun = count(0)
        has_store = count(world.rank) > 0
        rank_0_may_yet_come = begun < turn and waited <= _ARRIVAL_SECONDS
        if not has_store or (done >= begun and not rank_0_may_yet_come):
            break
        time.sleep(_POLL_SECONDS)
    return None


def gather_results(group: Group, doing: str, action: Callable[[], T]) -> list[T]:
    """Run an action on every rank, and return all their results, which are plain data. If any raises, all do.

    It works in any thread.
    """
    return results_of_all(group.gather_objects, doing, action, CheckpointError)


def together(group: Group, doing: str, action: Callable[[], T]) -> T:
    """Like `gather_results`, but the result stays on its rank."""
    return own_result(group.gather_objects, doing, action, CheckpointError)


def carrier_of(group: Group) -> Group:
    """The group that carries large data between the ranks of `group`: the device's backend for the control channel.

    A background save's group carries its own, because that must not mix with training's collectives.
    """
    context = ParallelContext.latest
    if context is not None and group is context.world.channel:
        return context.world.group(context.device)
    return group


def with_star(group: Group, doing: str, action: Callable[[Star], T]) -> T:
    """Like `together`, for an action that sends to rank 0. A rank that raises leaves, and so releases the others."""
    results: list[T] = []

    def attempt() -> str | None:
        try:
            results.append(action(star))
        except PeerLeft as error:
            return str(error)
        finally:
            if not results:
                star.close()
        return None

    with contextlib.closing(_new_star(group)) as star:
        broken = next(filter(None, gather_results(group, doing, attempt)), None)
        if broken:
            raise CheckpointError(f"{doing} failed. {broken}")
    return results[0]


def _new_star(group: Group) -> Star:
    world = None if ParallelContext.latest is None else ParallelContext.latest.world
    timeout = DEFAULT_TIMEOUT if world is None else world.timeout
    carrier = carrier_of(group)
    if carrier.size == 1 or carrier.transport_is_ours:
        return Star(group, timeout.total_seconds(), None if world is None else world.health.check)
    return DeviceStar(group, timeout.total_seconds(), carrier)


def collect(group: Group, doing: str, action: Callable[[], T]) -> list[T]:
    """Like `gather_results`, but only rank 0 gets the results, and they may be large and hold the user's objects."""
    mine = together(group, doing, lambda: pickle.dumps(action()))
    return with_star(group, doing, lambda star: list(map(pickle.loads, star.gather(mine))))


def collect_plain(group: Group, doing: str, action: Callable[[], T]) -> list[T]:
    """Like `collect`, for results that are plain data. See Note [Plain data]."""
    mine = together(group, doing, lambda: messages.dumps(action()))
    return with_star(group, doing, lambda star: list(map(messages.loads, star.gather(mine))))


def on_first(group: Group, doing: str, action: Callable[[], T]) -> T:
    """Rank 0 alone runs the action. All ranks get its result, or raise."""
    return cast(T, gather_results(group, doing, lambda: action() if group.rank == 0 else None)[0])

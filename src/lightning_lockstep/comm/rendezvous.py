"""A clean store for each process group.

A store can outlive its group. torchrun's agent keeps one for all attempts of a job, and a process shares one between
its groups on a port. A rank that comes early would read an old address from it, and fail to connect. Counts of restarts
or groups differ between ranks, so they cannot tell the groups apart.
"""

import contextlib
import logging
import os
import secrets
import time
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from lightning_lockstep.comm.backend import backend_for
from lightning_lockstep.comm.health import LockstepError, name_ranks
from lightning_lockstep.comm.world import World

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_WARNING_SECONDS = 60.0
_PARTING_SECONDS = 1.0


class Seat(NamedTuple):
    """A rank's place in a group that is to meet at a TCP store."""

    url: str
    rank: int
    world_size: int

    @classmethod
    def of(cls, url: str, rank: int, world_size: int) -> "Seat | None":
        """Read the arguments of `init_process_group`. None leaves them to torch, for another store or an error."""
        parts = urlparse(url)
        if parts.scheme not in ("env", "tcp") or "rank" in parts.query or "world_size" in parts.query:
            return None
        try:
            return cls(
                url,
                rank=int(os.environ["RANK"]) if rank == -1 else rank,
                world_size=int(os.environ["WORLD_SIZE"]) if world_size == -1 else world_size,
            )
        except (KeyError, ValueError):
            return None


def fresh_store(seat: Seat, timeout: timedelta) -> Store:
    """Return the group's store, under a prefix that rank 0 has handed to each living rank. It waits for all ranks."""
    url, rank, world_size = seat
    store = _open(url, rank, timeout)
    if rank == 0:
        return _hand_out_prefix(store, world_size, timeout)
    try:
        prefix = _ask_for_prefix(store, rank)
    except dist.DistNetworkError:  # it was the last group's store, which rank 0 has closed since
        store = _open(url, rank, timeout)
        prefix = _ask_for_prefix(store, rank)
    fresh = _under(prefix, store)
    try:
        fresh.set(f"joined/{rank}", "")
        fresh.wait(["verdict"], timeout + timedelta(seconds=_PARTING_SECONDS))  # rank 0 knows who is missing
        problem = fresh.get("verdict").decode()
    except dist.DistError as error:
        raise LockstepError("Rank 0 or its launcher ended before all ranks had started. Read its log.") from error
    if problem:
        raise LockstepError(problem)
    return fresh


def forget_addresses(world: World, device: torch.device) -> None:
    """Delete the addresses that gloo and nccl have left in the store of a group that the user made.

    That store has no prefix, and a strategy or a model can keep it alive after `destroy_process_group`. The user's next
    group would find them. Every rank calls it.
    """
    store = world.process_group.get_group_store()
    backends = str(dist.get_backend(world.process_group))
    done_with = ["nccl"] if os.environ.get("TORCH_GLOO_LAZY_INIT") else ["nccl", "gloo"]
    kinds = {each.type for each in (device, torch.device("cpu")) if backend_for(backends, each) in done_with}
    keys = []
    if world.rank == 0:
        with contextlib.suppress(RuntimeError):  # a store of the user's own may have no list
            keys = store.list_keys()
    world.channel.exchange(b"")  # a rank that is here has read all that was listed
    for key in keys:
        if kinds.intersection(key.split("//")[:-1]):  # torch's keys are [subgroup//]device//name
            store.delete_key(key)


def _open(url: str, rank: int, timeout: timedelta) -> Store:
    """With a world of one, torch does not wait for the other ranks. We do, and can name those that are missing."""
    store: Store = next(rendezvous(url, rank, 1, timeout=timeout))[0]
    return store


def _under(prefix: str, store: Store) -> Store:
    fresh: Store = dist.PrefixStore(f"lockstep/{prefix}", store)  # type: ignore[attr-defined]
    return fresh


def _ask_for_prefix(store: Store, rank: int) -> str:
    question = secrets.token_hex(8)
    store.set(f"lockstep/asking/{rank}", question)
    try:
        return str(store.get(f"lockstep/answer/{question}").decode())
    except dist.DistStoreError as error:
        raise LockstepError("The timeout ran out while waiting for rank 0 to start.") from error


def _hand_out_prefix(store: Store, world_size: int, timeout: timedelta) -> Store:
    """Answer the other ranks' questions with a new prefix, until all have joined under it."""
    prefix = secrets.token_hex(8)
    fresh = _under(prefix, store)
    start = time.monotonic()
    next_warning = _WARNING_SECONDS
    absent = list(range(1, world_size))
    while absent := [peer for peer in absent if not fresh.check([f"joined/{peer}"])]:
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            problem = f"The timeout ran out while waiting for {name_ranks(absent)} to start."
            fresh.set("verdict", problem)
            time.sleep(_PARTING_SECONDS)  # the store may end with this rank
            raise LockstepError(problem)
        if waited > next_warning:
            next_warning *= 2
            log.warning(
                f"Rank 0 has waited {waited:.0f} s for {name_ranks(absent)} to start. "
                f"It gives up after the timeout of {timeout.total_seconds():g} s."
            )
        for key in (f"lockstep/asking/{peer}" for peer in absent):
            if store.check([key]):  # it may be a dead rank's question; then we answer the new one later
                store.set(f"lockstep/answer/{store.get(key).decode()}", prefix)
        time.sleep(_POLL_SECONDS)
    fresh.set("verdict", "")
    return fresh

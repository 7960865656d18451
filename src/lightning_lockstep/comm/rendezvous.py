"""A clean store for each attempt of a job that torchrun restarts.

torchrun's agent keeps one store for all attempts, so restarted ranks can read a dead rank's address from it and fail to
connect. Restart counts differ between nodes, so they cannot tell attempts apart.
"""

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from lightning_lockstep.comm.health import LockstepError, name_ranks

_POLL_SECONDS = 0.05


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(rank: int, world_size: int, timeout: timedelta) -> Store:
    """Return the agent's store, under a prefix that rank 0 has handed to each living rank."""
    store, _, _ = next(rendezvous("env://", rank, world_size, timeout=timeout))
    prefix = _hand_out_prefix(store, world_size, timeout) if rank == 0 else _ask_for_prefix(store, rank)
    fresh: Store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    return fresh


def _ask_for_prefix(store: Store, rank: int) -> str:
    question = secrets.token_hex(8)
    store.set(f"lockstep/asking/{rank}", question)
    prefix = store.get(f"lockstep/answer/{question}").decode()
    store.set(f"lockstep/{prefix}/joined/{rank}", "")
    return prefix


def _hand_out_prefix(store: Store, world_size: int, timeout: timedelta) -> str:
    """Answer the other ranks' questions with a new prefix, until all have joined under it."""
    prefix = secrets.token_hex(8)
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, world_size))
    while True:
        absent = [peer for peer in absent if not store.check([f"lockstep/{prefix}/joined/{peer}"])]
        if not absent:
            return prefix
        if time.monotonic() > deadline:
            raise LockstepError(f"The timeout ran out while waiting for {name_ranks(absent)} to start.")
        for key in (f"lockstep/asking/{peer}" for peer in absent):
            if store.check([key]):  # it may be a dead rank's question; then we answer the new one later
                store.set(f"lockstep/answer/{store.get(key).decode()}", prefix)
        time.sleep(_POLL_SECONDS)

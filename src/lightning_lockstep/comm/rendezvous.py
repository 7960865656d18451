"""A clean store for each attempt of a job that torchrun restarts.

torchrun's agent keeps one store for all attempts, so restarted ranks can read a dead rank's address from it and fail to
connect. Restart counts differ between nodes, so they cannot tell attempts apart.
"""

import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from lightning_lockstep.comm.health import LockstepError, name_ranks

_POLL_SECONDS = 0.05


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(rank: int, world_size: int, timeout: timedelta) -> Any:
    """The agent's store, under a prefix that rank 0 has handed to each living rank."""
    store, _, _ = next(rendezvous("env://", rank, world_size, timeout=timeout))
    token = secrets.token_hex(8)
    if rank != 0:
        store.set(f"lockstep/asking/{rank}", token)
        token = store.get(f"lockstep/answer/{token}").decode()
        store.set(f"lockstep/{token}/joined/{rank}", "")
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, world_size)) if rank == 0 else []
    while absent := [peer for peer in absent if not store.check([f"lockstep/{token}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise LockstepError(f"The timeout ran out while waiting for {name_ranks(absent)} to start.")
        for key in (f"lockstep/asking/{peer}" for peer in absent):
            if store.check([key]):  # it may be a dead rank's question; then we answer the new one later
                store.set(f"lockstep/answer/{store.get(key).decode()}", token)
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(token, store)  # type: ignore[attr-defined]

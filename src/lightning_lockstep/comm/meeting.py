"""What some ranks tell each other through torch's store before they connect."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NoReturn

from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.handshake import Address
from lightning_lockstep.comm.health import LockstepError, name_ranks
from lightning_lockstep.comm.interfaces import host_identity

_INFORMING_SECONDS = 5.0

# Raises if the job has failed.
Check = Callable[[], None]


class Meeting:
    """Every member makes one. It waits for the run's timeout, since a rank may be late for good reasons."""

    def __init__(self, store: Store, rank: int, names: Sequence[int], timeout: timedelta, check: Check | None) -> None:
        self._store = store
        self._rank = rank
        self._names = names
        self._timeout = timeout
        self._check = check

    def spans_hosts(self) -> bool:
        """Whether any two members are on different hosts."""
        own = host_identity()
        if self._store.compare_set("first host", "", own).decode() != own:
            self._store.set("second host", "")
        self._wait_for_all("here", "")
        return bool(self._store.check(["second host"]))

    def swap_addresses(self, own: Address, peers: Sequence[int]) -> dict[int, Address]:
        """Publish this rank's address, and return those of `peers` once all members listen."""
        self._wait_for_all("listening", json.dumps(own))
        if self._store.get("all/listening"):
            self._raise_verdict()
        return {peer: Address(*json.loads(self._store.get(f"listening/{peer}"))) for peer in peers}

    def call_off(self, problem: str) -> NoReturn:
        """Instead of publishing an address, have all members raise."""
        self._store.set("all/listening", problem)
        self._raise_verdict()

    def _wait_for_all(self, stage: str, note: str) -> None:
        store = self._store
        store.set(f"{stage}/{self._rank}", note)
        if store.add(stage, 1) == len(self._names):
            store.set(f"all/{stage}", "")
        start = time.monotonic()
        while not store.check([f"all/{stage}"]):  # `store.wait` could not be interrupted
            if self._check is not None:
                self._check()
            waited = time.monotonic() - start
            if waited > self._timeout.total_seconds():
                absent = [name for rank, name in enumerate(self._names) if not store.check([f"{stage}/{rank}"])]
                raise LockstepError(f"The timeout ran out while waiting for {name_ranks(absent)} to connect.")
            time.sleep(min(0.001 + waited / 8, 0.5))

    def _raise_verdict(self) -> NoReturn:
        """Raise the problem that a member has put into the store."""
        store = self._store
        problem = store.get("all/listening").decode()
        with contextlib.suppress(RuntimeError):  # the store ends with rank 0, so that waits until all have read it
            if store.add("informed", 1) == len(self._names):
                store.set("all/informed", "")
            store.wait(["all/informed"], timedelta(seconds=_INFORMING_SECONDS))
        raise LockstepError(problem) from None

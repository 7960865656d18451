"""Starts torch's default process group, on a clean store and under watch.

nccl makes its connections inside `init_process_group`, before the watchdog runs. A wrong interface or a firewall can
keep it there beyond any timeout of torch's.
"""

import contextlib
import inspect
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.health import LockstepError
from lightning_lockstep.comm.rendezvous import Seat, fresh_store
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT

log = logging.getLogger(__name__)

_ADVICE_SECONDS = 60.0
_TICK_SECONDS = 1.0
# The backend gets this long to raise an error of its own, before the process is ended.
_GRACE_SECONDS = 4.0
_NEED_NO_STORE = ("mpi", "fake")


def init_process_group(may_end_process: bool, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It stands in for torch's `init`, which a subclass of a strategy may call in a way of its own."""
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    backend = str(given.get("backend") or "the backend")
    timeout = given.get("timeout") or DEFAULT_TIMEOUT
    store = _replace_rendezvous(given, timeout)
    who = f"Rank {given['rank']}" if "rank" in given else "This rank"
    watch = _Watch(f"{who} is starting {backend}", backend, timeout, store)
    try:
        with watch.running(may_end_process):
            init(**given)
    except RuntimeError as error:
        problem = f"{who} could not start {backend}: {str(error).rstrip('. ')}. {advice_for(backend)}"
        watch.tell_others(problem)
        raise LockstepError(problem) from error


def advising(doing: str, backend: str, timeout: timedelta) -> contextlib.AbstractContextManager[None]:
    """Log our advice if the code inside takes long. A large job may take minutes to connect, so it is not stopped."""
    return _Watch(doing, backend, timeout, store=None).running(may_end_process=False)


def advice_for(backend: str) -> str:
    """What to check when a backend cannot connect."""
    if backend == "gloo":
        return "Set GLOO_SOCKET_IFNAME to an interface that joins all nodes, and check the firewall."
    return (
        "Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA, CUDA_VISIBLE_DEVICES and the firewall. NCCL_DEBUG=INFO shows what nccl "
        "tries, and NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 rules a transport out."
    )


def _replace_rendezvous(given: dict[str, Any], timeout: timedelta) -> Store | None:
    """Where torch would open a TCP store, put a fresh one into its arguments. It returns once all ranks are here."""
    if given.get("store") is not None or given.get("backend") in _NEED_NO_STORE:
        return None
    seat = Seat.of(given.get("init_method") or "env://", given.get("rank", -1), given.get("world_size", -1))
    if seat is None:
        return None
    store = fresh_store(seat, timeout)
    given.update(store=store, init_method=None, rank=seat.rank, world_size=seat.world_size)
    return store


class _Watch:
    """Speaks up while the backend connects. The ranks tell each other of errors through `store`."""

    def __init__(self, doing: str, backend: str, timeout: timedelta, store: Store | None) -> None:
        self._doing = doing
        self._advice = advice_for(backend)
        self._timeout = timeout.total_seconds()
        self._store = store
        # Why the backend will never connect.
        self._problem: str | None = None
        self._done = threading.Event()

    @contextlib.contextmanager
    def running(self, may_end_process: bool) -> Iterator[None]:
        # The store has a thread of its own, because a backend that waits in it holds its lock.
        jobs = (partial(self._keep_time, may_end_process), self._ask_store)
        threads = [threading.Thread(target=job, name="lockstep-start-up", daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join(_TICK_SECONDS)

    def tell_others(self, problem: str) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set("failure", "", problem)

    def _keep_time(self, may_end_process: bool) -> None:
        start = time.monotonic()
        next_advice = min(_ADVICE_SECONDS, self._timeout / 2)
        while self._problem is None and not self._done.wait(_TICK_SECONDS):
            waited = time.monotonic() - start
            if waited > self._timeout:
                self._problem = f"{self._doing}, and the timeout of {self._timeout:g} s ran out. {self._advice}"
            elif waited > next_advice:
                next_advice *= 2
                log.warning(
                    f"{self._doing}, and has waited {waited:.0f} s. It gives up after the timeout of "
                    f"{self._timeout:g} s. {self._advice}"
                )
        if self._done.wait(_GRACE_SECONDS):
            return
        log.error(self._problem)
        if may_end_process:  # nothing can interrupt the backend
            os._exit(1)

    def _ask_store(self) -> None:
        while self._store is not None and self._problem is None and not self._done.wait(_TICK_SECONDS):
            try:
                if self._store.check(["failure"]):
                    self._problem = self._store.get("failure").decode()
            except RuntimeError:
                self._problem = f"{self._doing}, but rank 0 or its launcher has ended. Read its log."

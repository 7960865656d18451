"""Starts torch's default process group, on a clean store and under watch.

nccl makes its connections inside `init_process_group`, before the watchdog runs. A wrong interface or a firewall can
keep it there beyond any timeout of torch's.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.health import LockstepError
from lightning_lockstep.comm.rendezvous import Seat, fresh_store
from lightning_lockstep.patches import Patches

log = logging.getLogger(__name__)

_ADVICE_SECONDS = 60.0
_TICK_SECONDS = 1.0
# The backend gets this long to raise an error of its own, before the process is ended.
_GRACE_SECONDS = 4.0

_Rendezvous = Iterator[tuple[Store, int, int]]


@contextlib.contextmanager
def starting(backend: str, timeout: timedelta, may_end_process: bool) -> Iterator[None]:
    """The code inside calls `init_process_group`. A subclass or a library may do that with arguments of its own."""
    watch = _Watch(backend, may_end_process)

    def init_under_watch(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        rank = kwargs.get("rank", os.environ.get("RANK"))
        who = "This rank" if rank is None else f"Rank {rank}"
        try:
            with watch.running(f"{who} is starting {backend}", kwargs.get("timeout") or timeout):
                init(*args, **kwargs)
        except RuntimeError as error:
            if watch.is_paused:  # the backend has not begun
                raise
            problem = f"{who} could not start {backend}: {str(error).rstrip('. ')}. {advice_for(backend)}"
            watch.tell_others(problem)
            raise LockstepError(problem) from error

    with Patches() as patches:
        patches.wrap(dist, "init_process_group", init_under_watch)
        patches.wrap(dist.distributed_c10d, "rendezvous", _meet_at_fresh_store, watch)
        yield


def advising(doing: str, backend: str, timeout: timedelta) -> contextlib.AbstractContextManager[None]:
    """Log our advice if the code inside takes long. A large job may take minutes to connect, so it is not stopped."""
    return _Watch(backend, may_end_process=False).running(doing, timeout)


def advice_for(backend: str) -> str:
    """What to check when a backend cannot connect."""
    if backend == "gloo":
        return "Set GLOO_SOCKET_IFNAME to an interface that joins all nodes, and check the firewall."
    return (
        "Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA, CUDA_VISIBLE_DEVICES and the firewall. NCCL_DEBUG=INFO shows what nccl "
        "tries, and NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 rules a transport out."
    )


def _meet_at_fresh_store(
    watch: "_Watch", rendezvous: Callable[..., _Rendezvous], url: str, rank: int, world_size: int, timeout: timedelta
) -> _Rendezvous:
    """It stands in for the `rendezvous` from which `init_process_group` gets its store."""
    seat = Seat.of(url, rank, world_size)
    if seat is None:
        return rendezvous(url, rank, world_size, timeout=timeout)
    watch.pause()  # a rank that is late is no fault of the backend's
    store = fresh_store(seat, timeout)
    watch.resume(store, timeout)
    return iter([(store, seat.rank, seat.world_size)])


class _Watch:
    """Speaks up while the backend connects."""

    def __init__(self, backend: str, may_end_process: bool) -> None:
        self._doing = ""
        self._advice = advice_for(backend)
        self._timeout = 0.0
        self._may_end_process = may_end_process
        # When the backend began to connect. None while the ranks wait for each other.
        self._since: float | None = None
        # Through it the ranks tell each other of errors.
        self._store: Store | None = None
        # Why the backend will never connect.
        self._problem: str | None = None
        self._done = threading.Event()

    @property
    def is_paused(self) -> bool:
        return self._since is None

    def pause(self) -> None:
        self._since = None

    def resume(self, store: Store, timeout: timedelta) -> None:
        """All ranks have met at `store`."""
        self._store = store
        self._timeout = timeout.total_seconds()
        self._since = time.monotonic()

    @contextlib.contextmanager
    def running(self, doing: str, timeout: timedelta) -> Iterator[None]:
        self._doing = doing
        self._timeout = timeout.total_seconds()
        self._since = time.monotonic()
        self._problem = None
        self._done.clear()
        # The store has a thread of its own, because a backend that waits in it holds its lock.
        jobs = (self._keep_time, self._ask_store)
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

    def _keep_time(self) -> None:
        next_advice = min(_ADVICE_SECONDS, self._timeout / 2)
        while self._problem is None and not self._done.wait(_TICK_SECONDS):
            since = self._since
            waited = 0 if since is None else time.monotonic() - since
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
        if self._may_end_process:  # nothing can interrupt the backend
            os._exit(1)

    def _ask_store(self) -> None:
        while self._problem is None and not self._done.wait(_TICK_SECONDS):
            try:
                if self._store is not None and self._store.check(["failure"]):
                    self._problem = self._store.get("failure").decode()
            except RuntimeError:
                self._problem = f"{self._doing}, but rank 0 or its launcher has ended. Read its log."

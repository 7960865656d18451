"""Frees a failed rank's device from collectives that will never finish.

Note [Aborts]
On a device the host runs ahead, so the optimizer's step may be queued behind a collective that a failed rank never
joins. Only an abort gets the device going again, and it has four traps:

- The aborted collective ends without its data, and what is queued behind it runs on that. It still signals its peers,
  so theirs may end in the same way. From then on, the weights are *spoiled*.
- It cannot tell a stuck device from a busy one. So the ranks compare how far they have come, through the store.
- It waits for the node's other ranks, and may never return. So it runs in threads of its own, under a deadline.
- torch's own way to abort all groups forgets them, and every library then takes this rank for a job of one. We leave
  them in place, where each use raises.
"""

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.cpu.network import abort_gloo
from lightning_lockstep.comm.ending import end_process, ending_exception
from lightning_lockstep.comm.health import Health

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 2.0
_ABORT_SECONDS = 2.0
_STORE_SECONDS = 2.0
# For a device whose collectives all ranks have begun, and which therefore only has work to do.
_BUSY_SECONDS = 60.0
# In the store, it counts the ranks that have aborted unfinished collectives.
_ABORTED = "aborted"


class Aborts:
    """One run's aborts. Any thread may call its methods."""

    def __init__(self, health: Health, store: Store, timeout: float) -> None:
        self._health = health
        self._store = store
        self._timeout = timeout
        # The accelerators on which this rank makes collectives.
        self.devices: set[torch.device] = set()
        self.has_spoiled = False
        # It is called with the failure, before anything can run on data that was not reduced.
        self.on_spoiling: Callable[[str], None] | None = None
        self._threads: dict[dist.ProcessGroup, threading.Thread] = {}
        # How many collectives had begun when the device was last found sound.
        self._sound_until = 0
        self._told: set[str] = set()
        self._lock = threading.RLock()

    @property
    def has_begun(self) -> bool:
        return bool(self._threads)

    @property
    def is_blocked(self) -> bool:
        return any(thread.is_alive() for thread in list(self._threads.values()))

    def has_aborted(self, group: dist.ProcessGroup) -> bool:
        return group in self._threads

    def free_device(self, reason: str) -> None:
        """Give the device a moment to finish its work, and abort if it does not. If that fails, end the process.

        Afterwards `has_spoiled` tells whether its data can be trusted. `reason` is why the job ends.
        """
        with self._lock:
            if self.has_spoiled or not self.devices:
                return
            begun = torch_compat.all_collectives_begun()
            self._tell_progress()
            if not (self._drains(_DRAIN_SECONDS) or (self._is_only_busy() and self._drains(_BUSY_SECONDS))):
                self._spoil(reason)
                self._abort_stuck_device()
            elif (begun == 0 or begun != self._sound_until) and self._may_have_met_an_abort():
                self._spoil(reason)
            else:
                self._sound_until = begun

    def wait_for_device(self) -> None:
        for device in list(self.devices):
            with contextlib.suppress(RuntimeError):  # the exception at hand may be the device's own
                torch.accelerator.synchronize(device)

    def wake_host(self, reason: str | None) -> None:
        """Wake the main thread from collectives that block the host. Log `reason`, which torch's error lacks."""
        backends = torch_compat.backends_of({group for group, _, _ in torch_compat.unfinished_collectives()})
        if backends and reason is not None:
            log.error(reason)
        for backend in backends:
            if isinstance(backend, dist.ProcessGroupGloo):
                abort_gloo(backend)
            elif not self.devices:
                self.abort_groups()

    def abort_groups(self) -> None:
        """Abort all of torch's process groups at once, as each may wait for another. Wait a moment at most."""
        with self._lock:
            fresh = [group for group in torch_compat.process_groups() if group not in self._threads]
            for group in fresh:
                self._threads[group] = self._start(self._abort, group)
            _join((self._threads[group] for group in fresh), _ABORT_SECONDS)

    def _abort(self, group: dist.ProcessGroup) -> None:
        try:
            group.abort()
        except RuntimeError as error:
            log.warning(f"Aborting a process group failed: {error}")

    def _drains(self, seconds: float) -> bool:
        return _join([self._start(self.wait_for_device)], seconds)

    def _tell_progress(self) -> None:
        """Count this rank in the store, under the last collective that it has begun in each group."""
        fresh = set(_progress()) - self._told
        self._told |= fresh
        self._add_in_store(dict.fromkeys(fresh, 1), wait=False)

    def _is_only_busy(self) -> bool:
        """Whether, in each of this rank's groups, all members are alive and have come equally far."""
        sizes = _progress()
        return bool(sizes) and self._add_in_store(dict.fromkeys(sizes, 0)) == sizes

    def _spoil(self, reason: str) -> None:
        self._health.fail(reason)
        self.has_spoiled = True
        if self.on_spoiling is not None:
            self.on_spoiling(self._health.failure or reason)

    def _abort_stuck_device(self) -> None:
        log.error(f"{self._health.failure} The collectives that wait on this rank's device are aborted.")
        self._add_in_store({_ABORTED: 1})  # first, so that a rank whose collective we end can find it
        self.abort_groups()
        if self._drains(_DRAIN_SECONDS):
            return
        error = ending_exception()
        if error is not None:
            traceback.print_exception(error)
        problem = "An abort has not freed this rank's device, so its process is ended."
        end_process(f"{self._health.failure} {problem}", self._timeout)

    def _may_have_met_an_abort(self) -> bool:
        """Whether another rank has aborted, or the store is too slow to say. If it has gone, so has the saving rank."""
        counts = self._add_in_store({_ABORTED: 0})
        return counts is None or counts.get(_ABORTED, 0) > 0

    def _add_in_store(self, steps: dict[str, int], wait: bool = True) -> dict[str, int] | None:
        """Add to some counts, and return them. That gives None if the store is silent, and fewer if it has gone."""
        counts = {}

        def add() -> None:
            with contextlib.suppress(RuntimeError):
                for key, step in steps.items():
                    counts[key] = self._store.add(key, step)

        return counts if _join([self._start(add)], _STORE_SECONDS if wait else 0) else None

    def _start(self, job: Callable[..., None], *args: object) -> threading.Thread:
        def run() -> None:
            for device in list(self.devices):
                with contextlib.suppress(RuntimeError):
                    torch.accelerator.set_device_index(device)  # a new thread would start up the first device
            job(*args)

        thread = threading.Thread(target=run, name="lockstep-abort", daemon=True)
        thread.start()
        return thread


def _progress() -> dict[str, int]:
    """A name for the last collective that this rank has begun in each group, with that group's size."""
    sizes = {str(group.group_name): group.size() for group in torch_compat.process_groups()}
    latest = torch_compat.latest_recorded()
    return {f"{name}/{last.number}/{last.operation}": sizes[name] for name, last in latest.items() if name in sizes}


def _join(threads: Iterable[threading.Thread], seconds: float) -> bool:
    """Whether the threads all end within `seconds`. Those that do not are left running."""
    threads = list(threads)
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)

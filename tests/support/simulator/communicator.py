"""What nccl does for one group of ranks: it runs their collectives on the device, and ends only with its peers.

The data moves by gloo, in one thread for the whole device.
"""

import collections
import functools
import os
import queue
import sys
import threading
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from tests.support.simulator.library import load

# The host waits this long for a collective before it runs ahead. Running ahead costs each kernel a rehearsal.
PATIENCE_SECONDS = 1.0
# An aborted kernel still signals its neighbours, so theirs may end too, on data that was never sent.
ABORT_REACHES_PEERS = False
_POLL_SECONDS = 0.01
_ABORTED = b"\1"

_unfinished = collections.deque()
_launching = threading.Lock()


@dataclass
class Collective:
    communicator: "Communicator"
    # It hands the data to gloo. It returns gloo's work, and a function that writes the result to the device.
    start: object
    # Its entry in the flight recorder.
    entry: dict
    has_ended: threading.Event = field(default_factory=threading.Event)
    # What gloo said about its arguments.
    error: Exception | None = None


class Communicator:
    def __init__(self, store, rank, size, timeout):
        self.timeout = timeout
        self.is_aborted = False
        # The ranks share one file. Its first byte tells of an abort, and each member holds a lock on another.
        if rank == 0:
            self._file = os.memfd_create("communicator")
            store.set("file", f"/proc/{os.getpid()}/fd/{self._file}")
        else:
            self._file = os.open(store.get("file"), os.O_RDWR)
        self._size = size
        self._node_start = 1 + size * int(os.environ.get("GROUP_RANK", 0))
        self._lock(os.F_LOCK, self._node_start + rank, 1)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.on_host = dist.ProcessGroup(store, rank, size)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self.gloo)
        self.on_host._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def launch(self, device, reads, writes, start, entry):
        """Queue a collective on the current stream. `start` gets CPU aliases of `reads` and then `writes`."""
        with _launching:
            aliases = torch.ops.sim.begin_collective(device, reads, writes)
            collective = Collective(self, functools.partial(start, aliases), entry)
            is_ahead = bool(_unfinished)
            _unfinished.append(collective)
            _device_queue().put(collective)
        if not is_ahead:
            collective.has_ended.wait(PATIENCE_SECONDS)
        if collective.error is not None:
            raise collective.error

    def destroy(self):
        while any(collective.communicator is self for collective in _unfinished.copy()):
            time.sleep(_POLL_SECONDS)
        self._leave()

    def abort(self):
        """End the unfinished collectives without their data. What is queued behind them then runs."""
        self.is_aborted = True
        os.pwrite(self._file, _ABORTED, 0)
        self._leave()

    def gives_up(self):
        return self.is_aborted or (ABORT_REACHES_PEERS and os.pread(self._file, 1, 0) == _ABORTED)

    def _leave(self):
        """Wait until the node's other ranks have left too, or have died."""
        self._lock(os.F_ULOCK, self._node_start, self._size)
        while True:
            try:
                return self._lock(os.F_TEST, self._node_start, self._size)
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL_SECONDS)

    def _lock(self, command, start, length):
        os.lseek(self._file, start, os.SEEK_SET)
        os.lockf(self._file, command, length)


@functools.cache
def _device_queue():
    collectives = queue.SimpleQueue()

    def serve():
        while True:
            collective = collectives.get()
            with torch.inference_mode():  # it may write to any tensor
                _run(collective)
            collective.start = None
            collective.entry["state"] = "completed"
            _unfinished.popleft()
            load().sim_end_collective()
            collective.has_ended.set()

    threading.Thread(target=serve, name="simulated-device", daemon=True).start()
    return collectives


def _run(collective):
    communicator = collective.communicator
    if communicator.gives_up():
        return
    try:
        work, deliver = collective.start()
    except (RuntimeError, ValueError) as error:
        collective.error = error
        print(f"A collective could not start: {error}", file=sys.stderr)
        return
    has_arrived = threading.Event()
    _waiter().put((work, has_arrived))
    deadline = time.monotonic() + communicator.timeout.total_seconds()
    while not has_arrived.wait(_POLL_SECONDS):
        if communicator.gives_up():
            _waiter.cache_clear()  # its thread stays with this work
            return
        if time.monotonic() > deadline:
            print("The backend's own watchdog ends the process: a collective has timed out.", file=sys.stderr)
            os._exit(134)
    deliver()


@functools.cache
def _waiter():
    """A thread that waits for gloo, whose waits cannot be interrupted."""
    works = queue.SimpleQueue()

    def serve():
        while True:
            work, has_arrived = works.get()
            try:
                work.wait()
            except RuntimeError:  # a kernel does not learn that its peer has gone
                continue
            has_arrived.set()

    threading.Thread(target=serve, name="simulated-link", daemon=True).start()
    return works

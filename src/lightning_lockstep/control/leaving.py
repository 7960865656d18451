"""What a rank does as it exits or destroys its process groups, after which it makes no more collective calls.

Destroying a group of nccl's waits for the node's other ranks. They may be waiting for this one, so they must hear of
its leaving first. Lightning destroys the groups as the process exits.
"""

import atexit
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable

import torch.distributed as dist

from lightning_lockstep.comm.ending import end_process, ending_exception
from lightning_lockstep.control.sync_points import Control
from lightning_lockstep.patches import Patches

# Of the latest default group.
_patches = Patches()


def watch_for_leaving(control: Control) -> None:
    """From now on, have `control` tell the others when this rank leaves. It takes the place of the one before."""
    _patches.close()
    departure = _Departure(control)
    stock: Callable[[dist.ProcessGroup], None] = dist.ProcessGroup.shutdown
    _patches.set(dist.ProcessGroup, "shutdown", lambda group: departure.shut_down(stock, group))
    atexit.register(departure.at_exit)
    _patches.callback(atexit.unregister, departure.at_exit)
    # Processes that multiprocessing started do not run atexit.
    _patches.callback(multiprocessing.util.Finalize(None, departure.at_exit, exitpriority=100).cancel)


class _Departure:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._process = os.getpid()
        self._has_left = False
        self._has_failed = False

    def at_exit(self) -> None:
        """Report the exception that ends the process, if one does, and leave."""
        if os.getpid() != self._process:  # a forked child is no rank
            return
        error = ending_exception()
        if error is not None and not self._has_left:
            self._control.report_exception(error)
        self._leave()

    def shut_down(self, stock: Callable[[dist.ProcessGroup], None], group: dist.ProcessGroup) -> None:
        """Stands in for `ProcessGroup.shutdown`. A failed rank aborts instead, which it need not wait for."""
        world = self._control.world
        is_ours = os.getpid() == self._process and not world.was_destroyed
        if is_ours and is_destroying_all_groups():
            self._leave()
            if self._has_failed and world.aborts.devices:
                world.aborts.free_device(f"Rank {world.rank} has exited.")
                world.aborts.abort_groups()
        if not world.aborts.has_aborted(group):
            stock(group)

    def _leave(self) -> None:
        if self._has_left:
            return
        self._has_left = True
        world = self._control.world
        self._has_failed = ending_exception() is not None or world.health.failure is not None
        world.leave()
        if not self._has_failed:
            world.aborts.wait_for_device()  # while the watchdog can still find a collective that nobody joins
            if world.aborts.has_spoiled:
                end_process(f"{world.health.failure}", world.timeout.total_seconds())
        self._control.stop_watchdog()
        world.end_threads()


def is_destroying_all_groups() -> bool:
    """Whether this thread is in `destroy_process_group` for the default group, which shuts all groups down.

    A program may have imported that function by name, so it cannot be wrapped.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((frame for frame in frames if frame.f_code.co_name == "destroy_process_group"), None)
    return frame is not None and frame.f_locals.get("group") in (None, dist.group.WORLD)

"""The one thread in which a process writes checkpoints. Jobs run in order, and none runs after one has failed."""

import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from lightning_lockstep.checkpoint.contents import SaveContents
from lightning_lockstep.checkpoint.participants import alone
from lightning_lockstep.checkpoint.storage.snapshot import Snapshot
from lightning_lockstep.comm import Group, World
from lightning_lockstep.comm.ending import background_saves
from lightning_lockstep.comm.health import Health
from lightning_lockstep.context import ParallelContext

log = logging.getLogger(__name__)


@dataclass
class _Job:
    path: str | None
    future: Future[None]


class BackgroundWriter:
    """Runs jobs in one thread, and owns the snapshot that they read. `error` is that of the job that failed."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        """Forget the thread and its jobs, which a forked process does not have."""
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[_Job] = []
        self._groups: weakref.WeakKeyDictionary[World, Group] = weakref.WeakKeyDictionary()
        self._snapshot = Snapshot()
        self.error: BaseException | None = None
        self._finalizer: object = None

    def group(self, foreground: Group) -> Group:
        """A group of the same ranks for the background thread, on connections of its own.

        Those outlive a failure, which must not cost a save that is under way.
        """
        if foreground.size == 1:
            return alone()
        world = ParallelContext.current().world
        if world not in self._groups:
            self._groups[world] = world.new_channel("checkpoint", range(world.size), Health("a background save"))
        return self._groups[world]

    def snapshot(self, contents: SaveContents) -> None:
        """Replace the contents' tensors by copies. It may have to wait for the save that reads the last ones."""
        self._snapshot.take(contents, self._finish)

    def reserve(self, size: int) -> None:
        """Get `size` bytes for the first snapshot, in the background."""
        self.submit(partial(self._snapshot.reserve, size))

    def shut_down(self) -> None:
        """Finish the jobs, end the thread and give back the snapshot's memory."""
        thread = self._thread
        self._thread = None
        self._snapshot = Snapshot()
        if thread is not None:
            thread.shutdown()

    def submit(self, job: Callable[[], None], path: str | None = None) -> None:
        """Run a job after those before it. `path` is what it creates."""

        def run() -> None:
            try:
                if self.error is None:
                    job()
            except BaseException as error:
                log.error(f"A checkpoint job in the background failed: {error}")
                self.error = error

        # Unlike atexit, this runs in ranks that multiprocessing started too. They forget their parent's finalizers.
        if self._finalizer is None:
            self._finalizer = multiprocessing.util.Finalize(None, self._fail_exit, exitpriority=-1)
            # By the time that Python waits for our thread, it refuses the new ones that a store's client needs.
            with contextlib.suppress(RuntimeError):  # it is exiting already
                threading._register_atexit(self._finish)  # type: ignore[attr-defined]
        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="lockstep-checkpoint")
        unfinished = [earlier for earlier in self._jobs if not earlier.future.done()]
        future = self._thread.submit(run)
        background_saves.begin(future)
        future.add_done_callback(background_saves.end)
        self._jobs = [*unfinished, _Job(path, future)]

    def is_writing(self, path: str) -> bool:
        return any(job.path == path and not job.future.done() for job in self._jobs)

    def wait(self) -> None:
        """Return when all jobs are done, or raise the error of the one that failed."""
        self._finish()
        error = self.error
        self.error = None
        if error is not None:
            raise error

    def _finish(self) -> None:
        for job in self._jobs:
            job.future.result()

    def _fail_exit(self) -> None:
        """At the end of the process, exit with 1 if a save has failed and nothing has raised its error."""
        self._finish()
        if self.error is not None:
            print(f"The last checkpoint was not saved: {self.error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exception here would leave the exit code at 0


writer = BackgroundWriter()

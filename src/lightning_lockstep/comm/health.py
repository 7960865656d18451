"""Whether the ranks can still talk, and why not."""

import threading
from collections.abc import Callable, Iterable

_MOST_NAMED = 8


class LockstepError(RuntimeError):
    """The ranks cannot go on together. The message names the ranks and the cause."""


class LinkError(Exception):
    """A transport lost a peer, or timed out on it."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Health:
    """State that all groups of a world share. The first failure stands, and wakes every thread that waits."""

    def __init__(self, call: str = "set-up") -> None:
        # The name of the call that this rank is in or was in last, for messages.
        self.call = call
        # When training began to wait for a collective. None while it does not wait.
        self.waiting_since: float | None = None
        # It goes up as this rank enters a round between the hosts, and again as it leaves.
        self.rounds = 0
        # Why the ranks cannot go on, and whether the training thread has been told.
        self.failure: str | None = None
        self.noticed = False
        # An exception has ended this rank's run, so the others may never come to its collectives.
        self.saw_exception = False
        # Words the reason for a lost link. The watchdog sets it, because it may know more.
        self.diagnose: Callable[[LinkError], str] = str
        self._aborts: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    @property
    def is_sound(self) -> bool:
        return self.failure is None and not self.saw_exception

    @property
    def is_in_check(self) -> bool:
        return self.rounds % 2 == 1

    def on_failure(self, abort: Callable[[], None]) -> None:
        """Have `fail` call `abort`, which wakes the threads that wait on one connection."""
        self._aborts.append(abort)

    def fail(self, message: str) -> None:
        """Record a failure, unless there is one already, and cut the connections."""
        with self._lock:
            self.failure = self.failure or message
            aborts, self._aborts = self._aborts, []
        for abort in aborts:
            abort()

    def error(self, message: str) -> LockstepError:
        """Fail, and return the error for the caller to raise."""
        self.fail(message)
        if in_foreground():
            self.noticed = True
        return LockstepError(self.failure)

    def link_error(self, cause: LinkError) -> LockstepError:
        return self.error(self.failure or f"{self.diagnose(cause)} This rank was in {self.call}.")

    def check(self) -> None:
        """Raise the failure, if there is one."""
        if self.failure is not None:
            raise self.error(self.failure)


def in_foreground() -> bool:
    """Whether training waits for this thread, and gets its exceptions. On a device, autograd has threads of its own."""
    return not threading.current_thread().name.startswith("lockstep-")


def name_ranks(ranks: Iterable[int]) -> str:
    """Word some ranks for a message, as "rank 1" or "ranks 0, 2". A long list is cut short."""
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:_MOST_NAMED]))
    if len(ranks) > _MOST_NAMED:
        listed += f" and {len(ranks) - _MOST_NAMED} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"

"""Whether the ranks can still talk, and why not."""

import threading
from collections.abc import Callable, Iterable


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
        self.call = call
        self.waiting_since: float | None = None
        self.rounds = 0  # it goes up as this rank enters a round between the hosts, and again as it leaves
        self.failure: str | None = None
        self.noticed = False
        self.saw_exception = False
        self.diagnose: Callable[[LinkError], str] = str
        self._aborts: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    @property
    def is_at_sync_point(self) -> bool:
        return self.rounds % 2 == 1

    def on_failure(self, abort: Callable[[], None]) -> None:
        self._aborts.append(abort)

    def fail(self, message: str) -> None:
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
        if self.failure is not None:
            raise self.error(self.failure)


def in_foreground() -> bool:
    """Whether training waits for this thread, and gets its exceptions. On a device, autograd has threads of its own."""
    return not threading.current_thread().name.startswith("lockstep-")


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 1" or "ranks 0, 2"; a long list is cut short."""
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"

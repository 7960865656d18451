"""Messages from rank 0 to each of the others, through torch's store. Unlike at a sync point, rank 0 never waits."""

import itertools
import logging
import pickle
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.health import Health, LinkError

log = logging.getLogger(__name__)

_PART_BYTES = 2**22  # the store takes 8 MiB a value
_LONGEST_PAUSE = 0.05


class Bulletin:
    """Rank 0 posts under a topic, and each other rank takes its own message whenever it is ready."""

    def __init__(self, store: Store, rank: int, health: Health, timeout: timedelta) -> None:
        self.store = store
        self._rank = rank
        self._health = health
        self._timeout = timeout
        self._topics = itertools.count()

    def new_topic(self) -> str:
        """Make a name for a series of messages. Ranks that ask in the same order get the same names."""
        return str(next(self._topics))

    def post(self, topic: str, messages: Sequence[object]) -> None:
        """Leave a message for each rank. Rank 0 calls it."""
        keys = []
        values = []
        for rank, message in enumerate(messages[1:], 1):
            data = pickle.dumps(message)
            for start in reversed(range(0, len(data) + 1, _PART_BYTES)):  # a reader waits for the first part
                keys.append(f"{topic}/{rank}/{start // _PART_BYTES}")
                values.append(data[start : start + _PART_BYTES])
        self.store.multi_set(keys, values)  # type: ignore[attr-defined]

    def take(self, topic: str, warn_after: float, what: str) -> Any:
        """Wait for this rank's message, and remove it. `what` names the message in warnings and errors."""
        self._wait_for(f"{topic}/{self._rank}/0", warn_after, what)
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _PART_BYTES:
            key = f"{topic}/{self._rank}/{len(parts)}"
            parts.append(self.store.get(key))
            self.store.delete_key(key)
        return pickle.loads(b"".join(parts))

    def discard(self, topic: str) -> None:
        """Remove a message that this rank does not need any more, if it has come."""
        if self.store.check([f"{topic}/{self._rank}/0"]):
            self.take(topic, float("inf"), "")

    def _wait_for(self, key: str, warn_after: float, what: str) -> None:
        """Poll until the store has `key`. The store's own wait would not notice a rank's failure."""
        began = time.monotonic()
        while not self.store.check([key]):
            self._health.check()
            waited = time.monotonic() - began
            if waited > self._timeout.total_seconds():
                cause = LinkError(f"The timeout ran out while waiting for {what}", timed_out=True)
                raise self._health.link_error(cause)
            if waited > warn_after:
                log.warning(f"Rank {self._rank} has waited {waited:.0f} s for {what}")
                warn_after *= 2
            time.sleep(min(waited / 4, _LONGEST_PAUSE))

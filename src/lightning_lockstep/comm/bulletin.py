"""Messages from rank 0 to each of the others, through torch's store. Unlike at a sync point, rank 0 never waits.

Note [Mail]
Rank 0 numbers its posts. Each other rank takes all of them out of the store in that order, whatever their topics: when
it waits for one, and at a sync point where it hears of new ones. So nothing stays in the store, although a rank may
stop reading a topic at any time, or never begin. It forgets such mail once a sync point has passed.
"""

import contextlib
import itertools
import logging
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError
from torch.distributed.distributed_c10d import Store

from lightning_lockstep.comm.health import Health, LinkError

log = logging.getLogger(__name__)

_PART_BYTES = 2**22  # the store takes 8 MiB a value
_LONGEST_PAUSE = 0.05
_TOPIC = struct.Struct("<3Q")


class Topic(NamedTuple):
    """Names a series of messages alike on all ranks."""

    author: int
    # How many sync points had passed when it began. A rank begins to read it before the next one, or never.
    sync_points: int
    # How many of the author's began before it since then.
    repeat: int


class Bulletin:
    """Rank 0 posts under a topic, and each other rank takes its own messages whenever it is ready. See Note [Mail]."""

    def __init__(self, store: Store, rank: int, health: Health, timeout: timedelta) -> None:
        self.store = store
        self.posted = 0  # by this rank
        self._rank = rank
        self._health = health
        self._timeout = timeout
        self._authors = itertools.count()
        self._fetched = 0
        self._mail: defaultdict[Topic, deque[bytes]] = defaultdict(deque)
        self._being_read: set[Topic] = set()
        self._lock = threading.Lock()  # a loader may be read in a thread

    def new_author(self) -> int:
        """Ranks that ask in the same order get the same numbers."""
        return next(self._authors)

    def post(self, topic: Topic, messages: Sequence[bytes]) -> None:
        """Leave a message for each rank. Rank 0 calls it."""
        with self._lock:
            keys = []
            values = []
            for rank, message in enumerate(messages[1:], 1):
                data = _TOPIC.pack(*topic) + message
                for start in reversed(range(0, len(data) + 1, _PART_BYTES)):  # a reader waits for the first part
                    keys.append(_key(rank, self.posted, start // _PART_BYTES))
                    values.append(data[start : start + _PART_BYTES])
            self.store.multi_set(keys, values)  # type: ignore[attr-defined]
            self.posted += 1

    @contextlib.contextmanager
    def reading(self, topic: Topic) -> Iterator[None]:
        """Keep the topic's messages for `take`, also past sync points."""
        self._being_read.add(topic)
        try:
            yield
        finally:
            self._being_read.discard(topic)

    def take(self, topic: Topic, warn_after: float, what: str) -> bytes:
        """Wait for the topic's next message. `what` names it in warnings and errors.

        It polls, because the store's own wait would not notice a rank's failure.
        """
        began = time.monotonic()
        while (message := self._next_message(topic)) is None:
            self._health.check()
            waited = time.monotonic() - began
            if waited > self._timeout.total_seconds():
                cause = LinkError(f"The timeout ran out while waiting for {what}", timed_out=True)
                raise self._health.link_error(cause)
            if waited > warn_after:
                log.warning(f"Rank {self._rank} has waited {waited:.0f} s for {what}")
                warn_after *= 2
            time.sleep(min(waited / 4, _LONGEST_PAUSE))
        return message

    def tidy(self, posted: int) -> None:
        """At a sync point, fetch the rest of the `posted` messages, and forget those that will never be taken."""
        if self._rank == 0 or (self._fetched >= posted and not self._mail):
            return
        with self._lock:
            with contextlib.suppress(DistError):  # the store ends with rank 0, which may have had no more to do
                while self._fetched < posted:
                    self._fetch()
            for topic in self._mail.keys() - self._being_read:
                del self._mail[topic]

    def _next_message(self, topic: Topic) -> bytes | None:
        with self._lock:
            while not self._mail[topic]:
                if not self.store.check([_key(self._rank, self._fetched, 0)]):
                    return None
                self._fetch()
            return self._mail[topic].popleft()

    def _fetch(self) -> None:
        """Move the next post from the store into this rank's mail."""
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _PART_BYTES:
            key = _key(self._rank, self._fetched, len(parts))
            parts.append(self.store.get(key))
            self.store.delete_key(key)
        data = b"".join(parts)
        self._mail[Topic(*_TOPIC.unpack_from(data))].append(data[_TOPIC.size :])
        self._fetched += 1


def _key(rank: int, post: int, part: int) -> str:
    return f"mail/{rank}/{post}/{part}"

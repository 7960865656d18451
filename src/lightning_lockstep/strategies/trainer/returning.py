"""Brings a Trainer's loaders back to the batch at which a checkpoint was saved. See Note [Replay].

A DataModule or a callback may keep the position itself, and then no batch must be dropped. We cannot ask. So we note
the first batch of each pass, and look whether the resumed pass begins with it.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lockstep.checkpoint.pieces import is_dense
from lightning_lockstep.checkpoint.state.own_values import digest
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.dealing import dealt_stream_of
from lightning_lockstep.data.position import PassSoFar, can_replay, return_to_batch, warn_of_repeated_batches
from lightning_lockstep.strategies.trainer.fit_loop import FitLoop, Tap
from lightning_lockstep.trees import search

_DEEPEST_BATCH = 6


def batch_checksum(batch: object) -> int:
    found: list[Any] = list(search(batch, (Tensor, np.ndarray, str, int, float), _DEEPEST_BATCH, in_attributes=True))
    parts = checksums(filter(is_dense, found))
    parts += [each.tobytes() for each in found if isinstance(each, np.ndarray) and not each.dtype.hasobject]
    parts += [repr(each).encode() for each in found if isinstance(each, str | int | float)]
    return zlib.crc32(b"".join(parts))


class WayBack:
    """`saved` is this rank's position, and `has_users_state` whether the checkpoint has anything of the user's own."""

    def __init__(
        self,
        trainer: Any,
        context: ParallelContext,
        loaders: Sequence[object],
        saved: dict[str, Any],
        has_users_state: bool,
    ) -> None:
        self._trainer = trainer
        self._context = context
        self._loop = FitLoop(trainer)
        self._loaders = loaders
        self._saved = saved
        self._has_users_state = has_users_state
        self._datamodule_before: bytes | None = None
        self.keeps_own_position = False
        self.has_replayed = False

    def go(self, so_far: PassSoFar, load_loader_states: Callable[[], None]) -> Tap:
        """Begin the pass, and leave the fetcher as it was at the save."""
        loop = self._loop

        def begin_pass() -> Tap:
            load_loader_states()
            if self._has_users_state and all(map(can_replay, self._loaders)):
                self._datamodule_before = self._datamodule_digest()
            loop.restart_loaders()
            self._tap = loop.tap()
            self._tap.unread.extend(loop.fetched_ahead)
            return self._tap

        device = self._trainer.strategy.root_device
        may_replay = not loop.step_fetches()
        _, replayed = return_to_batch(self._loaders, begin_pass, so_far, device, may_replay, self._is_at_beginning)
        self.has_replayed = replayed
        tap = self._tap
        unread = self._saved.get("unread", [])
        put_back = []
        if self.keeps_own_position:
            put_back = self._passed_over(unread)
        elif self._saved["loaders"]:
            put_back = unread
        elif replayed and unread and loop.fetches_ahead() and tap.peek() is not None:
            tap.unread[0] = unread[0]  # it may have been drawn from other random numbers now
        tap.unread.extendleft(reversed(put_back))
        if not replayed:
            for stream in filter(None, map(dealt_stream_of, self._loaders)):
                stream.count_from(so_far.batches + len(put_back))
        loop.fetch_ahead(tap)
        return tap

    def _is_at_beginning(self) -> bool:
        is_map_style = all(map(can_replay, self._loaders))
        if is_map_style and not (self._has_users_state and self._saved["batches"]):
            return True
        first = self._tap.peek()
        noted = self._saved["pass"].get("first")
        is_same = first is not None and batch_checksum(first[0]) == noted
        if is_map_style:
            # Unseeded augmentation changes the first batch too.
            has_moved = not is_same and self._datamodule_digest() != self._datamodule_before
            self.keeps_own_position = self._on_any_rank(has_moved and noted is not None)
            return not self.keeps_own_position
        if not self._on_any_rank(not is_same):
            return True
        if self._has_users_state:
            self.keeps_own_position = True
            return False
        if noted is not None and self._saved["batches"]:
            warn_of_repeated_batches(self._loaders[0], self._saved["batches"])
        return noted is None

    def _passed_over(self, unread: list[Any]) -> list[Any]:
        """The batches that had been read and not trained on, unless the user's position is before them."""
        first = self._tap.peek() if unread else None
        coming = None if first is None else batch_checksum(first[0])
        sums = [batch_checksum(item[0]) for item in unread]
        return unread[: sums.index(coming)] if coming in sums else unread

    def _on_any_rank(self, is_true: bool) -> bool:
        return any(self._context.control.sync("finding the place in the data", is_true))

    def _datamodule_digest(self) -> bytes | None:
        datamodule = self._trainer.datamodule
        return None if datamodule is None else digest(datamodule.state_dict())

"""Where a data loader is in its pass over the data, and how it gets back there.

Note [Replay]
An ordinary loader has no state to save. But its pass is decided by the sampler's epoch and by the random state at two
moments: when its iterator is made, which seeds the workers, and at its first batch, where a sampler shuffles. So we
record those, begin the same pass again, and drop the batches that were used. The workers' random state follows.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from warnings import warn

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_lockstep.data.order import dealt_sampler_of
from lightning_lockstep.data.randomness import keeping_random_state, random_state, set_random_state

log = logging.getLogger(__name__)


def is_stateful(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


def can_replay(loader: object) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return isinstance(loader, Sequence)


def set_epoch(loader: object, epoch: int) -> None:
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if sampler is not None and callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def skip(batches: Iterator[Any], count: int) -> None:
    log.info(f"Reading and dropping {count} batches, to get back to where the checkpoint was saved.")
    for _ in range(count):
        next(batches, None)


def warn_of_repeats(loader: object, count: int) -> None:
    warn(
        f"The checkpoint was saved after {count} batches of an epoch, and {type(loader).__name__} cannot be brought "
        f"back there: it starts from its beginning, so its first {count} batches will be replayed. Use a map-style "
        "dataset, or a loader with state_dict() and load_state_dict().",
        stacklevel=2,
    )


def warn_of_shared_state(saved_size: int, size: int) -> None:
    warn(
        f"The checkpoint has loader states for {saved_size} ranks, and there are {size} now. Every rank gets rank 0's, "
        "so some samples of this epoch may be replayed or left out.",
        stacklevel=2,
    )


def warn_of_new_random_numbers(saved_size: int, size: int) -> None:
    held = f"the random state of {saved_size} rank{'s' * (saved_size > 1)}, and there are {size} now"
    warn(
        f"The checkpoint holds {held if saved_size else 'no random state'}. Training goes on with new random numbers, "
        "so it will not equal an uninterrupted run bit for bit.",
        stacklevel=2,
    )


def warn_of_persistent_workers(loaders: Iterable[object]) -> None:
    """For a resume after a loader's first pass."""
    if any(getattr(loader, "persistent_workers", False) and not is_stateful(loader) for loader in loaders):
        warn(
            "The random state of persistent workers is not saved. If the dataset draws random numbers, they will not "
            "be those of an uninterrupted run. With persistent_workers=False they are.",
            stacklevel=2,
        )


def warn_of_other_length(saved_length: int, length: int, count: int) -> None:
    warn(
        f"The checkpoint's run had {saved_length} batches an epoch, and this run has {length}. It goes on at the same "
        f"share of the epoch, after {count} batches, so some samples may be replayed or left out.",
        stacklevel=2,
    )


def without_random_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `ResumableLoader`'s state for ranks other than its own, which must not all shuffle alike."""
    return {**state, "random": None, "current": state["current"] and {**state["current"], "random": None}}


class ResumableLoader:
    """Gives an ordinary loader a `state_dict`. See Note [Replay]."""

    def __init__(self, loader: Any, device: torch.device, on_batch: Callable[[Any], None]) -> None:
        vars(self).update(vars(loader))  # Fabric copies a loader's attributes in turn
        self._loader, self._random_device, self._on_batch = loader, device, on_batch
        self._passes = 0
        self._current: dict[str, Any] | None = None
        self._restored = self._resume = False

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # while unpickling
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        resume, self._resume = self._resume and self._current is not None, False
        if not resume:
            self._passes += 1
        if self._restored:  # Fabric counts passes from 0 again
            set_epoch(self._loader, self._passes - 1)
        if resume:
            batches = self._replay()
        else:
            # Nothing runs between making the iterator and its first batch, so one random state covers both.
            self._current = {"batches": 0, "random": self._random_state()}
            batches = iter(self._loader)
        current = self._current
        assert current is not None
        for batch in batches:
            current["batches"] += 1
            self._on_batch(batch)
            yield batch
        if self._current is current:
            self._current = None

    def state_dict(self) -> dict[str, Any]:
        current = self._current and dict(self._current)
        state = {"passes": self._passes, "current": current, "length": self._length(), "random": self._random_state()}
        return state | {"one_order": (share := dealt_sampler_of(self._loader)) is None or not share.follows_stock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes, self._current = state["passes"], state["current"] and dict(state["current"])
        self._restored = self._resume = True
        if not state.get("one_order") and (share := dealt_sampler_of(self._loader)) is not None:
            share.follow_stock()
        if self._current and state["length"] and (length := self._length()) and length != state["length"]:
            self._current["batches"] = self._current["batches"] * length // state["length"]
            warn_of_other_length(state["length"], length, self._current["batches"])
        with keeping_random_state(self._random_device):
            if getattr(self._loader, "persistent_workers", False) and self._passes > bool(self._current):
                iter(self._loader)  # only the first pass draws a seed for the workers
                warn_of_persistent_workers([self._loader])
            if state["random"] is not None:
                set_random_state(state["random"], self._random_device, [self._loader])

    def _replay(self) -> Iterator[Any]:
        assert self._current is not None
        self._current["random"] = self._current["random"] or self._random_state()
        with keeping_random_state(self._random_device):
            set_random_state(self._current["random"], self._random_device, [self._loader])
            batches: Iterator[Any] = iter(self._loader)
            if can_replay(self._loader):
                skip(batches, self._current["batches"])
            else:
                warn_of_repeats(self._loader, self._current["batches"])
                self._current["batches"] = 0
        return batches

    def _random_state(self) -> dict[str, Any]:
        return random_state(self._random_device, [self._loader])

    def _length(self) -> int | None:
        return len(self._loader) if can_replay(self._loader) else None

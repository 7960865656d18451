"""A loader with a `state_dict`, for a loop of the user's own. See Note [Replay]."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_lockstep.data.dealing import dealt_stream_of
from lightning_lockstep.data.order import dealt_sampler_of
from lightning_lockstep.data.position import (
    PassSoFar,
    at_same_fraction,
    can_replay,
    follow_lightnings_order,
    return_to_batch,
    take_up_state,
    warn_of_persistent_workers,
)
from lightning_lockstep.data.proxy import LoaderProxy, unproxied
from lightning_lockstep.data.randomness import keeping_random_state, random_state, set_random_state


class _PassCounter:
    """Knows which pass a loader is in. Checkpoints may hold a pickled loader, so the attributes keep their names."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader = loader
        self._random_device = device
        self._passes = 0
        # The pass under way: the "random" state at its start, and what a subclass adds.
        self._current: dict[str, Any] | None = None
        self._restored = False
        self._resume = False  # whether the next pass goes on with the current one

    def _begin_pass(self) -> dict[str, Any] | None:
        """Return the pass to go on with, or None if a new one begins."""
        current = self._current if self._resume else None
        self._resume = False
        if current is None:
            self._passes += 1
        if self._restored:  # Fabric counts passes from 0 again
            _set_epoch(self._loader, self._passes - 1)
        return current

    def _restore_passes(self, state: dict[str, Any]) -> None:
        self._passes = state["passes"]
        self._current = state["current"] and dict(state["current"])
        self._restored = True
        self._resume = True

    def _random_state(self) -> dict[str, Any]:
        return random_state(self._random_device, [self._loader])


class ResumableLoader(_PassCounter):
    """Stands in for an ordinary loader, and shows each batch to `on_batch`."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, on_batch: Callable[[object], None]) -> None:
        vars(self).update(vars(loader))  # Fabric copies a loader's attributes in turn
        super().__init__(loader, device)
        self._on_batch = on_batch

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # while unpickling
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        current = self._begin_pass()
        batches: Iterator[Any]
        if current is None:
            current = self._current = {"batches": 0, "random": self._random_state()}
            batches = iter(self._loader)
        else:
            batches = self._return_to(current)
        for batch in batches:
            current["batches"] += 1
            self._on_batch(batch)
            yield batch
        if self._current is current:
            self._current = None

    def state_dict(self) -> dict[str, Any]:
        sampler = dealt_sampler_of(self._loader)
        return {
            "passes": self._passes,
            "current": self._current and dict(self._current),
            "length": self._length(),
            "random": self._random_state(),
            "one_order": sampler is None or not sampler.follows_stock,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restore_passes(state)
        if not state.get("one_order"):
            follow_lightnings_order([self._loader])
        if self._current:
            self._current["batches"] = at_same_fraction(self._current["batches"], state["length"], self._length())
        finished_passes = self._passes - 1 if self._current else self._passes
        with keeping_random_state(self._random_device):
            if getattr(self._loader, "persistent_workers", False) and finished_passes:
                iter(self._loader)  # only the first pass draws a seed for the workers
                warn_of_persistent_workers([self._loader])
            if state["random"] is not None:
                set_random_state(state["random"], self._random_device, [self._loader])

    def _return_to(self, current: dict[str, Any]) -> Iterator[Any]:
        current["random"] = current["random"] or self._random_state()
        so_far = PassSoFar(current["random"], None, current["batches"])
        batches, was_replayed = return_to_batch([self._loader], self._loader.__iter__, so_far, self._random_device)
        if not was_replayed:
            current["batches"] = 0
        return batches

    def _length(self) -> int | None:
        return len(self._loader) if can_replay(self._loader) else None


class Passes(_PassCounter):
    """What a stateful loader's own state leaves out: which pass it is in, and the random state that began it."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        super().__init__(loader, device)
        self._stream = dealt_stream_of(loader)

    def begin(self) -> Iterator[Any]:
        current = self._begin_pass()
        if current is None:
            current = self._current = {"random": self._random_state()}
            yield from self._loader
        elif not current["is_drained"]:  # or the loader would begin its next pass
            current["random"] = current["random"] or self._random_state()
            so_far = PassSoFar(current["random"], None, 0)
            batches, _ = return_to_batch([self._loader], self._loader.__iter__, so_far, self._random_device)
            yield from batches
        if self._current is current:
            self._current = None

    def state_dict(self) -> dict[str, Any]:
        stream = self._stream
        current = self._current
        if current is not None and not self._resume:
            current = {**current, "is_drained": stream is not None and stream.is_drained}
        return {
            "passes": self._passes,
            "current": current,
            "random": self._random_state(),
            "is_dealt": stream is not None and stream.is_dealt,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it when the loader has its own state."""
        self._restore_passes(state)
        if self._stream is not None and state["is_dealt"]:  # the rest of a pass may be too short to tell
            self._stream.take_as_same()
        with keeping_random_state(self._random_device):
            if self._current is None or self._current["is_drained"]:
                take_up_state(self._loader)
            if state["random"] is not None:
                set_random_state(state["random"], self._random_device, [self._loader])


# By the identity of the user's loader, which may stand in a checkpoint's state in place of the one that Fabric gave.
_passes: weakref.WeakValueDictionary[int, Passes] = weakref.WeakValueDictionary()


def noting_passes(loader: Any, device: torch.device) -> LoaderProxy:
    """Return what to iterate in a stateful loader's place."""
    passes = _passes[id(unproxied(loader))] = Passes(loader, device)
    return LoaderProxy(loader, passes.begin, lambda: len(loader))


def passes_of(loader: object) -> Passes | None:
    return _passes.get(id(unproxied(loader)))


def _set_epoch(loader: object, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if sampler is not None and callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def without_random_state(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a `ResumableLoader` or of `Passes` for other ranks, which must not all shuffle alike."""
    return {**state, "random": None, "current": state["current"] and {**state["current"], "random": None}}

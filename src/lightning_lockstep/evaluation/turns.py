"""Keeps the ranks' evaluation loops together, although they have unequal numbers of batches.

Note [Idle turns]
A rank that has run out of batches takes idle turns until all have. It runs none of the user's code in them, but keeps
the loop's books and comes to its sync points, where it gets the others' logged values and serves them its shards. If it
has a spare batch (see Note [Padding]) it runs that instead when it has had no other, or when the others call a
collective.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lightning_lockstep.control import Control
from lightning_lockstep.evaluation.batches import Settled


class Turn(NamedTuple):
    batch: Any
    batch_index: int
    loader_index: int


class Idle(NamedTuple):
    """It stands in for the batch in an idle turn."""

    spare: Turn | None = None
    must_run: bool = False


class Fetcher(Protocol):
    """Goes through several loaders, one after the other. `done` says that the last batch has been fetched."""

    done: bool

    def __next__(self) -> tuple[Any, int, int]: ...


class TurnFetcher:
    """Yields a batch or an idle turn for as long as any rank has batches. `settle` gives what to run of a turn."""

    def __init__(self, control: Control, fetcher: Fetcher, settle: Callable[[Turn], tuple[Turn, Settled]]) -> None:
        self._control = control
        self._fetcher = fetcher
        self._settle = settle
        self._held: Turn | None = None
        self.loaders_run: set[int] = set()
        self.settled = Settled([])  # of the current turn
        self.has_run_spare = False
        self.done = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> Turn:
        if self._held is None:
            fetched = next(self._fetcher, None)
            self._held = None if fetched is None else Turn(*fetched)
        turn = self._held
        loader = self._agree_on_loader(turn)
        if turn is None or turn.loader_index != loader:
            self.settled = Settled([])
            return Turn(Idle(), 0, loader)
        self._held = None
        turn, self.settled = self._settle(turn)
        if self.settled.is_spare:
            return Turn(Idle(turn, must_run=loader not in self.loaders_run), 0, loader)
        self.loaders_run.add(loader)
        return turn

    def _agree_on_loader(self, turn: Turn | None) -> int:
        """The first loader of which any rank still has a batch. Without one, it ends the iteration."""
        mine = None if turn is None else (turn.loader_index, bool(self._fetcher.done))
        everyones = [theirs for theirs in self._control.sync("fetching an evaluation batch", mine) if theirs]
        if not everyones:
            raise StopIteration
        loader: int = min(index for index, _ in everyones)
        self.done = all(index == loader and is_last for index, is_last in everyones)
        return loader

"""Keeps the ranks' evaluation loops together, although they have unequal numbers of batches.

Note [Idle turns]
A rank that has run out of batches takes idle turns until all have. It runs none of the user's code in them, but keeps
the loop's books and comes to its sync points, where it gets the others' logged values and serves them its shards. If it
has a spare batch (see Note [Padding]) it runs that instead when it has had no other, or when the others call a
collective.
"""

from typing import Any, NamedTuple, Protocol

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Control
from lightning_lockstep.evaluation.padding import Unpadded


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
    """Yields a batch or an idle turn for as long as any rank has batches. `unpadded` goes by the loader's index."""

    def __init__(self, control: Control, fetcher: Fetcher, unpadded: dict[int, Unpadded]) -> None:
        self._control = control
        self._fetcher = fetcher
        self._unpadded = unpadded
        self._held: Turn | None = None
        self.loaders_run: set[int] = set()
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
            return Turn(Idle(), 0, loader)
        self._held = None
        unpadded = self._unpadded.get(loader)
        if unpadded is not None and unpadded.is_spare and unpadded.padded_batch == turn.batch_index:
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


def warn_of_padding(context: ParallelContext, padded_sets: list[int], has_run_spare: bool) -> None:
    """`padded_sets` has the number of rows of each evaluation set whose padding was counted."""
    if padded_sets:
        context.warn_once(
            "padded batch",
            f"An evaluation set of {padded_sets[0]} rows does not divide among {context.dims.batch.size} ranks, and "
            "without padding a batch would be too small, or of another size than drop_last or a CombinedLoader needs. "
            "So it is padded as in Lightning, and a few rows count twice. For exact numbers, choose a batch size of at "
            "least 3 without drop_last, or evaluate on fewer ranks; join outputs with lockstep.all_gather_uneven.",
        )
    if has_run_spare:
        context.warn_once(
            "spare batch",
            "An evaluation set has too few rows to give every rank as many batches as the code needs, so some ranks "
            "run a batch of padding, as in Lightning. self.log(sync_dist=True) and torchmetrics leave it out, but what "
            "you collect yourself has those rows twice. Join outputs with lockstep.all_gather_uneven, or use a larger "
            "batch size or fewer ranks.",
        )

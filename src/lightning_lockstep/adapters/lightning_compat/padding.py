"""Takes the padding out of an evaluation set, as far as that leaves each rank batches that Lightning could have made.

Note [Padding]
Lightning repeats rows until all ranks have equally many, and users' code relies on the shapes that this gives.
A rank has at most one such row. We drop it, and let a batch that becomes too small borrow a row from the one before.
If there is none to borrow, a batch of nothing but padding is spare: it is loaded, but runs only if the user's code
needs it, and then counts for nothing that we combine. Any other batch keeps its padding.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

# Code such as `output.squeeze()` or BatchNorm breaks on a single row.
_SAFE_ROWS = 2


class Unpadded:
    """Stands in for the batch sampler of a loader whose `sampler` Lightning has just made."""

    def __init__(self, loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> None:
        self._batches, self._sampler = loader.batch_sampler, sampler
        self.rows = len(sampler.dataset)  # type: ignore[arg-type]
        self._has_padding = sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= self.rows
        self.limit: float = float("inf")
        # The index of the batch that still has the padding, and whether it has nothing else.
        self.padded_batch: int | None = None
        self.is_spare = False
        if self._has_padding and self._batches is None:
            self.padded_batch, self.is_spare = len(sampler) - 1, True
        elif self._has_padding:
            vars(loader)["batch_sampler"] = self  # a loader refuses the assignment

    def __getattr__(self, name: str) -> Any:
        if name == "_batches":  # while unpickling
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        assert self._batches is not None
        batches = [list(batch) for batch in self._batches]
        self.padded_batch, self.is_spare = self._find_padding(batches), False
        if (index := self.padded_batch) is not None and index < self.limit:
            batch = batches[index]
            can_borrow = self._is_in_order and index > 0 and len(batches[index - 1]) > min(len(batch), _SAFE_ROWS)
            if not getattr(self._batches, "drop_last", False) and (len(batch) > _SAFE_ROWS or can_borrow):
                batches[index] = [batches[index - 1].pop()] if len(batch) <= _SAFE_ROWS else []
                batches[index] += batch[: self._place] + batch[self._place + 1 :]
                self.padded_batch = None
            else:
                self.is_spare = len(batch) == 1
        yield from batches

    @property
    def _is_in_order(self) -> bool:
        """Any other batch sampler may have reasons for which rows it puts together."""
        return type(self._batches).__module__.partition(".")[0] in ("torch", "torchdata") and isinstance(
            self._batches, BatchSampler
        )

    def _find_padding(self, batches: list[list[Any]]) -> int | None:
        if self._is_in_order:
            if sum(map(len, batches)) < len(self._sampler):  # `drop_last` has taken it
                return None
            self._place = len(batches[-1]) - 1
            return len(batches) - 1
        padding = deque(self._sampler, 1)[0]
        for index in reversed(range(len(batches))):
            if padding in batches[index]:
                self._place = batches[index].index(padding)
                return index
        return None

"""Takes the padding out of an evaluation set, as far as that leaves each rank batches that Lightning could have made.

Note [Padding]
Lightning repeats rows until all ranks have equally many, and users' code relies on the shapes that this gives.
A rank has at most one such row. We drop it, and let a batch that becomes too small borrow a row from the one before.
If there is none to borrow, a batch of nothing but padding is spare: it is loaded, but runs only if the user's code
needs it, and then counts for nothing that we combine. Any other batch keeps its padding.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.data.order import DealtBatches, DealtSampler, length_of
from lightning_lockstep.data.splitting import only_groups_in_order
from lightning_lockstep.patches import reduced_to

# Code such as `output.squeeze()` or BatchNorm breaks on a single row.
_SAFE_ROWS = 2


def is_padded(sampler: DistributedSampler[Any]) -> bool:
    """Whether the sampler repeats rows, so that they divide among the ranks."""
    rows = _rows_of(sampler)
    return rows is not None and sampler.total_size > rows


def _rows_of(sampler: DistributedSampler[Any]) -> int | None:
    return length_of(sampler.source_sampler if isinstance(sampler, DealtSampler) else sampler.dataset)


class Unpadded:
    """Finds the padding in this rank's batches, and takes it out where it can. See Note [Padding].

    For that it makes itself the loader's batch sampler. `sampler` must be the loader's, newly made and padded.
    """

    def __init__(self, loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> None:
        self._batches = loader.batch_sampler
        self._sampler = sampler
        self.rows = _rows_of(sampler) or 0
        # How many batches the loop will ask for.
        self.limit: float = float("inf")
        # Its batches are paired with those of other loaders, and must keep their size.
        self.is_paired = False
        # The index of the batch that still has the padding, and whether it has nothing else.
        self.padded_batch: int | None = None
        self.is_spare = False
        last_position = sampler.rank + (len(sampler) - 1) * sampler.num_replicas
        if last_position < self.rows:  # the padding is on other ranks
            return
        if self._batches is None or isinstance(self._batches, DealtBatches):  # the sampler deals out whole batches
            self.padded_batch = len(sampler) - 1
            self.is_spare = True
        elif only_groups_in_order(self._batches):
            vars(loader)["batch_sampler"] = self  # a loader refuses the assignment
        else:
            self.padded_batch = 0  # any batch may have it

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __reduce__(self) -> Any:
        return reduced_to(self._batches)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        assert self._batches is not None
        batches = [list(batch) for batch in self._batches]
        was_dropped = sum(map(len, batches)) < len(self._sampler)
        self.padded_batch = None if was_dropped else len(batches) - 1
        self.is_spare = False
        if self.padded_batch is not None and self.padded_batch < self.limit:
            if self._drop_padding(batches):
                self.padded_batch = None
            else:
                self.is_spare = len(batches[-1]) == 1
        yield from batches

    def _drop_padding(self, batches: list[list[Any]]) -> bool:
        """Drop the last batch's last row, and return True, unless that leaves a batch of a wrong size."""
        if self.drop_last or self.is_paired:
            return False
        last = batches[-1]
        if len(last) <= _SAFE_ROWS:
            can_borrow = len(batches) > 1 and len(batches[-2]) > len(last)
            if not can_borrow:
                return False
            last.insert(0, batches[-2].pop())
        last.pop()
        return True

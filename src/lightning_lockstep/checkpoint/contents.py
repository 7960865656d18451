"""Who writes what. Rank 0's checkpoint is the one that is saved; the other ranks add their parts of its tensors."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.checkpoint.assignment import DOING, Assignment, Offers, Parts, TensorSpec, agree_on_assignment
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import carrier_of, gather_results, together
from lightning_lockstep.checkpoint.pieces import Piece, is_dense, piece_of
from lightning_lockstep.checkpoint.stored import StoredTensor, identity, in_memory, release
from lightning_lockstep.checksums import as_bytes, checksums
from lightning_lockstep.comm import Group
from lightning_lockstep.comm.staging import broadcast_bytes
from lightning_lockstep.comm.star import Star
from lightning_lockstep.layout import Box, is_sharded
from lightning_lockstep.trees import Keys, dotted, leaves, map_leaves, plain_keys


@dataclass(eq=False)
class TensorEntry:
    """A tensor of the checkpoint. `parts` says which rank supplies which box; `local` is what this rank supplies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Parts
    local: Tensor | None

    @property
    def nbytes(self) -> int:
        return Box.whole(self.shape).numel * self.dtype.itemsize

    def read(self) -> Tensor:
        """What this rank supplies, on the CPU."""
        return self.supplied().cpu()

    def supplied(self) -> Tensor:
        """What this rank supplies, on the device where it lies."""
        assert self.local is not None
        local: Tensor = in_memory(self.local) if isinstance(self.local, StoredTensor) else self.local
        return local

    def stream(self, star: Star) -> Iterator[Tensor]:
        """Yield the whole tensor's bytes in order, on rank 0. The other ranks are in `SaveContents.send`."""

        def fetch(box: Box, rank: int) -> Tensor:
            if rank == 0:
                return as_bytes(self.read())
            data = self._buffer_for(box)
            star.receive(rank, data)
            return data

        return self._in_order(fetch)

    def all_gather(self, group: Group) -> Iterator[Tensor]:
        """Yield the whole tensor's bytes in order, on every rank. Each must run it to its end."""

        def fetch(box: Box, rank: int) -> Tensor:
            data = as_bytes(self.supplied()) if rank == group.rank else self._buffer_for(box)
            broadcast_bytes(carrier_of(group), data, rank)
            return data.cpu()

        return self._in_order(fetch)

    def _in_order(self, fetch: Callable[[Box, int], Tensor]) -> Iterator[Tensor]:
        """Yield the parts one by one if they follow each other, and otherwise put the whole together first."""
        in_order = all(box.is_one_run(self.shape) for box, _ in self.parts)
        whole = None if in_order else torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for box, rank in self.parts:
            data = fetch(box, rank)
            if whole is None:
                yield data
            else:
                box.view(whole).copy_(data.view(self.dtype).view(box.sizes))
            release(data)
        if whole is not None:
            yield as_bytes(whole)

    def _buffer_for(self, box: Box) -> Tensor:
        return torch.empty(box.numel * self.dtype.itemsize, dtype=torch.uint8, device="cpu")

    def __deepcopy__(self, memo: object) -> "TensorEntry":
        return self


@dataclass(eq=False)
class SaveContents:
    """What one save writes. `skeleton` is the checkpoint with an entry in place of each large tensor."""

    entries: list[TensorEntry]
    skeleton: Any

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def are_all_on_first(self) -> bool:
        """Whether rank 0 supplies everything."""
        return all(rank == 0 for entry in self.entries for _, rank in entry.parts)

    def send(self, star: Star) -> None:
        """Send what this rank supplies, while rank 0 streams all entries in turn."""
        for entry in self.entries:
            if entry.local is not None:
                data = as_bytes(entry.supplied())
                star.send(data)
                release(data)

    def gather(self, stream: Callable[[TensorEntry], Iterator[Tensor]]) -> Any:
        """The whole checkpoint in memory. `stream` gives each entry's bytes."""
        tensors = {}
        for entry in self.entries:
            runs = list(stream(entry))
            if runs:
                tensors[entry] = torch.cat(runs).view(entry.dtype).view(entry.shape)

        def fill(keys: Keys, leaf: object) -> object:
            if not isinstance(leaf, TensorEntry):
                return leaf
            return tensors[leaf] if leaf.parts else torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")

        return map_leaves(fill, self.skeleton)


def list_contents(checkpoint: dict[str, Any], bulk: Collection[str], group: Group, spread: bool) -> SaveContents:
    """List what a save writes, and which rank supplies each piece. Every rank of `group` calls it.

    Sharded tensors become entries, and so do the plain ones under the top-level keys in `bulk`. With `spread`, ranks
    that hold the same data divide the work. Otherwise the lowest rank supplies it.
    """
    offers, tensors = together(group, DOING, lambda: make_offers(checkpoint, bulk, group.rank == 0, spread))
    assignment = agree_on_assignment(offers, group, spread)
    specs = assignment.specs
    entries = {}
    for keys, parts in assignment.parts.items():
        local = tensors[keys] if keys in assignment.supplied_here else None
        entries[keys] = TensorEntry(specs[keys].shape, specs[keys].dtype, parts, local)
    for keys in _copies_that_differ(assignment, tensors, group):
        entry = entries[keys]
        entry.parts = [(Box.whole(entry.shape), 0)]
        entry.local = tensors[keys] if group.rank == 0 else None

    def entry_or_leaf(keys: Keys, leaf: object) -> object:
        spec = specs.get(plain_keys(keys))
        return leaf if spec is None else entries[spec.tied_to]

    return SaveContents(list(entries.values()), map_leaves(entry_or_leaf, checkpoint))


def make_offers(
    checkpoint: dict[str, Any], bulk: Collection[str], is_first: bool, spread: bool
) -> tuple[Offers, dict[Keys, Tensor]]:
    """What this rank could supply, and the tensors themselves."""
    offers = {}
    tensors = {}
    first_use: dict[object, Keys] = {}
    for keys, leaf in leaves(checkpoint):
        if isinstance(leaf, Piece):
            piece = leaf
        elif is_sharded(leaf):
            piece = piece_of(leaf)
        elif isinstance(leaf, StoredTensor) and is_first:
            piece = Piece(leaf, leaf.shape, (0,) * leaf.ndim)
        elif keys[0] in bulk and is_dense(leaf) and (is_first or spread):
            piece = piece_of(leaf)
        else:
            continue
        is_plain = not (isinstance(leaf, Piece) or is_sharded(leaf))
        name = plain_keys(keys)
        if name in offers:
            raise CheckpointError(f"Two keys of the checkpoint print alike, as {dotted(keys)}. Use strings as keys.")
        tied_to = first_use.setdefault((identity(piece.local), piece.shape), name)
        offers[name] = (TensorSpec(piece.shape, piece.local.dtype, is_plain, tied_to), piece.box)
        tensors[name] = piece.local
    return offers, tensors


def _copies_that_differ(assignment: Assignment, tensors: dict[Keys, Tensor], group: Group) -> list[Keys]:
    """The plain tensors that another rank is to supply in rank 0's place, but of which it holds other values."""
    delegated = [
        keys
        for keys, parts in assignment.parts.items()
        if assignment.specs[keys].is_plain and any(rank != 0 for _, rank in parts)
    ]
    if not delegated:
        return []

    def digests() -> dict[int, bytes]:
        mine = [number for number, keys in enumerate(delegated) if group.rank == 0 or keys in assignment.supplied_here]
        return dict(zip(mine, checksums([tensors[delegated[number]] for number in mine]), strict=True))

    wanted, *others = gather_results(group, DOING, digests)
    return [delegated[number] for theirs in others for number, digest in theirs.items() if digest != wanted[number]]

"""Who writes what. Rank 0's checkpoint is the one that is saved; the other ranks add their parts of its tensors."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.checkpoint.layout import DOING, Kind, Layout, Offers, Parts, agree_on_layout
from lightning_lockstep.checkpoint.participants import agree, together
from lightning_lockstep.checkpoint.pieces import Piece, is_dense, memory_of, piece_of
from lightning_lockstep.checkpoint.stored import StoredTensor, identity, in_memory, release
from lightning_lockstep.checksums import as_bytes, checksums
from lightning_lockstep.comm import Group
from lightning_lockstep.comm.star import Star
from lightning_lockstep.layout import Box
from lightning_lockstep.trees import Keys, leaves, map_leaves


@dataclass(eq=False)
class Entry:
    """A tensor of the checkpoint. `parts` says which rank supplies which box; `local` is what this rank supplies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Parts
    local: Tensor | None

    @property
    def nbytes(self) -> int:
        return Box.whole(self.shape).numel * self.dtype.itemsize

    def read(self) -> Tensor:
        assert self.local is not None
        local: Tensor = in_memory(self.local) if isinstance(self.local, StoredTensor) else self.local
        return local.cpu()

    def stream(self, star: Star) -> Iterator[Tensor]:
        """On rank 0, the tensor's bytes in order. The other ranks are in `Plan.send`."""

        def fetch(box: Box, rank: int) -> Tensor:
            if rank == 0:
                return as_bytes(self.read())
            star.receive(rank, memory_of(data := self._room(box)))
            return data

        return self._in_order(fetch)

    def share(self, group: Group) -> Iterator[Tensor]:
        """The same on every rank, each of which must run it to its end."""

        def fetch(box: Box, rank: int) -> Tensor:
            group.broadcast(data := as_bytes(self.read()) if rank == group.rank else self._room(box), rank)
            return data

        return self._in_order(fetch)

    def _in_order(self, fetch: Callable[[Box, int], Tensor]) -> Iterator[Tensor]:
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

    def _room(self, box: Box) -> Tensor:
        return torch.empty(box.numel * self.dtype.itemsize, dtype=torch.uint8, device="cpu")

    def __deepcopy__(self, memo: object) -> "Entry":
        return self


@dataclass(eq=False)
class Plan:
    """`skeleton` is the checkpoint with an entry in place of each large tensor."""

    entries: list[Entry]
    skeleton: Any

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def send(self, star: Star) -> None:
        """What this rank supplies, while rank 0 streams all entries in turn."""
        for entry in self.entries:
            if entry.local is not None:
                star.send(memory_of(data := as_bytes(entry.read())))
                release(data)

    def gather(self, stream: Callable[[Entry], Iterator[Tensor]]) -> Any:
        """The whole checkpoint in memory."""
        tensors = {}
        for entry in self.entries:
            if runs := list(stream(entry)):
                tensors[entry] = torch.cat(runs).view(entry.dtype).view(entry.shape)

        def fill(keys: Keys, leaf: Any) -> Any:
            if not isinstance(leaf, Entry):
                return leaf
            return tensors[leaf] if leaf.parts else torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")

        return map_leaves(fill, self.skeleton)


def make_plan(checkpoint: dict[str, Any], bulk: Collection[str], group: Group, spread: bool) -> Plan:
    """Sharded tensors become entries, and so do the plain ones under the top-level keys in `bulk`.

    With `spread`, ranks that hold the same data share the work. Otherwise the lowest rank supplies it.
    """
    offers, tensors = together(group, DOING, lambda: make_offers(checkpoint, bulk, group.rank == 0, spread))
    layout = agree_on_layout(offers, group, spread)
    entries = {}
    for keys, parts in layout.parts.items():
        local = tensors[keys] if keys in layout.supplied_here else None
        entries[keys] = Entry(layout.kinds[keys].shape, layout.kinds[keys].dtype, parts, local)
    lent = [keys for keys, parts in layout.parts.items() if layout.kinds[keys].is_plain and parts and parts[0][1]]
    for keys in _unlike_rank_0s(lent, layout, tensors, group):
        entry = entries[keys]
        entry.parts, entry.local = [(entry.parts[0][0], 0)], tensors[keys] if group.rank == 0 else None

    def hollow(keys: Keys, leaf: Any) -> Any:
        return entries[layout.kinds[keys].tied_to] if keys in layout.kinds else leaf

    return Plan(list(entries.values()), map_leaves(hollow, checkpoint))


def make_offers(
    checkpoint: dict[str, Any], bulk: Collection[str], is_first: bool, spread: bool
) -> tuple[Offers, dict[Keys, Tensor]]:
    """What this rank could supply, and the tensors themselves."""
    offers, tensors, first_use = {}, {}, dict[object, Keys]()
    for keys, leaf in leaves(checkpoint):
        if isinstance(leaf, Piece | DTensor):
            piece = leaf if isinstance(leaf, Piece) else piece_of(leaf)
        elif isinstance(leaf, StoredTensor) and is_first:
            piece = Piece(leaf, leaf.shape, (0,) * leaf.ndim)
        elif keys[0] in bulk and is_dense(leaf) and (is_first or spread):
            piece = piece_of(leaf)
        else:
            continue
        tied_to = first_use.setdefault((identity(piece.local), piece.shape), keys)
        kind = Kind(piece.shape, piece.local.dtype, not isinstance(leaf, Piece | DTensor), tied_to)
        offers[keys], tensors[keys] = (kind, piece.box), piece.local
    return offers, tensors


def _unlike_rank_0s(lent: list[Keys], layout: Layout, tensors: dict[Keys, Tensor], group: Group) -> list[Keys]:
    """Of the plain tensors that other ranks are to write in its place."""
    if not lent:
        return []

    def digests() -> dict[int, bytes]:
        mine = [number for number, keys in enumerate(lent) if group.rank == 0 or keys in layout.supplied_here]
        return dict(zip(mine, checksums([tensors[lent[number]] for number in mine]), strict=True))

    wanted, *others = agree(group, DOING, digests)
    return [lent[number] for theirs in others for number, digest in theirs.items() if digest != wanted[number]]

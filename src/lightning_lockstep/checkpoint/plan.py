"""Who writes what. Rank 0's checkpoint is the one that is saved; the other ranks add their parts of its tensors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import agree
from lightning_lockstep.checkpoint.pieces import Box, Piece, as_bytes, as_words, is_dense, piece_of, tile
from lightning_lockstep.checkpoint.stored import StoredTensor, identity, in_memory, release
from lightning_lockstep.checkpoint.tree import Keys, dotted, leaves, map_leaves
from lightning_lockstep.comm import Group


@dataclass(eq=False)
class Entry:
    """A tensor of the checkpoint. `parts` says which rank supplies which box; `local` is what this rank supplies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[tuple[Box, int]]
    local: Tensor | None

    @property
    def nbytes(self) -> int:
        return Box.whole(self.shape).numel * self.dtype.itemsize

    def read(self) -> Tensor:
        assert self.local is not None
        local: Tensor = in_memory(self.local) if isinstance(self.local, StoredTensor) else self.local
        return local.cpu()

    def __deepcopy__(self, memo: object) -> "Entry":
        return self


@dataclass(frozen=True)
class _Offer:
    shape: tuple[int, ...]
    dtype: torch.dtype
    box: Box
    fingerprint: int | None
    tied_to: Keys


@dataclass(eq=False)
class Plan:
    """`skeleton` is the checkpoint with an entry in place of each large tensor."""

    entries: list[Entry]
    skeleton: Any

    def stream(self, entry: Entry, group: Group, everywhere: bool = False) -> Iterator[Tensor]:
        """The tensor's bytes in order, on rank 0 or `everywhere`. Every rank must run it to its end."""
        receives = everywhere or group.rank == 0
        in_order = all(box.is_one_run(entry.shape) for box, _ in entry.parts)
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu") if receives and not in_order else None
        for box, rank in entry.parts:
            travels = everywhere or rank != 0
            if rank == group.rank:
                data = as_bytes(entry.read())
            else:
                data = torch.empty(box.numel * entry.dtype.itemsize if travels else 0, dtype=torch.uint8, device="cpu")
            if travels:
                group.broadcast(data, rank)
            if whole is not None:
                box.view(whole).copy_(data.view(entry.dtype).view(box.sizes))
            elif receives:
                yield data
            release(data)
        if whole is not None:
            yield as_bytes(whole)

    def gather(self, group: Group, everywhere: bool = False) -> Any:
        """The whole checkpoint in memory, on rank 0 or `everywhere`."""
        tensors = {}
        for entry in self.entries:
            if runs := list(self.stream(entry, group, everywhere)):
                tensors[entry] = torch.cat(runs).view(entry.dtype).view(entry.shape)

        def fill(keys: Keys, leaf: Any) -> Any:
            if not isinstance(leaf, Entry):
                return leaf
            return tensors[leaf] if leaf.parts else torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")

        return map_leaves(fill, self.skeleton) if everywhere or group.rank == 0 else None


def make_plan(checkpoint: dict[str, Any], bulk: Collection[str], group: Group, spread: bool) -> Plan:
    """Sharded tensors become entries, and so do the plain ones under the top-level keys in `bulk`.

    With `spread`, ranks that hold the same data share the work. Otherwise the lowest rank supplies it.
    """
    pieces: dict[Keys, Piece] = {}

    def make_offers() -> dict[Keys, _Offer]:
        offers, first_use = {}, dict[object, Keys]()
        for keys, leaf in leaves(checkpoint):
            if isinstance(leaf, Piece | DTensor):
                piece, fingerprint = leaf if isinstance(leaf, Piece) else piece_of(leaf), None
            elif isinstance(leaf, StoredTensor):
                piece, fingerprint = Piece(leaf, leaf.shape, (0,) * leaf.ndim), group.rank
            elif keys[0] in bulk and is_dense(leaf):
                # Nothing promises that plain tensors agree between ranks.
                piece = piece_of(leaf)
                fingerprint = int(as_words(leaf).sum()) if spread and group.size > 1 else group.rank
            else:
                continue
            pieces[keys] = piece
            tied_to = first_use.setdefault((identity(piece.local), piece.shape), keys)
            offers[keys] = _Offer(piece.shape, piece.local.dtype, piece.box, fingerprint, tied_to)
        return offers

    everyone = agree(group, "Collecting the checkpoint", make_offers)
    entries: dict[Keys, Entry] = {}
    load = [0] * group.size
    for keys, wanted in everyone[0].items():
        if wanted.tied_to != keys:
            continue
        holders: dict[Box, list[int]] = {}
        for rank, offers in enumerate(everyone):
            offer = offers.get(keys)
            if offer and offer.box.numel and _describes(offer, wanted):
                holders.setdefault(offer.box, []).append(rank)
        if not tile(list(holders), wanted.shape):
            raise CheckpointError(
                f"{dotted(keys)} is sharded, but not every rank put its shard into the checkpoint. "
                "Hooks that add, rename or drop sharded tensors must do so on every rank."
            )
        parts = []
        for box, ranks in sorted(holders.items()):
            rank = min(ranks, key=load.__getitem__) if spread else ranks[0]
            load[rank] += box.numel * wanted.dtype.itemsize
            parts.append((box, rank))
        local = pieces[keys].local if any(rank == group.rank for _, rank in parts) else None
        entries[keys] = Entry(wanted.shape, wanted.dtype, parts, local)

    def hollow(keys: Keys, leaf: Any) -> Any:
        return entries[everyone[0][keys].tied_to] if keys in everyone[0] else leaf

    return Plan(list(entries.values()), map_leaves(hollow, checkpoint))


def _describes(offer: _Offer, wanted: _Offer) -> bool:
    return (offer.shape, offer.dtype, offer.fingerprint) == (wanted.shape, wanted.dtype, wanted.fingerprint)

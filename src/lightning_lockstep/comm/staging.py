"""Collectives on bytes that need not lie on the group's device. They pass through it in rounds of a bounded size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm.group import Group

# The most that one round takes of the device's memory.
ROUND_BYTES = 16 << 20


def gather_bytes(group: Group, mine: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Return every rank's bytes, on the device of `mine`. `sizes` has their numbers."""
    everyones = [mine if rank == group.rank else mine.new_empty(size) for rank, size in enumerate(sizes)]
    senders = [rank for rank, size in enumerate(sizes) if size]
    if len(senders) == 1:
        broadcast_bytes(group, everyones[senders[0]], senders[0])
        return everyones
    longest = max(sizes)
    step = max(ROUND_BYTES // group.size, 1)
    for start in range(0, longest, step):
        table = torch.empty((group.size, min(step, longest - start)), dtype=torch.uint8, device=group.device)
        own = mine[start : start + step]
        table[group.rank, : len(own)].copy_(own)
        group.all_gather(table, table[group.rank])
        for rank, row in enumerate(table.to(mine.device)):
            if rank != group.rank and sizes[rank] > start:
                part = everyones[rank][start : start + step]
                part.copy_(row[: len(part)])
    return everyones


def broadcast_bytes(group: Group, data: Tensor, source: int) -> None:
    """Overwrite `data` with that of the rank at the position `source`. Each rank's may lie on any device."""
    for part in rounds_of(data):
        if group.rank == source:
            group.broadcast(part.to(group.device), source)
        elif part.device == group.device:
            group.broadcast(part, source)
        else:
            room = torch.empty_like(part, device=group.device)
            group.broadcast(room, source)
            part.copy_(room)


def rounds_of(data: Tensor) -> Sequence[Tensor]:
    """Cut bytes into views that fit one round. None is empty."""
    return data.split(ROUND_BYTES) if len(data) else ()

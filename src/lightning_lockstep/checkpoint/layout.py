"""Which rank supplies which part of each tensor. Rank 0 works it out, and all keep it until their tensors change."""

import hashlib
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import on_first
from lightning_lockstep.checkpoint.pieces import tile
from lightning_lockstep.comm import Group
from lightning_lockstep.layout import Box
from lightning_lockstep.trees import Keys, dotted

Parts = Sequence[tuple[Box, int]]
"""Boxes, each with the rank that supplies it. Tensors that are laid out alike share one such object."""

DOING = "Collecting the checkpoint"
_KEPT_LAYOUTS = 4


class Kind(NamedTuple):
    """Nothing promises that the ranks' copies of a plain tensor agree. A tied one goes by its first use."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_plain: bool
    tied_to: Keys


Offers = Mapping[Keys, tuple[Kind, Box]]


class Layout(NamedTuple):
    """`kinds` has all of rank 0's tensors, and `parts` those that are not tied to another."""

    kinds: dict[Keys, Kind]
    parts: dict[Keys, Parts]
    supplied_here: set[Keys]


# By the digest of this rank's offers: that of all ranks' offers, and the layout for them.
_kept: dict[bytes, tuple[bytes, Layout]] = {}


def agree_on_layout(offers: Offers, group: Group, spread: bool) -> Layout:
    """With `spread`, ranks that hold the same box take turns. Otherwise the lowest supplies it."""
    own = hashlib.sha256(pickle.dumps((offers, spread, group.rank))).digest()
    kept_for, layout = _kept.pop(own, (b"", None))
    everyones = group.gather_objects((own, kept_for))
    digest = hashlib.sha256(b"".join(theirs for theirs, _ in everyones)).digest()
    if layout is None or any(theirs != digest for _, theirs in everyones):
        kinds = on_first(group, DOING, lambda: {keys: kind for keys, (kind, _) in offers.items()})
        answers = group.gather_objects(boxes_held(kinds, offers))
        parts = on_first(group, DOING, lambda: _assign(kinds, answers, spread))
        distinct = {id(each): each for each in parts.values()}
        mine = {number for number, each in distinct.items() if any(rank == group.rank for _, rank in each)}
        layout = Layout(kinds, parts, {keys for keys, each in parts.items() if id(each) in mine})
    _kept[own] = digest, layout
    if len(_kept) > _KEPT_LAYOUTS:
        del _kept[next(iter(_kept))]
    return layout


def boxes_held(kinds: Mapping[Keys, Kind], offers: Offers) -> bytes:
    """A rank's distinct boxes, and the number of the one that it holds of each tensor. Only rank 0 unpacks it."""
    numbers: dict[Box | None, int] = {None: 0}
    held = []
    for keys, wanted in kinds.items():
        kind, box = offers.get(keys, (None, None))
        fits = kind is not None and box is not None and kind[:3] == wanted[:3] and box.numel > 0
        held.append(numbers.setdefault(box if fits else None, len(numbers)))
    return pickle.dumps((list(numbers), held))


def _assign(kinds: Mapping[Keys, Kind], answers: Sequence[bytes], spread: bool) -> dict[Keys, Parts]:
    boxes, held = zip(*map(pickle.loads, answers), strict=True)
    choices: dict[object, list[Parts]] = {}
    parts, load = {}, Counter[tuple[int, int]]()
    for (keys, kind), column in zip(kinds.items(), zip(*held, strict=True), strict=True):
        if kind.tied_to != keys:
            continue
        if (alike := (kind.shape, column)) not in choices:
            choices[alike] = _choices(keys, kind, [own[number] for own, number in zip(boxes, column, strict=True)])
        options = choices[alike] if spread else choices[alike][:1]
        turn = min(((len(options), index) for index in range(len(options))), key=load.__getitem__)
        load[turn] += Box.whole(kind.shape).numel * kind.dtype.itemsize
        parts[keys] = options[turn[1]]
    return parts


def _choices(keys: Keys, kind: Kind, boxes: Sequence[Box | None]) -> list[Parts]:
    """One for each replica."""
    holders = defaultdict(list)
    for rank, box in enumerate(boxes):
        if box is not None:
            holders[box].append(rank)
    if not tile(list(holders), kind.shape):
        raise CheckpointError(
            f"{dotted(keys)} is sharded, but not every rank put its shard into the checkpoint. "
            "Hooks that add, rename or drop sharded tensors must do so on every rank."
        )
    ordered, replicas = sorted(holders.items()), max(map(len, holders.values()), default=1)
    return [[(box, ranks[turn % len(ranks)]) for box, ranks in ordered] for turn in range(replicas)]

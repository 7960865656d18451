"""Assigns each part of each tensor to the rank that supplies it.

Rank 0 works that out, and all ranks keep the result until their tensors change.
"""

import hashlib
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import on_first
from lightning_lockstep.checkpoint.pieces import tile
from lightning_lockstep.comm import Group, messages
from lightning_lockstep.layout import Box
from lightning_lockstep.trees import Keys, dotted

Parts = Sequence[tuple[Box, int]]
"""Boxes, each with the rank that supplies it. Tensors that are laid out alike have the same object."""

DOING = "Collecting the checkpoint"
_KEPT_ASSIGNMENTS = 4


class TensorSpec(NamedTuple):
    """What a checkpoint needs to know of a whole tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # It is not sharded. Nothing promises that the ranks' copies of such a tensor agree.
    is_plain: bool
    # Where the checkpoint first has this very tensor. Those are its own keys, unless it is tied.
    tied_to: Keys

    def matches(self, other: "TensorSpec") -> bool:
        return self.shape == other.shape and self.dtype == other.dtype and self.is_plain == other.is_plain


Offers = Mapping[Keys, tuple[TensorSpec, Box]]
"""The tensors that one rank could supply, each with the box that it holds."""


class Assignment(NamedTuple):
    """`specs` has all of rank 0's tensors, and `parts` those that are not tied to another."""

    specs: dict[Keys, TensorSpec]
    parts: dict[Keys, Parts]
    supplied_here: set[Keys]


class _KeptAssignment(NamedTuple):
    # Of all ranks' offers.
    digest: bytes
    assignment: Assignment | None


class _Digests(NamedTuple):
    """What a rank tells the others: the digest of its offers, and that for which it has kept an assignment."""

    own: bytes
    kept_for: bytes


# By the digest of this rank's offers, from the one that was used longest ago.
_kept: dict[bytes, _KeptAssignment] = {}


def agree_on_assignment(offers: Offers, group: Group, spread: bool) -> Assignment:
    """Decide who supplies what. Every rank of `group` calls it.

    With `spread`, ranks that hold the same box take turns. Otherwise the lowest supplies it.
    """
    own = hashlib.sha256(pickle.dumps((offers, spread, group.rank))).digest()
    kept_for, assignment = _kept.pop(own, _KeptAssignment(b"", None))
    everyones: list[_Digests] = group.gather_objects(_Digests(own, kept_for))
    digest = hashlib.sha256(b"".join(theirs.own for theirs in everyones)).digest()
    if assignment is None or any(theirs.kept_for != digest for theirs in everyones):
        assignment = _new_assignment(offers, group, spread)
    _kept[own] = _KeptAssignment(digest, assignment)
    if len(_kept) > _KEPT_ASSIGNMENTS:
        del _kept[next(iter(_kept))]
    return assignment


def _new_assignment(offers: Offers, group: Group, spread: bool) -> Assignment:
    specs = on_first(group, DOING, lambda: {keys: spec for keys, (spec, _) in offers.items()})
    answers = group.gather_objects(boxes_held(specs, offers))
    parts = on_first(group, DOING, lambda: _assign(specs, answers, spread))
    distinct = {id(each): each for each in parts.values()}
    mine = {number for number, each in distinct.items() if any(rank == group.rank for _, rank in each)}
    return Assignment(specs, parts, {keys for keys, each in parts.items() if id(each) in mine})


class _HeldBoxes(NamedTuple):
    """A rank's distinct boxes, and for each of rank 0's tensors the number of the one that it holds."""

    boxes: list[Box | None]
    numbers: list[int]


def boxes_held(specs: Mapping[Keys, TensorSpec], offers: Offers) -> bytes:
    """Say which box this rank holds of each of rank 0's tensors. It is encoded, so that only rank 0 unpacks it."""
    numbers: dict[Box | None, int] = {None: 0}
    held = []
    for keys, wanted in specs.items():
        spec, box = offers.get(keys, (None, None))
        fits = spec is not None and box is not None and spec.matches(wanted) and box.numel > 0
        held.append(numbers.setdefault(box if fits else None, len(numbers)))
    return messages.dumps(_HeldBoxes(list(numbers), held))


def _assign(specs: Mapping[Keys, TensorSpec], answers: Sequence[bytes], spread: bool) -> dict[Keys, Parts]:
    """Give each tensor to the replica that has the fewest bytes so far. `answers` are the ranks' `boxes_held`."""
    ranks: list[_HeldBoxes] = [messages.loads(answer) for answer in answers]
    numbers_by_tensor = zip(*(rank.numbers for rank in ranks), strict=True)
    known_choices: dict[object, list[Parts]] = {}
    # The bytes so far, by the number of replicas and by the replica.
    loads: defaultdict[int, Counter[int]] = defaultdict(Counter)
    parts = {}
    for (keys, spec), numbers in zip(specs.items(), numbers_by_tensor, strict=True):
        if spec.tied_to != keys:
            continue
        alike = (spec.shape, numbers)
        if alike not in known_choices:
            boxes = [rank.boxes[number] for rank, number in zip(ranks, numbers, strict=True)]
            known_choices[alike] = _choices(keys, spec, boxes)
        choices = known_choices[alike] if spread else known_choices[alike][:1]
        load = loads[len(choices)]
        replica = min(range(len(choices)), key=load.__getitem__)
        load[replica] += Box.whole(spec.shape).numel * spec.dtype.itemsize
        parts[keys] = choices[replica]
    return parts


def _choices(keys: Keys, spec: TensorSpec, boxes: Sequence[Box | None]) -> list[Parts]:
    """The ways to supply a tensor, one for each replica. `boxes` has what each rank holds of it."""
    holders = defaultdict(list)
    for rank, box in enumerate(boxes):
        if box is not None:
            holders[box].append(rank)
    if not tile(list(holders), spec.shape):
        raise CheckpointError(
            f"{dotted(keys)} is sharded, but not every rank put its shard into the checkpoint. "
            "Hooks that add, rename or drop sharded tensors must do so on every rank."
        )
    ordered = sorted(holders.items())
    replicas = max(map(len, holders.values()), default=1)
    return [[(box, ranks[turn % len(ranks)]) for box, ranks in ordered] for turn in range(replicas)]

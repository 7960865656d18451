"""The terms of a loss, and the factor that makes each count on this rank as it does on one device.

Note [Terms]
A loss is read as a sum of terms, each of which reduces many items to one number. The ranks' gradients are averaged, so
a term's factor is:

    a mean            its count over the ranks' mean count, which gives every item the same weight
    a bare sum        the number of ranks
    anything else     this rank's samples over the ranks' mean number of samples

The ranks match their terms by name. Where the user's own factors differ between the ranks and give every item the same
weight already, the factor is 1.
"""

import enum
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.numerics.graph import Edge, Node

# A tensor stays on its device, and the host never reads it.
Number = Tensor | float

# The keys of a rank's entries. Marked terms are numbered from 1, and the others' keys are hashes above those.
_ROWS_KEY = 0
_FIRST_HASH = 2**16
_NO_KEY = 2.0**40
_SAME = 1e-6
# A correction by hand may have been rounded to 16 bits.
_CORRECTED = 1e-2


class Kind(enum.IntEnum):
    ABSENT = 0
    MEAN = enum.auto()
    SUM = enum.auto()
    PER_SAMPLE = enum.auto()  # a mean over the samples, or what we must take for one
    MARKED = enum.auto()  # by `weighted`
    WHOLE = enum.auto()  # it is the whole batch's already
    SUSPECT = enum.auto()  # we cannot see into it, and the batch has targets that are ignored


@dataclass
class Term:
    name: str
    kind: Number  # a `Kind`
    # The outputs of its reductions, whose gradients get the factor.
    outputs: list[Edge]
    # What it is divided by, and the product of its other factors.
    count: Number = 1
    scale: Number = 1
    # Nodes whose gradients are NaN if this rank has no items.
    fragile: list[Node] = field(default_factory=list)


class Entry(NamedTuple):
    """What the other ranks are told of a term."""

    key: float
    kind: Number
    size: Number
    scale: Number


_PADDING = Entry(_NO_KEY, Kind.ABSENT, 0, 0)


def keys_of(terms: Sequence[Term]) -> list[int]:
    """Terms of one name are told apart by their order."""
    seen: Counter[str] = Counter()
    keys = []
    for term in terms:
        seen[term.name] += 1
        number = seen[term.name]
        keys.append(number if term.kind is Kind.MARKED else _FIRST_HASH + zlib.crc32(f"{term.name}{number}".encode()))
    return keys


def entries_of(terms: Sequence[Term], rows: int | None) -> list[Entry]:
    """The rank's number of samples, or -1 if it is unknown, and then its terms by rising keys."""
    entries = [Entry(_ROWS_KEY, Kind.ABSENT, -1 if rows is None else rows, 0)]
    if rows != 0:
        of_terms = (Entry(key, t.kind, t.count, t.scale) for key, t in zip(keys_of(terms), terms, strict=True))
        entries += sorted(of_terms, key=lambda entry: entry.key)
    return entries


def padded(entries: Sequence[Sequence[Number]], length: int) -> list[Sequence[Number]]:
    return [*entries, *[_PADDING] * (length - len(entries))]


def as_tensor(rows: Sequence[Sequence[Number]], device: torch.device) -> Tensor:
    """Put a table of numbers and one-element tensors on the device, without waiting for it."""
    on_host = [[0 if isinstance(cell, Tensor) else cell for cell in row] for row in rows]
    table = torch.tensor(on_host, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    for index, row in enumerate(rows):
        for column, cell in enumerate(row):
            if isinstance(cell, Tensor):
                table[index, column].copy_(cell.reshape(()), non_blocking=not table.is_cpu)
    return table


class Factors(NamedTuple):
    """See Note [Terms]. Each has a row for every rank, or one value for all, and a column for every term asked for."""

    of_terms: Tensor
    of_samples: Tensor  # a single column
    totals: Tensor
    is_present: Tensor
    has_bad_count: Tensor
    has_unequal_targets: Tensor


def factors_of(table: Tensor, keys: Sequence[int], shares: int) -> Factors:
    """`table` has every rank's padded entries. `shares` is the number of parts that a batch is divided into."""
    ranks = len(table)
    rows = table[:, 0, 2:3]
    rows = torch.where((rows < 0).any(), rows != 0, rows)
    by_rows = rows * ranks / rows.sum().clamp(min=1)

    kind, count, scale = _columns(table, keys)
    is_present = kind != Kind.ABSENT
    is_marked = (kind == Kind.MARKED).any(0)
    # A sum whose factor differs between the ranks has been multiplied by one over its count.
    may_be_sum = (kind == Kind.SUM).any(0) & _alike(count, count > 0, _SAME)
    is_sum = may_be_sum & _alike(scale, is_present, _SAME)
    count = torch.where(may_be_sum & ~is_sum, count / scale.abs(), count)
    scale = scale.masked_fill(may_be_sum, 1)
    is_bad = ~(count.isfinite() & (count >= 0))
    count = count.masked_fill(is_bad, 0)
    has_items = count > 0
    totals = count.sum(0)
    has_one_scale = _alike(scale, is_present, _SAME)
    is_corrected = ~has_one_scale & _alike(scale / count, has_items, _CORRECTED)
    is_unexplained = ~has_one_scale & ~is_corrected

    # A rank that lacks a term has no items for it, unless it has another loss altogether.
    has_related_loss = is_present.any(1) | (table[:, 1:, 1] == Kind.ABSENT).all(1)
    is_over_all = has_related_loss.all() & ~is_unexplained.any()
    share = torch.where(is_over_all | is_marked, ranks, (by_rows * is_present).sum(0))
    as_mean = torch.where(has_items, share * count / totals, 0)

    is_per_sample = ((kind == Kind.PER_SAMPLE) | ~is_present).all(0)
    factors = torch.where(is_per_sample | is_unexplained, by_rows, as_mean)
    factors = torch.where(is_corrected, has_items, factors)
    factors = torch.where(is_sum, shares, factors)
    factors = torch.where(is_marked, as_mean, factors)
    factors = torch.where(kind == Kind.WHOLE, 1, factors)

    is_suspect = (kind == Kind.SUSPECT).any(0) & has_one_scale
    return Factors(
        of_terms=factors * is_present,
        of_samples=by_rows,
        totals=totals,
        is_present=is_present.any(0),
        has_bad_count=(is_bad & is_marked).any(),
        has_unequal_targets=(is_suspect & ~_alike(count / by_rows, is_present, _SAME)).any(),
    )


def _columns(table: Tensor, keys: Sequence[int]) -> tuple[Tensor, ...]:
    """Every rank's kind, count and scale for each key. They are zero where a rank lacks the key."""
    ranks, length, width = table.shape
    wanted = as_tensor([keys], table.device).expand(ranks, -1).contiguous()
    places = torch.searchsorted(table[:, :, 0].contiguous(), wanted).clamp(max=length - 1)
    found = table.gather(1, places.unsqueeze(2).expand(-1, -1, width))
    return found[:, :, 1:].masked_fill((found[:, :, 0] != wanted).unsqueeze(2), 0).unbind(2)


def _alike(values: Tensor, counts: Tensor, tolerance: float) -> Tensor:
    """For each column, whether the values that count are of one size on all ranks."""
    values = values.abs()
    largest = values.masked_fill(~counts, 0).amax(0)
    smallest = values.masked_fill(~counts, torch.inf).amin(0)
    return largest <= smallest * (1 + tolerance)

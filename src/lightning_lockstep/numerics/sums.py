"""Decides whether a sum over items is a mean or a bare sum, by what it is divided and multiplied by."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_lockstep.numerics import constants, items
from lightning_lockstep.numerics.graph import Edge, inputs, operation, shape
from lightning_lockstep.numerics.terms import Kind, Number, Term

T = TypeVar("T")

_MOST_VERDICTS = 1024


@dataclass
class Sum(Term):
    """A sum over items. All that it is divided by goes into its count."""

    items: list[Edge] = field(default_factory=list)
    divisions: int = 0
    # One of the divisors is known to grow with the batch.
    has_count: bool = False
    # The user has multiplied it by the number of ranks.
    is_corrected: bool = False


class Sums:
    """Judges one run's sums. It remembers what full batches showed, for a short one whose sizes say too little."""

    def __init__(self, shares: int) -> None:
        self._shares = shares
        self._most_rows = 0
        self._verdicts: dict[object, Any] = {}
        self._had_odd_divisors: set[tuple[str, int]] = set()
        self._had_counts_as_factors: set[str] = set()
        # Of the current batch.
        self._rows: int | None = None
        self._sizes: set[int] = set()

    def begin(self, rows: int | None, sizes: set[int]) -> None:
        """`rows` is this rank's number of samples, and `sizes` are the lengths of the batch's tensors."""
        self._rows = rows
        self._sizes = sizes
        self._most_rows = max(self._most_rows, rows or 0)

    def verdict(self, question: object, decide: Callable[[], T]) -> T:
        """In a short batch, answer as in a full one. Small sizes match a constant too easily."""
        is_short = (self._rows or 0) < self._most_rows
        verdict: T = self._verdicts[question] if is_short and question in self._verdicts else decide()
        if not is_short:
            if len(self._verdicts) > _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[question] = verdict
        return verdict

    def divisor_in(self, factor: Number, terms: list[Term]) -> float | None:
        """One over the factor, if it seems to come from a count of the bare sums among the terms."""
        if isinstance(factor, Tensor) or not any(map(is_bare, terms)):
            return None
        return self.verdict(("Mul", factor), lambda: self._as_divisor(factor, terms))

    def _as_divisor(self, factor: float, terms: list[Term]) -> float | None:
        """A factor that is new in a short batch is from a count if the full batches had such a one."""
        names = {term.name for term in terms}
        if (self._rows or 0) < self._most_rows and names & self._had_counts_as_factors:
            return 1 / abs(factor)
        sizes = {size for term in terms if type(term) is Sum for size in _sizes(term.items)}
        divisor = constants.as_divisor(factor, sizes | self._sizes, self._rows or 1, self._shares)
        if divisor is not None:
            self._had_counts_as_factors |= names
        return divisor

    def multiply(self, total: Sum, factor: Number) -> None:
        if not isinstance(factor, Tensor):
            total.is_corrected |= constants.is_correction(factor, self._shares)
        elif not total.has_count:
            factor = _unless_count(total, factor)
        total.scale = total.scale * factor

    def divide(self, total: Sum, divisor: Number) -> Sum:
        """A tensor is taken for a count, and a number if the batch's sizes or a mask explain it."""
        if not total.has_count:
            counted = sum(map(items.number_counted, total.items))
            question = (total.name, total.divisions, divisor)
            if isinstance(divisor, Tensor):
                total.kind = Kind.MEAN
            elif self.verdict(question, lambda: self._is_a_count(divisor, total)):
                total.kind = Kind.PER_SAMPLE if divisor == self._rows else Kind.MEAN
            elif isinstance(counted, Tensor):
                total.kind = torch.where(counted == divisor, int(Kind.MEAN), total.kind)
            total.has_count = total.kind is Kind.MEAN or total.kind is Kind.PER_SAMPLE
            total.count = total.count * ((divisor != 1) | (counted != 0))  # `clamp(min=1)` hides a count of zero
        total.divisions += 1
        total.count = total.count * divisor
        return total

    def _is_a_count(self, divisor: float, total: Sum) -> bool:
        """A count from `item()` may be round by chance, so one that has been odd before stays a count."""
        place = (total.name, total.divisions)
        if self._rows is None or place in self._had_odd_divisors:
            return True
        if not constants.is_constant_divisor(divisor, _sizes(total.items) | self._sizes, self._rows):
            if not constants.is_constant_divisor(divisor, (), 1) and divisor % self._rows:
                self._had_odd_divisors.add(place)
            return True
        return False

    def finish(self, term: Term) -> list[Term]:
        """Decide about a sum that no count has divided."""
        if type(term) is not Sum or term.has_count:
            return [term]
        if term.is_corrected:
            return [Term(term.name, Kind.WHOLE, term.outputs)]
        if any(items.are_of_all_ranks(edge, self._rows) for edge in term.items):
            return []
        is_of_samples = any(items.grow_with_the_batch(edge, self._rows, _is_a_loss(term)) for edge in term.items)
        if not is_of_samples and not isinstance(term.kind, Tensor):  # unless another rank finds that it is
            term.kind = Kind.PER_SAMPLE
            return [term]
        weights = items.mask_of(term.items[0]) if len(term.items) == 1 else None
        if weights is not None and weights.is_floating_point() and weights.shape[:1] == shape(term.items[0])[:1]:
            is_normalised = self.verdict((term.name, weights.ndim), lambda: _add_up_to_one(weights))
            term.kind = torch.where(is_normalised, int(Kind.MEAN), term.kind)
            term.count = torch.where(is_normalised, weights.count_nonzero().double(), term.count)
        return [term]


def _unless_count(total: Sum, factor: Tensor) -> Tensor:
    """If a sum's factor is one over its number of items, make that its count and return 1. Otherwise return it."""
    counted = sum(map(items.number_counted, total.items))
    is_count = ((factor * counted - 1).abs() < 1e-3) | factor.isinf()
    total.kind = torch.where(is_count, int(Kind.MEAN), total.kind)
    total.count = total.count * torch.where(is_count, counted, 1)
    return torch.where(is_count, 1, factor)


def with_chunks_joined(terms: list[Term], divisor: Number) -> list[Term]:
    """Sums that share a count are one term, because the ranks may have cut their items into other numbers."""
    groups: dict[object, list[Any]] = {}
    for term in terms:
        is_chunk = type(term) is Sum and not term.divisions and (isinstance(divisor, Tensor) or _is_a_loss(term))
        groups.setdefault(term.name if is_chunk else id(term), []).append(term)
    return [group[0] if len(group) == 1 else _joined(group) for group in groups.values()]


def _sizes(summed: list[Edge]) -> set[int]:
    """The products of the first dimensions of what is summed. For one of torch's losses, that is its input."""
    shapes = [shape(edge if shape(edge) or not inputs(edge[0]) else inputs(edge[0])[0]) for edge in summed]
    return {size for sizes in shapes for size in itertools.accumulate(sizes, operator.mul)}


def is_bare(term: Term) -> bool:
    return type(term) is Sum and not term.has_count


def _add_up_to_one(weights: Tensor) -> Tensor:
    return ((weights.sum(dtype=torch.float32) - 1).abs() < 1e-2) & (weights.count_nonzero() > 1)


def _joined(sums: list[Sum]) -> Sum:
    joined = Sum(sums[0].name, Kind.SUM, [], is_corrected=all(each.is_corrected for each in sums))
    for each in sums:
        joined.outputs += each.outputs
        joined.items += each.items
        joined.fragile += each.fragile
    return joined


def _is_a_loss(total: Sum) -> bool:
    """Whether it is one of torch's losses with `reduction="sum"`."""
    return operation(total.outputs[0][0]) not in ("Sum", "Nansum", "Pow", "LinalgVectorNorm")

"""Computes a logged value again for the whole batch.

Note [Formulas]
A logged value is a formula over reductions, such as `exp(cross_entropy(...))` or `correct.sum() / mask.sum()`. The mean
of the ranks' values is another number, and NaN if a rank has nothing to count. So the ranks combine the reductions,
and each evaluates its formula on the results. Evaluation makes no autograd graph, and a graph lacks the values, so a
`TorchFunctionMode` writes the formulas down.
"""

import enum
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

DIVISIONS = {"div", "true_divide"}

_ROUNDING = 0.03  # of a few operations in bf16


class Way(enum.Enum):
    """How the ranks' values of a leaf are combined."""

    MEAN = enum.auto()
    SUM = enum.auto()  # over the samples
    # A sum that may not be over the samples, or a number that is divided by. It is averaged, which keeps ratios.
    OTHER = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


@dataclass(frozen=True, eq=False)
class Leaf:
    way: Way
    value: Tensor | float
    # A mean's number of items. It is computed only if the mean is logged.
    count: Callable[[], Tensor | float] = lambda: 1


@dataclass(frozen=True, eq=False)
class Formula:
    """`function` of arguments, each of which is a formula, a leaf or a constant."""

    name: str
    function: Callable[..., Any]
    arguments: Sequence[object]
    keywords: dict[str, object]
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], *arguments: object, **keywords: object) -> "Formula":
        leaves: list[Leaf] = []
        for argument in (*arguments, *keywords.values()):
            leaves += [argument] if isinstance(argument, Leaf) else getattr(argument, "leaves", ())
        return cls(name, function, arguments, keywords, tuple(leaves))

    @property
    def signature(self) -> int:
        """The same on the ranks whose leaves go together."""
        return zlib.crc32(bytes(leaf.way in (Way.SUM, Way.OTHER) for leaf in self.leaves))

    @property
    def divides(self) -> bool:
        """Whether it has a ratio of two of its parts."""
        parts = [part for part in (*self.arguments, *self.keywords.values()) if isinstance(part, Formula)]
        return (self.name in DIVISIONS and len(parts) > 1) or any(part.divides for part in parts)

    def evaluate(self, values: dict[Leaf, Tensor]) -> Tensor:
        def value_of(argument: object) -> object:
            if isinstance(argument, Leaf):
                return values[argument].clone()  # the function may work in place
            return argument.evaluate(values) if isinstance(argument, Formula) else argument

        keywords = {name: value_of(argument) for name, argument in self.keywords.items()}
        result: Tensor = self.function(*map(value_of, self.arguments), **keywords)
        return result


def _is_a_count(leaf: Leaf) -> bool:
    return isinstance(leaf.value, Tensor) and not leaf.value.is_floating_point()


def cells_of(formula: Formula | None, width: int) -> list[Tensor | float]:
    """What a rank sends of a formula: its signature, and `width` leaves' values and counts."""
    cells: list[Tensor | float] = [-1]
    if formula is not None:
        cells = [formula.signature, *(cell for leaf in formula.leaves for cell in (leaf.value, leaf.count()))]
    return cells + [0] * (1 + 2 * width - len(cells))


def of_whole_batch(formula: Formula, logged: Tensor, everyones: Tensor, own: Tensor) -> Tensor:
    """Evaluate the formula on all ranks' `cells_of`, of which `own` are this rank's.

    The `logged` value stays if the formula does not give it, because something that we did not see has changed a
    number, as an all-reduce does.
    """
    leaves = formula.leaves
    has_formula = everyones[:, :1] == formula.signature
    cells = everyones[:, 1 : 1 + 2 * len(leaves)]
    values = cells[:, 0::2]
    counts = cells[:, 1::2] * has_formula
    sums = values.masked_fill(~has_formula, 0).sum(0)
    over_ranks = sums / has_formula.sum()
    totals = counts.sum(0)
    means = torch.where(totals > 0, (values * counts).masked_fill(counts == 0, 0).sum(0) / totals, over_ranks)
    own_values = own[1 : 1 + 2 * len(leaves) : 2]

    ways = {leaf.way for leaf in leaves}
    combined = {Way.MEAN: means, Way.OTHER: over_ranks, Way.SUM: over_ranks}
    if Way.SUM in ways and Way.OTHER not in ways:
        # A weight may have as many rows as the batch. Its sum is a float that is the same on all ranks.
        are_of_samples = ((values != own_values) & has_formula).any(0) | any(map(_is_a_count, leaves))
        if formula.divides:  # both sides of a ratio must be combined alike
            are_of_samples = are_of_samples.any()
        combined[Way.SUM] = torch.where(are_of_samples, sums, over_ranks)
    if Way.MAX in ways or Way.MIN in ways:
        combined[Way.MAX] = values.masked_fill(~has_formula, -math.inf).amax(0)
        combined[Way.MIN] = values.masked_fill(~has_formula, math.inf).amin(0)

    whole = formula.evaluate({leaf: combined[leaf.way][index] for index, leaf in enumerate(leaves)})
    again = formula.evaluate(dict(zip(leaves, own_values, strict=True))).double()
    logged = logged.to(again, non_blocking=not again.is_cpu)
    is_current = again.isclose(logged, rtol=_ROUNDING, atol=_ROUNDING / 100, equal_nan=True)
    return torch.where(is_current, whole, logged)

"""Reads the terms of a loss from autograd's graph. See Note [Terms].

The walk goes back from the loss through arithmetic on single numbers, and ends at the reductions. It reads no value
from a device.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.numerics import items
from lightning_lockstep.numerics.graph import (
    NEUTRAL,
    Edge,
    Node,
    constant_operand,
    inputs,
    operation,
    past_neutral,
    reduced_dims,
    shape,
    size,
)
from lightning_lockstep.numerics.sums import Sum, Sums, is_bare, with_chunks_joined
from lightning_lockstep.numerics.terms import Kind, Number, Term

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's `reduction`
_DEEPEST = 100
_MOST_TERMS = 1024
# How many operations may lie between a sum and a division or a mean that belongs to it.
_INSIDE_A_SUM = 8

_ADDITIVE = NEUTRAL | {"Add", "Sub", "Rsub", "Neg", "Stack", "Cat", "Where", "NanToNum"}
_ADDITIVE |= {"Clamp", "ClampMin", "ClampMax"}  # they guard against outliers
_NOT_LINEAR = {"Mul", "Div", "Reciprocal", "Pow", "Sqrt", "Rsqrt", "Exp", "Log", "Log2", "Log10", "Log1P", "Abs"}
_NOT_LINEAR |= {"Relu", "Maximum", "Minimum", "Sigmoid", "Tanh", "Softplus"}
_ARITHMETIC = NEUTRAL | {"Sum", "Mean", "Add", "Neg", "Mul", "Div", "Reciprocal", "Pow", "Sqrt", "Log"}
_COUPLING = frozenset(("LinalgVectorNorm", "Norm", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp"))


@dataclass
class Opaque(Term):
    """One number from an operation that we cannot see into, such as a fused or a compiled loss."""


@dataclass
class Coupled(Term):
    """It is no sum of a part for each sample, so no factor could make it one device's."""


class LossReader:
    """Reads one run's losses. `shares` is the number of parts that a batch is divided into."""

    def __init__(self, shares: int) -> None:
        self._sums = Sums(shares)
        # Of the loss that is being read.
        self._rows: int | None = None
        self._is_thorough = False
        self._seen: set[Edge] = set()

    def read(self, loss: Tensor, rows: int | None, sizes: set[int], is_thorough: bool) -> list[Term]:
        """`rows` is this rank's number of samples, and `sizes` are the lengths of the batch's tensors.

        `is_thorough` looks further for terms that are `Coupled`.
        """
        if loss.grad_fn is None:
            return []
        self._rows = rows
        self._sums.begin(rows, sizes)
        self._is_thorough = is_thorough
        try:
            terms = self._terms((loss.grad_fn, loss.output_nr), 0)
        finally:
            self._seen = set()
        marked = sorted((term for term in terms if term.kind is Kind.MARKED), key=lambda t: t.outputs[0][0].number)
        others = [term for term in terms if term.kind is not Kind.MARKED]
        return [*marked, *(finished for term in others[:_MOST_TERMS] for finished in self._sums.finish(term))]

    def _terms(self, start: Edge, depth: int) -> list[Term]:
        """The terms of a number, or of a stack of numbers. Additions make a loop, because they may be thousands."""
        terms: list[Term] = []
        waiting = [start]
        while waiting:
            edge = waiting.pop()
            if edge in self._seen:
                continue
            self._seen.add(edge)
            node, output = edge
            name = operation(node)
            if name == "_DDPSink":
                waiting.append(node.next_functions[output])
            elif name in _ADDITIVE:
                waiting += reversed(inputs(node))
            elif depth < _DEEPEST:
                terms += self._terms_of_operation(name, edge, depth + 1)
        return terms

    def _terms_of_operation(self, name: str, edge: Edge, depth: int) -> list[Term]:
        node = edge[0]
        if name == "_Weighted":
            return [Term(name, Kind.MARKED, [edge], node.count, fragile=_arithmetic_before(node))]
        if name == "_WholeBatch":
            return [Term(name, Kind.WHOLE, [edge])]
        if name in ("Sum", "Nansum", "Mean"):
            return self._reduction(name, edge, depth)
        reduction = torch_compat.saved(node, "reduction")
        if reduction in (_MEAN, _SUM):
            return self._torchs_loss(name, edge, reduction)
        if name in ("Mul", "Div"):
            constant = constant_operand(node)
            if constant is not None:
                return self._scaled(name, self._terms(inputs(node)[0], depth), constant)
        if name == "Pow" and _is_squared_norm(edge):
            return self._sum(name, edge, inputs(inputs(node)[0][0])[0])
        if name == "LinalgVectorNorm" and torch_compat.saved(node, "ord") == 1:
            return self._sum(name, edge, inputs(node)[0])
        if name in _NOT_LINEAR:
            return self._not_linear(name, edge, depth)
        if not items.come_from_samples(edge):
            return []
        if name in _COUPLING:
            return self._coupled(name, edge, inputs(node)[0])
        return [Opaque(name, Kind.PER_SAMPLE, [edge])]

    # Reductions.

    def _reduction(self, name: str, edge: Edge, depth: int) -> list[Term]:
        [source] = inputs(edge[0])
        if _holds_terms(source):
            terms = self._terms(source, depth)
            if any(type(term) is not Opaque or is_custom(term) for term in terms):
                is_divided = name == "Mean" and shape(source) != ()
                return self._divided(terms, size(source)) if is_divided else terms
        return self._mean(name, edge, source, size(source)) if name == "Mean" else self._sum(name, edge, source)

    def _torchs_loss(self, name: str, edge: Edge, reduction: int) -> list[Term]:
        node = edge[0]
        source = inputs(node)[0]
        if reduction == _SUM:
            return self._sum(name, edge, source)
        if name in ("NllLoss", "NllLoss2D"):
            if self._is_thorough and items.compare_samples(source, self._rows):
                return [Coupled(name, Kind.PER_SAMPLE, [edge])]
            return [Term(_named(name, source), Kind.MEAN, [edge], torch_compat.saved(node, "total_weight"))]
        return self._mean(name, edge, source, size(source))

    def _mean(self, name: str, edge: Edge, source: Edge, count: int) -> list[Term]:
        if not items.come_from_samples(source):
            return []
        if self._is_thorough and items.dependence_on_batch(source, self._rows) is items.Dependence.COUPLED:
            return [Coupled(name, Kind.PER_SAMPLE, [edge])]
        counted = count * items.share_that_counts(source)
        fragile = [past_neutral(source)[0]] if isinstance(counted, Tensor) else []
        return [Term(_named(name, source), Kind.MEAN, [edge], counted, fragile=fragile)]

    def _sum(self, name: str, edge: Edge, source: Edge) -> list[Term]:
        """Read a sum, and the divisions and means that were made before it."""
        if not items.come_from_samples(source):
            return []
        total = Sum(name, Kind.SUM, [edge])
        steps: list[tuple[str, Number]] = []
        for _ in range(_INSIDE_A_SUM if name in ("Sum", "Nansum") else 0):
            node = past_neutral(source)[0]
            step = operation(node)
            constant = constant_operand(node) if step in ("Mul", "Div") and not _is_recomputed(node) else None
            if step == "Mean" and self._is_over_samples(node):
                return self._mean(name, edge, inputs(node)[0], size(inputs(node)[0]))
            if constant is not None and _is_one_number(constant):
                steps.append((step, constant))
                total.fragile.append(node)
            elif step not in ("Neg", "Sum", "Mean"):
                break
            source = inputs(node)[0]
        dependence = items.dependence_on_batch(source, self._rows)
        if dependence is not items.Dependence.NONE:
            return [(Coupled if dependence is items.Dependence.COUPLED else Term)(name, Kind.PER_SAMPLE, [edge])]
        total.name = _named(name, source)
        total.items = [edge if name.startswith("NllLoss") else source]
        terms: list[Term] = [total]
        for step, constant in reversed(steps):
            terms = self._scaled(step, terms, constant)
        return terms

    def _is_over_samples(self, mean: Node) -> bool:
        """Whether a mean takes away the batch's dimension. That is the first, unless only another has its size."""
        sizes = shape(inputs(mean)[0])
        dims = reduced_dims(mean)
        if self._rows and sizes and (sizes[0] % self._rows or sizes[0] > self._rows == 1):
            return 0 in dims or any(sizes[dim] == self._rows for dim in dims)
        return 0 in dims

    def _coupled(self, name: str, edge: Edge, source: Edge) -> list[Term]:
        kind = Opaque if items.are_of_all_ranks(source, self._rows) else Coupled
        return [kind(name, Kind.PER_SAMPLE, [edge])]

    # Arithmetic.

    def _scaled(self, name: str, terms: list[Term], constant: Number) -> list[Term]:
        if not _is_one_number(constant):  # a weight for each term of a stack
            return terms
        if isinstance(constant, Tensor):
            constant = constant.reshape(()).double()
        elif constant == 0 and name == "Mul":  # it only keeps parameters in the graph
            return []
        if name == "Div":
            return self._divided(terms, constant)
        divisor = self._sums.divisor_in(constant, terms)
        if divisor is not None:
            return self._divided(terms, divisor)
        for term in terms:
            if type(term) is Sum:
                self._sums.multiply(term, constant)
            else:
                term.scale = term.scale * constant
        return terms

    def _divided(self, terms: list[Term], divisor: Number) -> list[Term]:
        if not isinstance(divisor, Tensor) and self._are_of_single_samples(terms, divisor):
            return [Term("samples", Kind.PER_SAMPLE, [], count=divisor)]
        divided = []
        for term in with_chunks_joined(terms, divisor):
            if type(term) is Opaque and not isinstance(divisor, Tensor) and divisor == self._rows != 1:
                term = Term(term.name, Kind.PER_SAMPLE, term.outputs)  # it is a sum over the samples
            divided.append(self._sums.divide(term, divisor) if type(term) is Sum else _divided_term(term, divisor))
        return divided

    def _are_of_single_samples(self, terms: list[Term], divisor: float) -> bool:
        """Whether a loop has made terms for each sample, and their mean is being taken."""
        rows = self._rows
        if not rows or divisor != rows or not terms or len(terms) % rows:
            return False
        if any(term.kind is Kind.MARKED or term.kind is Kind.WHOLE for term in terms):
            return False
        if all(map(is_bare, terms)):
            return False
        names = frozenset(term.name for term in terms)

        def decide() -> bool:
            is_repeated = len(names) * rows <= len(terms) and rows > 2
            return is_repeated or all(items.are_of_one_sample(edge) for term in terms for edge in term.outputs)

        return self._sums.verdict(names, decide)

    def _not_linear(self, name: str, edge: Edge, depth: int) -> list[Term]:
        node = edge[0]
        parts = [self._terms(source, depth) for source in inputs(node)]
        terms = list(itertools.chain(*parts))
        is_linear = len(parts) == 2 and (not parts[1] if name == "Div" else name == "Mul" and not all(parts))
        if is_linear:  # the other factor is learned, as the weight of a task may be
            for term in terms:
                term.fragile.append(node)
            if len(terms) == 1 and terms[0].kind is not Kind.MARKED:
                terms[0].outputs = [edge]  # so that its gradient is weighed too
            return terms
        marked = [term for term in terms if term.kind is Kind.MARKED]
        if marked or not terms:
            return marked
        if all(type(term) is Opaque or term.kind is Kind.WHOLE for term in terms):
            return [Opaque(name, Kind.PER_SAMPLE, [edge])]
        return self._coupled(name, edge, edge)


def _divided_term(term: Term, divisor: Number) -> Term:
    if isinstance(divisor, Tensor) and type(term) is Opaque:  # a fused sum
        return Term(term.name, Kind.MEAN, term.outputs, divisor, term.scale, term.fragile)
    if isinstance(divisor, Tensor) and term.name.startswith("Mean") and _is_masked(term):  # by `mask.mean()`
        term.count = term.count * divisor
    elif isinstance(divisor, Tensor) or divisor:
        term.scale = term.scale / divisor
    return term


def _is_masked(mean: Term) -> bool:
    return items.mask_of(inputs(mean.outputs[0][0])[0]) is not None


def _holds_terms(edge: Edge) -> bool:
    """Whether a tensor is one number or a stack of such, and not an entry for each item."""
    for _ in range(_INSIDE_A_SUM):
        node = edge[0]
        if shape(edge) == ():
            return True
        name = operation(node)
        if not inputs(node) or not (name in NEUTRAL or name in ("Stack", "Cat", "Mul", "Div", "Add", "Neg")):
            return False
        earlier = inputs(node)[0]
        if name not in ("Stack", "Cat") and size(earlier) != size(edge):
            return False
        edge = earlier
    return False


def _arithmetic_before(node: Node) -> list[Node]:
    """The last operations of a mean, whatever their order, as in `(errors * mask / count).sum()`."""
    found: list[Node] = []
    layer = [node]
    for _ in range(_INSIDE_A_SUM):
        earlier = dict.fromkeys(source for node in layer for source, _ in inputs(node))
        layer = [node for node in earlier if operation(node) in _ARITHMETIC]
        found += layer
    return found


def _named(name: str, source: Edge) -> str:
    """What the ranks match a term by. One over selected items is the likeliest to be missing on some."""
    if name in ("Sum", "Nansum", "Mean"):
        name += f" of {operation(past_neutral(source)[0])}"
    return f"{name}, selected" if items.are_selected(source) else name


def is_custom(term: Term) -> bool:
    """Whether it comes from an autograd function that is written in Python, as fused and compiled ones are."""
    return type(term) is Opaque and isinstance(term.outputs[0][0], torch.autograd.function.BackwardCFunction)


def _is_one_number(constant: Number) -> bool:
    return not isinstance(constant, Tensor) or (constant.numel() == 1 and type(constant) is Tensor)


def _is_recomputed(node: Node) -> bool:
    return torch_compat.is_recomputed(node, "self") or torch_compat.is_recomputed(node, "other")


def _is_squared_norm(power: Edge) -> bool:
    norm = inputs(power[0])[0][0]
    is_euclidean = operation(norm) == "LinalgVectorNorm" and torch_compat.saved(norm, "ord") == 2
    return is_euclidean and torch_compat.saved(power[0], "exponent") == 2

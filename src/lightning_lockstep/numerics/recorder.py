"""Records how a step computes single numbers. See Note [Formulas]."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.logits.deferred import DeferredLogits
from lightning_lockstep.numerics import constants
from lightning_lockstep.numerics.formulas import DIVISIONS, Formula, Leaf, Way
from lightning_lockstep.patches import Patches

_MOST_LEAVES = 64
_SAME = {"detach", "clone", "contiguous", "float", "double", "to", "cpu", "type", "type_as", "squeeze"}
_ARITHMETIC = {"add", "sub", "rsub", "neg", "mul", "div", "rdiv", "true_divide", "reciprocal", "abs", "nan_to_num"}
_ARITHMETIC |= {"pow", "rpow", "square", "sqrt", "exp", "log", "log2", "log10", "log1p"}
_ARITHMETIC |= {"clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"}
_ARITHMETIC |= {"where", "gt", "ge", "lt", "le", "eq", "ne"}
_LOSSES = frozenset(
    name
    for name, function in vars(functional).items()
    if inspect.isfunction(function) and name[0] != "_" and "reduction" in inspect.signature(function).parameters
)


_REDUCTIONS = {"mean": Way.MEAN, "nanmean": Way.MEAN, "sum": Way.SUM, "nansum": Way.SUM, "count_nonzero": Way.SUM}
_REDUCTIONS |= {"max": Way.MAX, "min": Way.MIN}
_MEANS = (torch.mean, Tensor.mean)
_QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__}
_NORMALISING = {*_MEANS, *_QUOTIENTS, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_WATCHED = {*_SAME, *_ARITHMETIC, *_LOSSES, *_REDUCTIONS, "stack", "item", "tensor"}


class Recorder(TorchFunctionMode):
    """Records a run's steps, one at a time. See Note [Formulas]."""

    def __init__(self, module: nn.Module, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._weights_shapes = {parameter.shape for parameter in module.parameters() if parameter.ndim > 1}
        self._encoders = [layer for layer in module.modules() if isinstance(layer, nn.TransformerEncoder)]
        # Each divisor that has been another number than the batch's samples, with the kind of formula that it divided.
        self._constants: set[tuple[float, str, int]] = set()
        # The rest is of the current step.
        self._rows = 1
        # By the id of a tensor or a float, which is kept so that no other gets that id.
        self._formulas: dict[int, tuple[object, Formula]] = {}
        # Tensors whose sum is a mean over the samples, by their ids, each with its count.
        self._partial_means: dict[int, tuple[Tensor, Tensor | int]] = {}

    def formula_of(self, value: object) -> Formula | None:
        return self._formulas.get(id(value), (None, None))[1]

    @contextlib.contextmanager
    def recording(self, rows: int) -> Iterator[None]:
        """Record a step of `rows` samples.

        Under any mode, a TransformerEncoder would leave its fast path, which gives other values for padding.
        """
        self._rows = rows
        with Patches() as patches:
            patches.callback(self._formulas.clear)
            patches.callback(self._partial_means.clear)
            for encoder in self._encoders:
                if not encoder.training:
                    patches.wrap(encoder, "forward", self._unrecorded)
            with self:
                yield

    def _unrecorded(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with contextlib.nullcontext() if torch.compiler.is_compiling() else torch_compat.without_mode(self):
            return forward(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        is_small = type(result) is float or (type(result) is Tensor and (not result.ndim or func is torch.stack))
        if is_small and args:
            name = getattr(func, "__name__", "").strip("_")
            formula = self._formula(name, func, args, kwargs, result) if name in _WATCHED else None
            if formula is not None and len(formula.leaves) <= _MOST_LEAVES:
                self._formulas[id(result)] = (result, formula)
            elif not name.startswith("get"):  # it may have been changed in place
                self._formulas.pop(id(result), None)
        elif func in _NORMALISING and args:
            count = self._count_of(func, args, kwargs)
            if count is not None:
                self._partial_means[id(result)] = (result, count)
        return result

    def _count_of(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | int | None:
        """The count, if items are being averaged over the samples or divided by it, or are multiplied by such."""
        if func in _MEANS:
            return self._rows if _takes_first_dim(*args[1:2], **kwargs) else None
        for operand in args:
            if id(operand) in self._partial_means:
                return self._partial_means[id(operand)][1]
        is_by_a_count = func in _QUOTIENTS and (self.formula_of(args[-1]) is not None or _equals(args[-1], self._rows))
        return args[-1] if is_by_a_count else None

    def _formula(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Formula | None:
        first = self.formula_of(args[0])
        if name in _SAME or name in ("item", "tensor"):
            return first
        if name == "stack":
            formulas = list(map(self.formula_of, args[0]))
            if not all(formulas) or result.ndim != 1:
                return None
            stack = Formula.of(name, lambda *terms: torch.stack(terms), *formulas)
            return None if self._is_mean_of_samples(stack, len(formulas)) else stack
        if name in _ARITHMETIC:
            return self._arithmetic(name, func, args, kwargs)
        if first is not None and name in _REDUCTIONS and len(args) == 1:
            return Formula.of(name, func, first)
        if type(args[0]) not in (Tensor, DeferredLogits) or (not args[0].ndim and name in _REDUCTIONS):
            return None
        value = result.detach().clone()
        leaf = _of_loss(name, args, kwargs, value) if name in _LOSSES else self._of_reduction(name, args[0], value)
        return None if leaf is None else Formula.of(name, lambda value: value, leaf)

    def _of_reduction(self, name: str, items: Tensor, value: Tensor) -> Leaf:
        way = _REDUCTIONS[name]
        if name == "nanmean":
            counted = (~items.isnan()).sum()
            return Leaf(way, value, lambda: counted)
        if way is Way.SUM and id(items) in self._partial_means:
            _, count = self._partial_means[id(items)]
            return Leaf(Way.MEAN, value, lambda: count)
        may_be_of_a_weight = items.shape in self._weights_shapes and not items.is_floating_point()
        if way is Way.SUM and (len(items) != self._rows or may_be_of_a_weight):
            way = Way.OTHER
        number = items.numel()
        return Leaf(way, value, lambda: number)

    def _arithmetic(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Formula | None:
        operands = [*args, *kwargs.values()]
        formulas = list(map(self.formula_of, operands))
        if not any(formulas) or "out" in kwargs:
            return None
        if name == "mul" and formulas[0] is not None and _has_sums(formulas[0]) and self._is_from_a_count(operands[1]):
            return Formula.of("div", torch.div, formulas[0], Leaf(Way.OTHER, 1 / operands[1]))
        numerator = formulas[0] if name in DIVISIONS and len(args) == 2 else None
        recorded: list[object] = []
        for place, (operand, formula) in enumerate(zip(operands, formulas, strict=True)):
            if formula is not None:
                recorded.append(formula)
            elif isinstance(operand, Tensor):
                if operand.dtype == torch.bool or type(operand) is not Tensor or operand.ndim:
                    return None
                recorded.append(Leaf(Way.OTHER, operand.detach().clone()))
            elif numerator is not None and place == 1:
                if self._is_mean_of_samples(numerator, operand):
                    return None
                recorded.append(Leaf(Way.OTHER, operand) if _has_sums(numerator) else operand)
            else:
                recorded.append(operand)
        return Formula.of(name, func, *recorded[: len(args)], **dict(zip(kwargs, recorded[len(args) :], strict=True)))

    def _is_from_a_count(self, factor: object) -> bool:
        if not isinstance(factor, int | float):
            return False
        is_correction = constants.is_correction(factor, self._ranks)
        return is_correction or constants.as_divisor(factor, (), self._rows, self._ranks) is not None

    def _is_mean_of_samples(self, numerator: Formula, divisor: float) -> bool:
        """Whether a loop may have made a number for each sample. The mean over the ranks' samples is then right."""
        leaves = len(numerator.leaves)
        division = (divisor, numerator.name, leaves)
        if divisor != self._rows and divisor in range(leaves + 1):  # a short last batch may have just so many samples
            self._constants.add(division)
        return divisor == self._rows and leaves >= max(divisor, 2) and division not in self._constants


def _equals(operand: object, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def _takes_first_dim(dim: int | Sequence[int] = (), **others: object) -> bool:
    return 0 in (dim if isinstance(dim, Sequence) else [dim])


def _has_sums(formula: Formula) -> bool:
    return any(leaf.way in (Way.SUM, Way.OTHER) for leaf in formula.leaves)


def _of_loss(name: str, args: Sequence[Any], kwargs: dict[str, Any], value: Tensor) -> Leaf | None:
    """`torch.nn.functional` passes a mode all but a loss's tensors by name."""
    reduction = kwargs.get("reduction")
    if reduction == "sum":
        return Leaf(Way.SUM, value)
    if reduction not in ("mean", "batchmean"):
        return None
    if name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point():
        targets, weights, ignored = args[1], kwargs.get("weight"), kwargs.get("ignore_index", -100)
        return Leaf(Way.MEAN, value, lambda: _targets(targets, weights, ignored))
    inputs = args[0]
    number = inputs.numel()
    if reduction == "batchmean":
        number = len(inputs)
    elif name == "ctc_loss":  # its inputs have the time first
        number //= len(inputs)
    return Leaf(Way.MEAN, value, lambda: number)


def _targets(targets: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    counts = targets != ignored
    return counts.sum() if weights is None else (weights[targets * counts] * counts).sum()

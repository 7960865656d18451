"""Weighs each rank's mean loss by its number of items, so that the gradient is one process's.

Before a backward pass the ranks sum their counts, on the device, and each scales its gradient by its weight: its
count over the ranks' mean count. `weighted` also weighs the accumulated batches: see Note [Running mean].
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.graph import Node, arithmetic_before, last_operation, parameters_before
from lightning_lockstep.numerics.windows import Windows
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.model import ShardedModel

# The form of a loss is one of these two, or its number of `weighted` terms. The ranks go by the highest of theirs.
PLAIN = -1  # we do not know what it is a mean of
TARGET_MEAN = 0  # it is a cross-entropy's own mean over its targets

_CALL = "the start of the backward pass, where losses are weighed"
_ADVICE = (
    "The ranks sum a loss's counts before each backward pass, so they must make equally many, under no-sync too. "
    "Safeguards(weigh_losses=False) switches that off for a plain cross-entropy."
)
# How many operations are searched for a division by zero beyond those on a few numbers, and which of them lead further.
_PAST_THE_SUM = 3
_LEAD_ON = ("Sum", "Mean", "Mul", "Div", "Neg")
_MAKE_NANS = ("Div", "Mul", "Pow", "Sqrt", "Reciprocal", "LogBackward")
_TINY = 1e-300
_term_numbers = itertools.count()
# The nodes of `weighted` whose graphs are alive. Without any, no loss is searched for them.
_living_terms: "weakref.WeakSet[Node]" = weakref.WeakSet()


@torch_compat.never_compiled
def weighted(loss: Tensor, count: Tensor | float) -> Tensor:
    """Mark `loss` as a mean over `count` items. Return the result from `training_step`, or give it to `backward`.

    The step's gradient is then the mean over the items of all ranks and of all accumulated batches, so do not divide
    by their number. With a count of zero, `loss` may be NaN. Outside our strategies this returns `loss` as it is.
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("weighted takes a loss that is one number: the mean over `count` items.")
    is_valid_count = count.numel() == 1 if isinstance(count, Tensor) else count >= 0
    if not is_valid_count:
        raise ValueError(f"weighted takes as count one number that is not negative, such as mask.sum(), not {count!r}.")
    context = ParallelContext.existing()
    if context is None or not context.control.is_in_run or not (loss.requires_grad and torch.is_grad_enabled()):
        return loss
    if isinstance(count, Tensor) and count.device == loss.device:
        count = count.detach().reshape(()).double()
    else:
        count = torch.full((), float(count), dtype=torch.float64, device=loss.device)
    term: Tensor = _Term.apply(loss, count)
    return term


class _Term(torch.autograd.Function):
    """Marks a mean in the graph. Its node has the `count`, and gets a `factor` before the backward pass."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, count: Tensor) -> Tensor:
        ctx.count = count
        ctx.factor = None
        ctx.number = next(_term_numbers)
        _living_terms.add(ctx)
        return torch.where(count > 0, loss, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.factor is None:
            warnings.warn(
                "lockstep.weighted has no effect on this backward pass. Return its result, or a sum of such terms, "
                "from training_step, or give it to manual_backward or fabric.backward.",
                stacklevel=1,
            )
            return gradient, None
        return _scaled(gradient, ctx.factor), None


def is_term(node: Node) -> bool:
    return bool(node.name() == "_TermBackward")


class LossReading(NamedTuple):
    """What a loss is made of."""

    loss: Tensor
    # The last operation that changes its value.
    last: Node | None
    # The nodes of `weighted`, in the order in which they were made.
    terms: list[Node]
    # Set if the whole loss is one mean, and we know of how many items.
    denominator: Tensor | None

    @property
    def form(self) -> int:
        if self.terms:
            return len(self.terms)
        return PLAIN if self.denominator is None else TARGET_MEAN


class _Counts:
    """Names the entries of the one tensor that the ranks sum before a backward pass. Each property is a view."""

    _FIXED_ENTRIES = 3

    def __init__(self, values: Tensor) -> None:
        self.values = values

    @classmethod
    def of(cls, reading: LossReading, form: int, device: torch.device) -> "_Counts":
        """This rank's counts, with room for as many terms as the ranks' `form` says."""
        mine = cls(torch.zeros(cls._FIXED_ENTRIES + form, dtype=torch.float64, device=device))
        is_target_mean = reading.form == TARGET_MEAN
        mine.ranks_without_target_mean.fill_(not is_target_mean)
        if is_target_mean and reading.denominator is not None:
            mine.targets.copy_(reading.denominator)
        if reading.terms:
            mine.ranks_with_terms.fill_(1)
            mine.terms[: len(reading.terms)].copy_(torch.stack([term.count for term in reading.terms]))
        return mine

    @property
    def ranks_without_target_mean(self) -> Tensor:
        return self.values[0]

    @property
    def targets(self) -> Tensor:
        return self.values[1]

    @property
    def ranks_with_terms(self) -> Tensor:
        return self.values[2]

    @property
    def first_term(self) -> Tensor:
        return self.values[self._FIXED_ENTRIES]

    @property
    def terms(self) -> Tensor:
        return self.values[self._FIXED_ENTRIES :]


class LossWeights:
    """Weighs the losses of one run: `read` a loss, `agree` on its form, then `apply` before the backward pass."""

    def __init__(self, context: ParallelContext, patches: Patches) -> None:
        self.windows = Windows(patches)
        # What this rank's last loss counts for, where the usual is 1.
        self.last_weight: Tensor | float = 1.0
        self._context = context
        self._form = PLAIN
        self._has_agreed = False

    def read(self, loss: Tensor, models: Sequence[Parallel], is_scaled: bool = False) -> LossReading:
        """Find what a loss is made of. With `is_scaled` the user gives its gradient, so only terms count."""
        last = last_operation(loss)
        if last is None:
            return LossReading(loss, last, [], None)
        if _living_terms:
            terms = sorted(filter(is_term, arithmetic_before(last, is_term)), key=lambda term: term.number)
            if terms:
                return LossReading(loss, last, terms, last.count if is_term(last) else None)
        looks_for_targets = not is_scaled and self._weighs_unasked(models)
        return LossReading(loss, last, [], torch_compat.target_count(last) if looks_for_targets else None)

    def agree(self, reading: LossReading, models: Sequence[Parallel]) -> int:
        """Return the form that all ranks go by, where no sync point has carried it.

        It never falls, so the ranks have to talk only at the first pass and when it rises.
        """
        may_communicate = self._form != PLAIN or not self._has_agreed or reading.form != PLAIN
        if may_communicate and _is_of_no_model(reading, models):
            return PLAIN
        if reading.form > self._form or (not self._has_agreed and self._weighs_unasked(models)):
            self._form = max(self._form, *self._context.control.sync(_CALL, reading.form, advice=_ADVICE))
            self._has_agreed = True
        elif self._form != PLAIN and models:
            announcer = next((model for model in models if isinstance(model, ShardedModel)), models[0])
            announcer.announce_in_backward(_CALL, _ADVICE)
        return self._form

    @torch.no_grad()
    def apply(
        self,
        reading: LossReading,
        form: int,
        models: Sequence[Parallel],
        optimizers: Sequence[Optimizer],
        divided_by: int,
        hooks: contextlib.ExitStack,
    ) -> Tensor | None:
        """Hook the weights into the next backward pass, until `hooks` closes. All ranks call it with one `form`.

        `divided_by` is what the loop divides the loss by for accumulation. Returns the terms' counts, summed over the
        ranks, if the form has terms.
        """
        self.last_weight = 1.0
        if form == PLAIN:
            return None
        group = self._context.group(self._context.dims.loss)
        mine = _Counts.of(reading, form, self._context.device)
        sums = _Counts(mine.values.clone())
        group.all_reduce(sums.values)
        weights = _Counts(mine.values * group.size / sums.values.clamp(min=_TINY))

        if reading.form == TARGET_MEAN and reading.last is not None:
            # A loss of another kind has no count, so one such on any rank leaves all unweighted.
            weight = torch.where(sums.ranks_without_target_mean == 0, weights.targets, 1)
            hooks.enter_context(reading.last.register_prehook(lambda grads: (_scaled(grads[0], weight), *grads[1:])))
            self.last_weight = weight
        if form == TARGET_MEAN:
            return None

        for term, term_weight in zip(reading.terms, weights.terms, strict=False):
            term.factor = term_weight
            _stop_nans_if_empty(term, hooks)
        if reading.terms:
            self.last_weight = weights.first_term

        has_terms = sums.ranks_with_terms > 0
        in_window = self.windows.join(reading.loss, sums.first_term, has_terms, models, optimizers, hooks)
        in_window = torch.where(has_terms, in_window * divided_by, 1)
        if reading.loss.requires_grad:
            hooks.enter_context(reading.loss.register_hook(lambda gradient: _scaled(gradient, in_window)))
        return sums.terms

    def _weighs_unasked(self, models: Sequence[Parallel]) -> bool:
        """Whether a cross-entropy's mean is weighed without `weighted`."""
        is_wanted = self._context.safeguards.weigh_losses and self._context.dims.loss.size > 1
        return is_wanted and bool(models) and all(model.keeps_ranks_equal for model in models)


def _is_of_no_model(reading: LossReading, models: Sequence[Parallel]) -> bool:
    """Whether a loss trains only parameters that are not set up, as that of a probe which one rank trains alone.

    The search ends at the first parameter that is set up.
    """
    if reading.terms:
        return False
    has_parameters = False
    for parameter in parameters_before(reading.loss):
        if any(model.usage.holds_any([parameter]) for model in models):
            return False
        has_parameters = True
    return has_parameters


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    return (gradient * factor.to(gradient.device)).to(gradient.dtype)


def _stop_nans_if_empty(term: Node, hooks: contextlib.ExitStack) -> None:
    """If the term's count is zero, replace the NaNs in the gradients of its last operations with zeros.

    A division by a count of zero turns even a gradient of zero into NaN, which would reach every weight.
    """
    is_empty = term.count == 0

    def cleaned(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.device != is_empty.device or gradient.is_sparse:
            return gradient
        return gradient.masked_fill(is_empty & gradient.isnan(), 0)

    layer = set(arithmetic_before(term))
    nodes = set(layer)
    for _ in range(_PAST_THE_SUM):  # as in `(errors * mask / count).sum()`
        layer = {earlier for node in layer if node.name().startswith(_LEAD_ON) for earlier, _ in node.next_functions}
        layer.discard(None)
        nodes |= layer
    for node in nodes:
        if node.name().startswith(_MAKE_NANS):
            hooks.enter_context(node.register_hook(lambda gradients, _: tuple(map(cleaned, gradients))))

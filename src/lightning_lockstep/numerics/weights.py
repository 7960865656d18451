"""Weighs each rank's mean loss by its number of items, so that the gradient is one process's.

Before a backward pass the ranks sum their counts, on the device, and each scales its gradient by its share. `weighted`
also weighs the accumulated batches: see Note [Running mean].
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

# The form of a loss is one of these, or its number of `weighted` terms.
PLAIN, TARGET_MEAN = -1, 0
_CALL = "the start of the backward pass, where losses are weighed"
_ADVICE = (
    "The ranks sum a loss's counts before each backward pass, so they must make equally many, under no-sync too. "
    "Safeguards(weigh_losses=False) switches that off for a plain cross-entropy."
)
_PAST_THE_SUM, _LEAD_ON = 3, ("Sum", "Mean", "Mul", "Div", "Neg")
_TINY = 1e-300
_made = itertools.count()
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
    if count.numel() != 1 if isinstance(count, Tensor) else not count >= 0:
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
    @staticmethod
    def forward(ctx: Any, loss: Tensor, count: Tensor) -> Tensor:
        ctx.count, ctx.factor, ctx.number = count, None, next(_made)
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
    """What a loss is made of. `denominator` is set if the whole loss is one mean, and we know of how many items."""

    loss: Tensor
    last: Node | None
    terms: list[Node]
    denominator: Tensor | None

    @property
    def form(self) -> int:
        return len(self.terms) or (PLAIN if self.denominator is None else TARGET_MEAN)


class LossWeights:
    def __init__(self, context: ParallelContext, patches: Patches) -> None:
        self._context, self.windows = context, Windows(patches)
        self._form, self._has_agreed = PLAIN, False
        # What this rank's last loss counts for, where the usual is 1.
        self.share: Tensor | float = 1.0

    def read(self, loss: Tensor, parts: Sequence[Parallel], is_scaled: bool = False) -> LossReading:
        last = last_operation(loss)
        nodes = arithmetic_before(last, is_term) if _living_terms else ()
        if terms := sorted(filter(is_term, nodes), key=lambda term: term.number):
            return LossReading(loss, last, terms, last.count if last is not None and is_term(last) else None)
        looks = last is not None and not is_scaled and self._weighs_unasked(parts)
        return LossReading(loss, last, [], torch_compat.target_count(last) if looks else None)

    def agree(self, reading: LossReading, parts: Sequence[Parallel]) -> int:
        """The form to go by, where no sync point has carried it. It never falls, so the ranks seldom have to talk."""
        control = self._context.control
        if (self._form != PLAIN or not self._has_agreed or reading.form != PLAIN) and _is_of_no_part(reading, parts):
            return PLAIN
        if reading.form > self._form or (not self._has_agreed and self._weighs_unasked(parts)):
            self._form, self._has_agreed = max(self._form, *control.sync(_CALL, reading.form, advice=_ADVICE)), True
        elif self._form != PLAIN and parts:
            first = min(parts, key=lambda part: not isinstance(part, ShardedModel))  # a sharded one, if there is any
            first.announce_in_backward(_CALL, _ADVICE)
        return self._form

    @torch.no_grad()
    def apply(
        self,
        reading: LossReading,
        form: int,
        parts: Sequence[Parallel],
        optimizers: Sequence[Optimizer],
        divided_by: int,
        hooks: contextlib.ExitStack,
    ) -> Tensor | None:
        """Every rank calls it with the same `form`. Returns the terms' counts, summed over the ranks."""
        self.share = 1.0
        if form == PLAIN:
            return None
        group, is_mean = self._context.group(self._context.dims.loss), reading.form == TARGET_MEAN
        mine = torch.zeros(3 + form, dtype=torch.float64, device=self._context.device)
        mine[0].fill_(not is_mean)
        if is_mean and reading.denominator is not None:
            mine[1].copy_(reading.denominator)
        if reading.terms:
            mine[2].fill_(1)
            mine[3 : 3 + len(reading.terms)].copy_(torch.stack([term.count for term in reading.terms]))
        group.all_reduce(sums := mine.clone())
        shares = mine * group.size / sums.clamp(min=_TINY)
        if is_mean and reading.last is not None:
            self.share = factor = torch.where(sums[0] == 0, shares[1], 1)  # a loss of another kind has no count
            hooks.enter_context(reading.last.register_prehook(lambda grads: (_scaled(grads[0], factor), *grads[1:])))
        if form == TARGET_MEAN:
            return None
        for term, share in zip(reading.terms, shares[3:], strict=False):
            term.factor = share
            _stop_nans_if_empty(term, hooks)
        self.share = shares[3] if reading.terms else self.share
        in_window = self.windows.join(reading.loss, sums[3], counts := sums[2] > 0, parts, optimizers, hooks)
        in_window = torch.where(counts, in_window * divided_by, 1)
        if reading.loss.requires_grad:
            hooks.enter_context(reading.loss.register_hook(lambda gradient: _scaled(gradient, in_window)))
        return sums[3:]

    def _weighs_unasked(self, parts: Sequence[Parallel]) -> bool:
        is_wanted = self._context.safeguards.weigh_losses and self._context.dims.loss.size > 1
        return is_wanted and bool(parts) and all(part.keeps_ranks_equal for part in parts)


def _is_of_no_part(reading: LossReading, parts: Sequence[Parallel]) -> bool:
    """As that of a probe which one rank trains alone. The search ends at the first parameter that is set up."""
    leaves = parameters_before(reading.loss)
    first = next(leaves, None)
    return (
        not reading.terms
        and first is not None
        and not any(part.usage.holds_any([leaf]) for leaf in itertools.chain([first], leaves) for part in parts)
    )


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    return (gradient * factor.to(gradient.device)).to(gradient.dtype)


def _stop_nans_if_empty(term: Node, hooks: contextlib.ExitStack) -> None:
    """A division by a count of zero turns even a gradient of zero into NaN, which would reach every weight."""
    is_empty = term.count == 0

    def cleaned(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.device != is_empty.device or gradient.is_sparse:
            return gradient
        return gradient.masked_fill(is_empty & gradient.isnan(), 0)

    nodes = layer = set(arithmetic_before(term))
    for _ in range(_PAST_THE_SUM):  # as in `(errors * mask / count).sum()`
        layer = {earlier for node in layer if node.name().startswith(_LEAD_ON) for earlier, _ in node.next_functions}
        nodes = nodes | (layer := layer - {None})
    for node in nodes:
        if node.name().startswith(("Div", "Mul", "Pow", "Sqrt", "Reciprocal", "LogBackward")):
            hooks.enter_context(node.register_hook(lambda gradients, _: tuple(map(cleaned, gradients))))

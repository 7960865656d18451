"""torch's losses on deferred logits.

A loss over targets ends in torch's own `nll_loss`, as it would on whole logits. The weighing of losses reads its count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lockstep.layers.logits.chunks import Chunks, computed_in_chunks
from lightning_lockstep.layers.logits.deferred import DeferredLogits
from lightning_lockstep.layers.logits.expression import Expression, SourceTensors
from lightning_lockstep.layers.logits.operations import elementwise, expression_of, operand_beside, serves
from lightning_lockstep.layers.logits.vocabulary import Vocabulary
from lightning_lockstep.layers.tokens.exchange import Division, division_of, gather_tokens

Function = Callable[..., Tensor]

_IGNORED = -100


@serves("cross_entropy nll_loss")
def _over_classes(
    func: Function, logits: DeferredLogits, target: Tensor, /, reduction: str = "", **options: Any
) -> Tensor | None:
    expression = expression_of(logits)
    if expression.axis != 1 or not _is_usual(reduction, options):
        return None
    if target.is_floating_point():
        return _over_probabilities(func, expression, target, reduction, options)
    if target.shape != (logits.shape[0], *logits.shape[2:]):
        return None

    def of_rows(chunk: Tensor, targets: Tensor) -> Tensor:
        return func(chunk, targets.flatten()[: len(chunk)], reduction="none", **options).unsqueeze(1)

    each_row = expression.then(of_rows, [target.unsqueeze(1)], partial(_of_slices, func, options))
    counts = (target != options["ignore_index"]).flatten()
    weight = options["weight"]
    is_plain = func is F.cross_entropy and weight is None and not options["label_smoothing"]
    if is_plain and reduction != "none" and _gains_from_early_gradients(expression):
        targets = torch.where(counts, target.flatten(), 0).long()
        slices = Chunks(expression, keeps_slices=True)
        losses = _WithEarlyGradients.apply(slices, Chunks(each_row), targets, counts, *each_row.tensors())
        losses = losses.to(each_row.dtype)
    else:
        losses = computed_in_chunks(each_row)

    def reduced(reduction: str) -> Tensor:
        return F.nll_loss(-losses.reshape(-1, 1), torch.where(counts, 0, _IGNORED), reduction=reduction)

    if reduction == "mean" and weight is not None:
        total_weight: Tensor = (weight[torch.where(counts, target.flatten(), 0)] * counts).sum()
        return reduced("sum") / total_weight
    return reduced("none").view(target.shape) if reduction == "none" else reduced(reduction)


def _of_slices(
    func: Function, options: dict[str, Any], vocabulary: Vocabulary, chunk: Tensor, targets: Tensor
) -> Tensor:
    """Each row's loss, where the ranks have split the classes."""
    scores = vocabulary.log_softmax(chunk) if func is F.cross_entropy else chunk
    if options["weight"] is not None:
        scores = scores * vocabulary.beside(options["weight"])
    targets = targets.reshape(-1, 1)
    is_ignored = targets == options["ignore_index"]
    losses = -vocabulary.gather(scores, targets.masked_fill(is_ignored, 0).long())
    smoothing = options.get("label_smoothing")
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * vocabulary.mean(scores)
    return losses.masked_fill(is_ignored, 0)


def _over_probabilities(
    func: Function, expression: Expression, target: Tensor, reduction: str, options: dict[str, Any]
) -> Tensor | None:
    operand = operand_beside(expression, target)
    if operand is None or target.shape != expression.shape:
        return None

    def of_rows(chunk: Tensor, targets: Tensor) -> Tensor:
        return func(chunk, targets.expand_as(chunk), reduction="none", **options).unsqueeze(1)

    losses = computed_in_chunks(expression.then(of_rows, [operand])).squeeze(1)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _divergence(
    func: Function, logits: Tensor, target: Tensor, /, reduction: str = "", **options: Any
) -> Tensor | None:
    if not _is_usual("sum" if reduction == "batchmean" else reduction, options):
        return None
    terms = elementwise(func, logits, target, reduction="none", **options)
    if terms is None or reduction == "none":
        return terms
    if reduction == "mean":
        return terms.mean()
    return terms.sum() / len(logits) if reduction == "batchmean" else terms.sum()


DeferredLogits.operations["kl_div"] = _divergence


def _is_usual(reduction: str, options: dict[str, Any]) -> bool:
    """Whether the reduction is a known one, and is not overridden by torch's older arguments."""
    return reduction in ("none", "mean", "sum") and options.get("size_average") is options.get("reduce") is None


def _gains_from_early_gradients(expression: Expression) -> bool:
    """Whether there are gradients to make, which take less memory than the logits and cannot underflow.

    In float16 they would, because the loss scale comes only with the backward pass.
    """
    weights = expression.weights
    if expression.dtype == torch.float16 or any(weight.dtype == torch.float16 for weight in weights):
        return False
    trains = torch.is_grad_enabled() and expression.requires_grad
    return trains and expression.shape.numel() >= sum(source.weight_size for source in expression.sources)


class _WithEarlyGradients(torch.autograd.Function):
    """Each row's cross-entropy, for a sum or a mean. All rows that count then get the same gradient.

    So the forward pass can make the gradients, up to that one factor, and no product is computed twice.
    Ranks that share a batch each make those of some rows. See Note [Split gradients].
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Chunks, each_row: Chunks, targets: Tensor, counts: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        ctx.each_row = each_row
        ctx.counts = counts
        ctx.save_for_backward(*tensors)
        losses = torch.zeros(len(targets), dtype=each_row.wide_dtype, device=targets.device)

        vocabulary = logits.vocabulary
        places, is_elsewhere = (
            (targets, torch.zeros_like(counts)) if vocabulary is None else vocabulary.own_places(targets)
        )
        at_target = is_elsewhere.to(losses.dtype) - 1

        def note_losses(rows: slice, chunk: Tensor) -> Tensor:
            if vocabulary is None:
                log_probabilities = chunk.log_softmax(1, dtype=losses.dtype)
            else:
                log_probabilities = vocabulary.log_softmax(chunk)
            losses[rows] = -log_probabilities.gather(1, places[rows, None])[:, 0]
            return log_probabilities

        def gradient_for(rows: slice, chunk: Tensor) -> Tensor:
            gradient = note_losses(rows, chunk).exp_().scatter_add_(1, places[rows, None], at_target[rows, None])
            return gradient.mul_(counts[rows, None])

        # The targets are the last source.
        own = tensors[: logits.number_of_tensors]
        needs = ctx.needs_input_grad[4:][: len(own)]
        is_only_a_head = len(own) == len(SourceTensors._fields)
        ctx.division = division_of(logits.rows) if is_only_a_head else Division(logits.rows, 1, 0)
        rows = ctx.division.own_range
        ctx.early = logits.gradients(own, needs, gradient_for, rows) + [None] * (len(tensors) - len(own))
        for others in filter(None, (range(rows.start), range(rows.stop, logits.rows))):
            logits.visit(own, note_losses, others)
        return losses if vocabulary is None else vocabulary.ranks.sum(losses.masked_fill_(is_elsewhere, 0))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        early, ctx.early = ctx.early, None
        each_row = ctx.each_row
        if early is None or torch.is_grad_enabled():  # a second pass, or one that builds a graph
            of_rows = gradient.view(each_row.shape).to(each_row.dtype)
            return None, None, None, None, *each_row.backward(ctx.saved_tensors, ctx.needs_input_grad[4:], of_rows)
        first_that_counts = ctx.counts.int().argmax(0, keepdim=True)
        factor = gradient.gather(0, first_that_counts).reshape(())
        division = ctx.division
        of_hidden, *of_others = early
        if of_hidden is not None and division.ranks > 1:
            own = division.own_part(each_row.as_matrix(of_hidden), 0)
            of_hidden = each_row.laid_out(gather_tokens(own, 0, division, name=None), of_hidden.shape)
        scaled = [each if each is None else each.mul_(factor * division.ranks) for each in of_others]
        return None, None, None, None, of_hidden if of_hidden is None else of_hidden.mul_(factor), *scaled

"""Normalises by the whole batch's statistics: one all-gather forward, and one all-reduce backward.

The ranks' numbers of values travel with their statistics and stay on the device, so the host never waits for it.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.replication.batchnorm import kernels
from lightning_lockstep.replication.batchnorm.calls import Peers
from lightning_lockstep.replication.batchnorm.statistics import Statistics, join, track


def combine(mean: Tensor, variance: Tensor, count: int, peers: Peers) -> Statistics:
    """Exchange this rank's statistics for the whole batch's."""
    own = torch.cat([mean, variance, mean.new_full((1,), count)]) if count else mean.new_zeros(2 * len(mean) + 1)
    statistics = join(peers.gather(own))
    if count <= 1 and statistics.total.is_cpu and statistics.total == 1:
        raise ValueError("Expected more than 1 value per channel when training, got 1 over all ranks.")
    return statistics


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    peers: Peers,
) -> Tensor:
    """`F.batch_norm` in training, over the samples of all `peers`."""
    input = kernels.dense(input)
    count = 0 if peers.is_spare else kernels.values_per_channel(input)
    if count:
        mean, variance = kernels.mean_and_variance(input.detach(), eps)
    else:
        mean = variance = input.new_zeros(input.shape[1], dtype=kernels.wide_dtype(input))
    statistics = combine(mean, variance, count, peers)
    # Like torch's own update, this one is hidden from the graphs that have saved the buffers.
    track(statistics, _data(running_mean), _data(running_var), momentum)
    output: Tensor = _Normalise.apply(input, weight, bias, statistics, eps, peers)
    peers.expect_backward(output.grad_fn)
    return output


def _data(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.data


class _Normalise(torch.autograd.Function):
    """Of the activations it keeps the input alone, as torch's layer does."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Statistics,
        eps: float,
        peers: Peers,
    ) -> Tensor:
        scale = (statistics.variance + eps).rsqrt_()
        ctx.save_for_backward(input, weight, statistics.mean, scale, statistics.total)
        ctx.peers = peers
        if not input.numel():
            return torch.empty_like(input)
        return kernels.normalise(input, weight, bias, statistics.mean, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, scale, count = ctx.saved_tensors
        differentiate = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        gradients = differentiate(gradient, input, weight, mean, scale, count, ctx.peers, ctx.needs_input_grad[0])
        wanted = (each if is_needed else None for each, is_needed in zip(gradients, ctx.needs_input_grad, strict=False))
        return *wanted, None, None, None


def _gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    count: Tensor,
    peers: Peers,
    of_input: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Those of the input, the weight and the bias. The last two are this rank's part, like any parameter's."""
    counts = bool(input.numel()) and not peers.is_spare
    gradient = kernels.dense(gradient)
    if counts:
        plain, centred = kernels.gradient_sums(gradient, input, mean, scale)
    else:
        plain = centred = torch.zeros_like(mean)
    result = None
    if of_input:
        means = torch.stack([plain, centred]).div_(count)
        peers.add_up(means)
        if counts:
            result = kernels.input_gradient(gradient, input, weight, mean, scale, means)
        else:
            result = torch.zeros_like(input)
    return result, centred * scale, plain


def _differentiable_gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    count: Tensor,
    peers: Peers,
    of_input: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """`_gradients` by plain operations, for a backward pass that is itself differentiated."""
    dims = kernels.other_dims(input)
    counts = 0.0 if peers.is_spare else 1.0

    def spread(vector: Tensor) -> Tensor:
        return kernels.per_channel(vector, input)

    # The statistics have their values already. `change` is zero, and carries their dependence on all ranks' inputs.
    offsets = input - spread(mean)
    moments = torch.stack([offsets.sum(dims), offsets.square().sum(dims)]) * (counts / count)
    change = _sum_over_ranks(moments, peers, known=torch.zeros_like(moments))
    scale = (scale**-2 + change[1] - change[0].square()).rsqrt()
    standardised = (offsets - spread(change[0])) * spread(scale)

    gradient = gradient.to(mean.dtype) * counts
    plain = gradient.sum(dims)
    weighted = (gradient * standardised).sum(dims)
    if not of_input:
        return None, weighted, plain
    means = _sum_over_ranks(torch.stack([plain, weighted]) / count, peers)
    factor = scale if weight is None else scale * weight
    return (gradient - spread(means[0]) - standardised * spread(means[1])) * spread(factor * counts), weighted, plain


def _sum_over_ranks(values: Tensor, peers: Peers, known: Tensor | None = None) -> Tensor:
    """A differentiable sum. If its value is `known`, only its gradient needs a collective."""
    total: Tensor = _SumOverRanks.apply(values, peers, known)
    if total.grad_fn is not None:
        peers.expect_backward(total.grad_fn)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, peers: Peers, known: Tensor | None) -> Tensor:
        ctx.peers = peers
        if known is not None:
            return known.clone()
        total = values.clone(memory_format=torch.contiguous_format)
        peers.add_up(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_over_ranks(gradient, ctx.peers), None, None

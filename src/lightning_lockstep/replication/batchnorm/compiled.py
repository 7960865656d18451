"""BatchNorm for torch.compile: plain operations that it can fuse, around two operators that it cannot see into.

They ask at run time who shares the call, so the graph is not broken, and serves a rank that is alone too.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.batchnorm import function, kernels
from lightning_lockstep.replication.batchnorm.calls import Peers, norm_calls
from lightning_lockstep.replication.batchnorm.statistics import Statistics, track


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    values = input.to(kernels.wide_dtype(input))
    own_variance, own_mean = torch.var_mean(values, kernels.other_dims(values), correction=0)
    count = kernels.values_per_channel(values)
    tracks = running_mean is not None
    has_graph = torch.is_grad_enabled()
    mean, variance, total, _, _ = torch.ops.lockstep.combine_statistics(
        own_mean, own_variance, count, has_graph, tracks
    )
    statistics = Statistics(mean.detach(), variance.detach(), total.detach())
    track(statistics, running_mean, running_var, momentum)
    scale = (variance + eps).rsqrt()
    factor = scale if weight is None else scale * weight
    output: Tensor = (values - kernels.per_channel(mean, values)) * kernels.per_channel(factor, values)
    if bias is not None:
        output = output + kernels.per_channel(bias, values)
    return output.to(input.dtype)


@torch.library.custom_op("lockstep::combine_statistics", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _combine(
    mean: Tensor, variance: Tensor, count: int, has_graph: bool, tracks: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the whole batch's `Statistics`, this rank's share of its values, and whether the call is shared."""
    context = ParallelContext.existing()
    is_in_run = context is not None and context.control.is_in_run and context.safeguards.sync_batchnorm
    if context is None or not (is_in_run and norm_calls(context).is_shared(context, len(mean), has_graph, tracks)):
        return mean.clone(), variance.clone(), mean.new_full((), count), mean.new_ones(()), _flag(False)
    peers = Peers.of(context, len(mean), mean.device)
    count = 0 if peers.is_spare else count
    statistics = function.combine(mean, variance, count, peers)
    if has_graph:
        context.control.backward_traffic.add(peers.calls)
    return *statistics, count / statistics.total, _flag(True)


@_combine.register_fake
def _(mean: Tensor, variance: Tensor, *_: object) -> tuple[Tensor, ...]:
    flag = torch.empty((), dtype=torch.bool, device="cpu")
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape), mean.new_empty(()), mean.new_empty(()), flag


def _flag(value: bool) -> Tensor:
    """On the CPU, where reading it makes no host wait."""
    return torch.tensor(value, device="cpu")


@torch.library.custom_op("lockstep::add_up_gradients", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _add_up(gradients: Tensor, is_shared: Tensor) -> Tensor:
    total = gradients.clone(memory_format=torch.contiguous_format)
    if is_shared:
        Peers.of(ParallelContext.current(), total.shape[1], total.device).add_up(total)
    return total


@_add_up.register_fake
def _(gradients: Tensor, is_shared: Tensor) -> Tensor:
    return gradients.new_empty(gradients.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    mean, _, count, share, is_shared = output
    ctx.mark_non_differentiable(count, share)
    ctx.save_for_backward(inputs[0], mean, share, is_shared)


def _backward(ctx: Any, of_mean: Tensor, of_variance: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    own_mean, mean, share, is_shared = ctx.saved_tensors
    of_mean, of_variance = (_add_up(torch.stack([of_mean, of_variance]), is_shared) * share).unbind()
    return of_mean + 2 * of_variance * (own_mean - mean), of_variance, None, None, None


_combine.register_autograd(_backward, setup_context=_save)

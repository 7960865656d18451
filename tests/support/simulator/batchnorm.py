"""The five operators of torch's SyncBatchNorm, which have CUDA kernels only."""

import torch

from tests.support.simulator.library import kernels


def install():
    aten = kernels("aten")
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        aten.impl(f"batch_norm_{kernel.__name__}", kernel)


def stats(input, eps):
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(input, means, scales, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(input, weight, bias, mean, scale, eps):
    output = _centred(input, mean) * _per_channel(scale if weight is None else scale * weight, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def backward_reduce(gradient, input, mean, scale, weight, *wanted):
    plain = _wide(gradient).sum(_other_dims(input))
    weighted = (gradient * _centred(input, mean)).sum(_other_dims(input))
    return plain, weighted, weighted * scale, plain.clone()


def backward_elemt(gradient, input, mean, scale, weight, plain, weighted, counts):
    total = counts.sum()
    through_variance = _centred(input, mean) * _per_channel(weighted * scale**2 / total, input)
    result = gradient - _per_channel(plain / total, input) - through_variance
    return (result * _per_channel(scale if weight is None else scale * weight, input)).to(input.dtype)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _centred(input, mean):
    return input - _per_channel(mean, input)


def _other_dims(input):
    return [0, *range(2, input.ndim)]


def _per_channel(vector, input):
    return vector.view(1, -1, *[1] * (input.ndim - 2))

"""BatchNorm's passes over the activations, by torch's fused kernels. Those of its SyncBatchNorm do not exist on CPU."""

import torch
from torch import Tensor

_DENSE_FORMATS = (torch.channels_last, torch.channels_last_3d)


def dense(values: Tensor) -> Tensor:
    """Bring a tensor into a layout that the kernels take."""
    if values.is_contiguous() or any(values.is_contiguous(memory_format=each) for each in _DENSE_FORMATS):
        return values
    return values.contiguous()


def wide_dtype(values: Tensor) -> torch.dtype:
    """The dtype in which statistics of these values are kept."""
    return torch.promote_types(values.dtype, torch.float32)


def values_per_channel(values: Tensor) -> int:
    return values.numel() // values.shape[1]


def other_dims(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))


def mean_and_variance(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Of each channel. The variance is the biased one."""
    if input.is_cpu:
        return torch.batch_norm_update_stats(input.to(wide_dtype(input)), None, None, 0.0)
    mean, scale = torch.batch_norm_stats(input, eps)
    return mean, scale.pow_(-2).sub_(eps).clamp_(min=0)


def normalise(input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    """`(input - mean) * scale * weight + bias`."""
    if not input.is_cpu:
        return torch.batch_norm_elemt(input, weight, bias, mean, scale, 0.0)
    factor = scale if weight is None else scale * weight
    return _affine(input, mean, factor, None if bias is None else bias.to(mean.dtype))


def gradient_sums(gradient: Tensor, input: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sum of `gradient`, and its sum of `gradient * (input - mean)`."""
    if not input.is_cpu:
        plain, centred, _, _ = torch.batch_norm_backward_reduce(gradient, input, mean, scale, None, True, False, False)
        return plain, centred
    ones = torch.ones_like(scale)
    wanted = [False, True, True]
    _, centred, plain = torch.ops.aten.native_batch_norm_backward(
        gradient, input, ones, None, None, mean, ones, True, 0.0, wanted
    )
    return plain, centred


def input_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor, means: Tensor
) -> Tensor:
    """`means` has the two `gradient_sums` of the whole batch, divided by its number of values in a channel."""
    plain, centred = means.unbind()
    weight = None if weight is None else weight.to(mean.dtype)
    if not input.is_cpu:
        one = torch.ones(1, dtype=torch.int32, device=input.device)  # the kernel would count in 32 bits
        return torch.batch_norm_backward_elemt(gradient, input, mean, scale, weight, plain, centred, one)
    factor = scale if weight is None else scale * weight
    through_statistics = _affine(input.to(mean.dtype), mean, -factor * scale * scale * centred, -factor * plain)
    return through_statistics.addcmul_(gradient, per_channel(factor, input)).to(input.dtype)


def _affine(input: Tensor, mean: Tensor, factor: Tensor, shift: Tensor | None) -> Tensor:
    """`(input - mean) * factor + shift` in one pass, which is what BatchNorm does in evaluation."""
    return torch.native_batch_norm(input, factor, shift, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]

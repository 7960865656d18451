"""SyncBatchNorm for CPU ranks, where torch refuses it."""

import copy
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext


def enable_cpu_sync_batchnorm(module: nn.Module, device: torch.device) -> None:
    """On the CPU, turn torch's SyncBatchNorm layers into ours, in place."""
    if device.type != "cpu":
        return
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = SyncBatchNorm


def disable_cpu_sync_batchnorm(module: nn.Module) -> None:
    """Turn our layers back into torch's."""
    for layer in module.modules():
        if type(layer) is SyncBatchNorm:
            layer.__class__ = nn.SyncBatchNorm  # type: ignore[assignment]


class SyncBatchNorm(nn.SyncBatchNorm):
    """Normalises over all ranks' batches, of which some may be empty. Off the CPU it is torch's own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        """Keep this class, unlike a pickle, because a copy such as a teacher may train too."""
        copied = object.__new__(type(self))
        memo[id(self)] = copied
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle as torch's own layer."""
        return object.__new__, (nn.SyncBatchNorm,), self.__getstate__()

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or not self.training or not torch.distributed.is_initialized():
            return super().forward(input)
        output: Tensor = self._normalise(input)
        return output

    @torch_compat.never_compiled
    def _normalise(self, input: Tensor) -> Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        context = ParallelContext.current()  # a layer is copied and pickled, so it cannot hold one
        context.announce(f"SyncBatchNorm of {self.num_features} channels")
        group = context.group(self.process_group or context.dims.loss, input.device)
        mean, variance, count = _statistics(values.detach(), group)
        if count <= 1:
            raise ValueError(f"Expected more than 1 value per channel over all ranks when training, got {count}.")
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        output: Tensor = _Standardise.apply(
            values, _per_channel(mean, values), _per_channel(scale, values), count, group
        )
        if self.weight is not None:
            output = output * _per_channel(self.weight, values)
        if self.bias is not None:
            output = output + _per_channel(self.bias, values)
        # What follows may work in place, and the backward pass needs the standardised values.
        return output.to(input.dtype, copy=not self.affine)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        """Update the running statistics, as torch does."""
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), weight)
        self.running_var.lerp_(variance.to(self.running_var), weight)


def _statistics(values: Tensor, group: Group) -> tuple[Tensor, Tensor, int]:
    """Return each channel's mean and biased variance over all ranks, and the number of values in a channel.

    The ranks' statistics are combined so that a large mean cancels nothing.
    """
    local = values.new_zeros((3, values.shape[1]), dtype=torch.float64)
    if values.numel():
        own_variance, own_mean, own_count = local.unbind()
        own_variance[:], own_mean[:] = torch.var_mean(values, _other_dims(values), correction=0)
        own_count.fill_(values.numel() // values.shape[1])
    table = local.new_empty((group.size, *local.shape))
    group.all_gather(table, local)
    variances, means, counts = table.unbind(1)
    weights = counts / counts.sum(0)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean) ** 2)).sum(0)
    return mean, variance, int(counts[:, 0].sum())


class _Standardise(torch.autograd.Function):
    """`(values - mean) * scale`, with the gradient that flows through all ranks' statistics."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mean: Tensor, scale: Tensor, count: int, group: Group) -> Tensor:
        standardised = (values - mean).mul_(scale)
        ctx.save_for_backward(standardised, scale)
        ctx.count = count
        ctx.group = group
        return standardised

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        standardised, scale = ctx.saved_tensors
        dims = _other_dims(gradient)
        sums = torch.stack([gradient.sum(dims, keepdim=True), (gradient * standardised).sum(dims, keepdim=True)])
        ParallelContext.current().announce(f"the backward pass of a SyncBatchNorm of {gradient.shape[1]} channels")
        sums = sums.contiguous()
        ctx.group.all_reduce(sums)
        through_mean, through_variance = sums / ctx.count
        return (gradient - through_mean - standardised * through_variance) * scale, None, None, None, None


def _other_dims(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.to(like.dtype).view(1, -1, *[1] * (like.ndim - 2))

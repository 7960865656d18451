"""SyncBatchNorm for CPU ranks, where torch refuses it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext


def enable_cpu_sync_batchnorm(module: nn.Module, device: torch.device) -> None:
    for layer in module.modules() if device.type == "cpu" else ():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = SyncBatchNorm


def disable_cpu_sync_batchnorm(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is SyncBatchNorm:
            layer.__class__ = nn.SyncBatchNorm  # type: ignore[assignment]


class SyncBatchNorm(nn.SyncBatchNorm):
    """Weighs each rank by its batch, which may be empty. On other devices it is torch's own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        """A copy, such as a teacher, may train too."""
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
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
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), weight)
        self.running_var.lerp_(variance.to(self.running_var), weight)


def _statistics(values: Tensor, group: Group) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and biased variance over all ranks, combined so that a large mean cancels nothing."""
    local = values.new_zeros((3, values.shape[1]), dtype=torch.float64)
    if values.numel():
        local[0], local[1] = torch.var_mean(values, _other_dims(values), correction=0)
        local[2] = values.numel() // values.shape[1]
    table = local.new_empty((group.size, *local.shape))
    group.all_gather(table, local)
    variances, means, counts = table.unbind(1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0), int(counts[:, 0].sum())


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mean: Tensor, scale: Tensor, count: int, group: Group) -> Tensor:
        standardised = (values - mean).mul_(scale)
        ctx.save_for_backward(standardised, scale)
        ctx.count, ctx.group = count, group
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

"""The whole batch's statistics, from a row of each rank: its means, its variances and its number of values."""

from typing import NamedTuple

from torch import Tensor


class Statistics(NamedTuple):
    """Of each channel in the whole batch."""

    mean: Tensor
    variance: Tensor  # biased
    total: Tensor  # the number of values in a channel


def join(rows: Tensor) -> Statistics:
    """Join the ranks' statistics, in such a way that a large mean cancels nothing."""
    channels = rows.shape[1] // 2
    means, variances, counts = rows.split([channels, channels, 1], dim=1)
    total = counts.sum()
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    offsets = means - mean
    return Statistics(mean, (shares * variances.addcmul(offsets, offsets)).sum(0), total)


def track(
    statistics: Statistics, running_mean: Tensor | None, running_var: Tensor | None, momentum: float | Tensor
) -> None:
    """Update the running statistics, as torch does."""
    mean, variance, count = statistics
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        unbiased = variance * (count / (count - 1).clamp(min=1))
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)

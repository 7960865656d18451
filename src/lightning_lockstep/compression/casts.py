"""Gradients sent as 16-bit floats.

Note [fp16 scales]
fp16 spans too few magnitudes for gradients: it overflows at 65520 and flushes 3e-8 to zero. So the ranks first agree on
the largest magnitude in each tensor, and divide the tensor by a scale that puts it just below 2**15. The scale is a
power of two, so that is exact. bf16 has the range of fp32, and needs none.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm import Group
from lightning_lockstep.compression.compressor import CompressedSize, Compressor
from lightning_lockstep.compression.packing import as_real, average

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_TOP = 2.0**15
# A flat input does not say where its tensors end, so each run of this many elements gets a scale.
_BLOCK = 1024


class Cast(Compressor):
    """Sends gradients as `dtype`. Those that have 16 bits already travel as they are."""

    allows_concurrent_calls = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        self.average([as_real(gradient) for gradient in gradients.values() if gradient.numel()], group)

    def average(self, tensors: Sequence[Tensor], group: Group) -> None:
        """Replace real tensors of one dtype by their means over `group`."""
        if not tensors or tensors[0].itemsize <= self.dtype.itemsize:
            average(tensors, group)
        elif self.dtype != torch.float16:
            average(tensors, group, self.dtype)
        else:
            extremes = torch.stack([extreme for tensor in tensors for extreme in torch.aminmax(tensor)])
            scales = _agree_on_scales(extremes.view(-1, 2).abs().amax(1), group)
            for tensor, inverse in zip(tensors, scales.reciprocal(), strict=True):
                tensor.mul_(inverse)
            average(tensors, group, self.dtype)
            for tensor, scale in zip(tensors, scales, strict=True):
                tensor.mul_(scale)

    @torch.no_grad()
    def reduce_scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        output = as_real(output).view(1, -1)
        input = as_real(input).view(group.size, output.numel())
        if input.itemsize <= self.dtype.itemsize or not input.numel():
            group.reduce_scatter(output, input, "mean")
        elif self.dtype != torch.float16:
            self._scatter(output, input, group)
        else:
            blocks = _blocks(input)
            peaks = torch.cat([torch.maximum(block.amax(2), -block.amin(2)) for block in blocks], dim=1)
            scales = _agree_on_scales(peaks, group).unsqueeze(2).split([block.shape[1] for block in blocks], dim=1)
            for block, scale in zip(blocks, scales, strict=True):
                block.mul_(scale.reciprocal())
            self._scatter(output, input, group)
            for block, scale in zip(_blocks(output), scales, strict=True):
                block.mul_(scale[group.rank])

    def all_reduce_size(self, shape: Sequence[int], numel: int, dtype: torch.dtype) -> CompressedSize:
        return CompressedSize(numel * min(dtype.itemsize, self.dtype.itemsize))

    def reduce_scatter_size(
        self, shape: Sequence[int], numel: int, dtype: torch.dtype, has_replicas: bool
    ) -> CompressedSize:
        return self.all_reduce_size(shape, numel, dtype)

    def _scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        received = torch.empty_like(output, dtype=self.dtype)
        group.reduce_scatter(received, input.to(self.dtype), "mean")
        output.copy_(received)


def _blocks(rows: Tensor) -> list[Tensor]:
    """Views of shape (row, block, element): the full blocks, and what is left over."""
    full = rows.shape[1] // _BLOCK
    views = [rows[:, : full * _BLOCK].unflatten(1, (full, _BLOCK)), rows[:, full * _BLOCK :].unsqueeze(1)]
    return [view for view in views if view.numel()]


def _agree_on_scales(peaks: Tensor, group: Group) -> Tensor:
    """Turn each rank's largest magnitudes into scales that all ranks have in common. See Note [fp16 scales].

    An infinite peak gives NaN, which marks all that it scales.
    """
    group.all_reduce(peaks, "max")
    peaks = (peaks / _TOP).clamp_min(torch.finfo(peaks.dtype).tiny)
    return peaks / torch.frexp(peaks).mantissa

"""Gradients sent as 16-bit floats.

Note [Units]
fp16 spans too few magnitudes for gradients: it overflows at 65520 and flushes 3e-8 to zero. So the ranks first agree on
the largest magnitude in each tensor, and send the tensor in units of a power of two that puts it just below 2**15.
Changing units is exact. bf16 has the range of fp32, and needs none.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_lockstep.comm import Group
from lightning_lockstep.compression.compressor import Compressor
from lightning_lockstep.compression.packing import as_real, average

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_TOP = 2.0**15
# A flat input does not say where its tensors end, so each run of this many elements gets a unit.
_BLOCK = 1024


class Cast(Compressor):
    """Gradients that have 16 bits already travel as they are."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        self.average([as_real(gradient) for gradient in gradients.values() if gradient.numel()], group)

    def average(self, tensors: Sequence[Tensor], group: Group) -> None:
        if not tensors or tensors[0].itemsize <= self.dtype.itemsize:
            average(tensors, group)
        elif self.dtype != torch.float16:
            average(tensors, group, self.dtype)
        else:
            extremes = torch.stack([extreme for tensor in tensors for extreme in torch.aminmax(tensor)])
            units = _agree_on_units(extremes.view(-1, 2).abs().amax(1), group)
            for tensor, inverse in zip(tensors, units.reciprocal(), strict=True):
                tensor.mul_(inverse)
            average(tensors, group, self.dtype)
            for tensor, unit in zip(tensors, units, strict=True):
                tensor.mul_(unit)

    @torch.no_grad()
    def reduce_scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        output, input = as_real(output).view(1, -1), as_real(input).view(group.size, as_real(output).numel())
        if input.itemsize <= self.dtype.itemsize or not input.numel():
            group.reduce_scatter(output, input, "mean")
        elif self.dtype != torch.float16:
            self._scatter(output, input, group)
        else:
            blocks = _blocks(input)
            peaks = torch.cat([torch.maximum(block.amax(2), -block.amin(2)) for block in blocks], dim=1)
            units = _agree_on_units(peaks, group).unsqueeze(2).split([block.shape[1] for block in blocks], dim=1)
            for block, unit in zip(blocks, units, strict=True):
                block.mul_(unit.reciprocal())
            self._scatter(output, input, group)
            for block, unit in zip(_blocks(output), units, strict=True):
                block.mul_(unit[group.rank])

    def _scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        received = torch.empty_like(output, dtype=self.dtype)
        group.reduce_scatter(received, input.to(self.dtype), "mean")
        output.copy_(received)


def _blocks(rows: Tensor) -> list[Tensor]:
    """Views of shape (row, block, element): the full blocks, and what is left over."""
    full = rows.shape[1] // _BLOCK
    views = [rows[:, : full * _BLOCK].unflatten(1, (full, _BLOCK)), rows[:, full * _BLOCK :].unsqueeze(1)]
    return [view for view in views if view.numel()]


def _agree_on_units(peaks: Tensor, group: Group) -> Tensor:
    """See Note [Units]. An infinite peak gives NaN, which marks all that it scales."""
    group.all_reduce(peaks, "max")
    peaks = (peaks / _TOP).clamp_min(torch.finfo(peaks.dtype).tiny)
    return peaks / torch.frexp(peaks).mantissa

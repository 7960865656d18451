"""The buffers that FSDP2 asks for, to pack weights and gradients in.

A device's allocator keeps freed memory for the next request. The CPU's hands it back to the system, or cuts it up for
small tensors. So our CPU transports keep a few buffers, and hand them out again when nobody else holds them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep import torch_compat

_SMALLEST_KEPT = 2**17  # bytes; the C library reuses smaller ones well


class Buffers:
    """It keeps only buffers of the size that was last asked for, so it never holds more than were in use at once."""

    def __init__(self, keeps: bool) -> None:
        self.keeps = keeps
        self._kept: list[Tensor] = []

    def take(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self.keeps or (length := math.prod(size)) * dtype.itemsize < _SMALLEST_KEPT:
            return torch.empty(size, dtype=dtype, device=device)
        self._kept = [kept for kept in self._kept if (len(kept), kept.dtype) == (length, dtype)]
        free = next((kept for kept in self._kept if not torch_compat.has_other_users(kept)), None)
        if free is None:
            with torch.inference_mode(False):
                free = torch.empty(length, dtype=dtype, device=device)
            self._kept.append(free)
        return free.view(size)

    def clear(self) -> None:
        self._kept = []

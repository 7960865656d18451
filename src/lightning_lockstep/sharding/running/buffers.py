"""Memory that passes from one unit to the next: FSDP2's packed buffers, and the gathered weights.

A device's allocator keeps freed memory for the next request. The CPU's hands it back to the system, or cuts it up for
small tensors, so that the process grows. Beside our CPU transports we therefore keep a little, and use it again.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.weights import Weights

SMALLEST_KEPT = 2**17  # bytes; the C library reuses smaller ones well


class Buffers:
    """Hands out buffers, and reuses those that nobody refers to any more.

    It keeps only buffers of the size that was last asked for, so it never holds more than were in use at once.
    """

    def __init__(self, keeps: bool) -> None:
        self.keeps = keeps
        self._kept: list[Tensor] = []

    def take(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self.keeps:
            return torch.empty(size, dtype=dtype, device=device)
        length = math.prod(size)
        if length * dtype.itemsize < SMALLEST_KEPT:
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


class SpareWeights:
    """The memory of the gathered weights that were freed last, for the next unit to gather into."""

    def __init__(self, keeps: bool) -> None:
        self._keeps = keeps and torch_compat.CAN_SWAP_MEMORY
        self._spares: list[torch.UntypedStorage] = []

    def take_from(self, weights: Weights) -> None:
        """Take the memory of copies that FSDP2 is about to free. If it does not, `give_to` puts it back."""
        if self._keeps and weights.copies and max(weights.nbytes) >= SMALLEST_KEPT:
            self._spares = [torch.UntypedStorage(0) for _ in weights.copies]
            for spare, copy in zip(self._spares, weights.copies, strict=True):
                torch_compat.swap_memory(spare, copy.untyped_storage())

    def give_to(self, weights: Weights) -> None:
        """Give the memory to copies of the same sizes that have none. FSDP2 then allocates only for the others."""
        spares, self._spares = self._spares, []
        for spare, copy, nbytes in zip(spares, weights.copies, weights.nbytes, strict=False):
            if spare.nbytes() == nbytes and not copy.untyped_storage().nbytes():
                torch_compat.swap_memory(spare, copy.untyped_storage())

    def clear(self) -> None:
        self._spares = []

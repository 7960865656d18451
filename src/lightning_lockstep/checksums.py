"""Checksums of tensors, by which ranks compare their copies without sending them."""

import functools
import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_lockstep.torch_compat import local_tensor

# The words that are hashed at once. A block stays in a CPU's cache, and is worth a kernel on other devices.
_BLOCK_ON_CPU = 2**16
_BLOCK_ON_DEVICE = 2**20


def checksums(tensors: Iterable[Tensor]) -> list[bytes]:
    """A checksum of this rank's values of each tensor. The host waits for the device.

    Each block is hashed on the tensor's own device: its 32-bit words are multiplied by random 64-bit keys, and summed.
    Two different blocks collide with a chance of at most 2^-32, whatever the difference is.
    """
    hasher_on = functools.cache(_BlockHasher)
    sums = []
    for tensor in tensors:
        words = _words(local_tensor(tensor).detach())  # it may be a copy, so only one is made at a time
        sums.append(hasher_on(words.device).sums(words))
    if not sums:
        return []
    joined = torch.cat([each.to(sums[0].device) for each in sums]).cpu()
    by_tensor = joined.split([len(each) for each in sums])
    return [hashlib.blake2b(repr(each.tolist()).encode(), digest_size=16).digest() for each in by_tensor]


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes: a flat view if it is contiguous, and otherwise a copy."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def _words(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        data = torch.cat([as_bytes(tensor.indices()), as_bytes(tensor.values())])
    else:
        data = as_bytes(tensor)
    if len(data) == 0 or len(data) % 4:
        return data
    if data.storage_offset() % 4:
        data = data.clone()
    return data.view(torch.int32)


class _BlockHasher:
    """Hashes tensors on one device. It brings there only as many keys as they need."""

    def __init__(self, device: torch.device) -> None:
        self._block = _BLOCK_ON_CPU if device.type == "cpu" else _BLOCK_ON_DEVICE
        self._keys = torch.empty(0, dtype=torch.int64, device=device)
        # One buffer serves all blocks. A new one for each would double the time on a CPU, and fragment its heap.
        self._products = torch.empty_like(self._keys)

    def sums(self, words: Tensor) -> Tensor:
        """One number for each block."""
        longest = min(len(words), self._block)
        if len(self._keys) < longest:
            self._keys = _keys(self._block)[:longest].to(words.device)
            self._products = torch.empty_like(self._keys)
        sums = []
        for block in words.split(self._block):
            products = self._products[: len(block)].copy_(block)
            products.mul_(self._keys[: len(block)])
            sums.append(products.sum())
        return torch.stack(sums)


@functools.cache
def _keys(count: int) -> Tensor:
    """The same in every process."""
    generator = torch.Generator().manual_seed(0)
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(-(2**63), None, generator=generator)

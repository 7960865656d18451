"""Loaded tensors stay on disk until they are copied to where they belong, one at a time.

A single file is mapped into memory, which gives ordinary tensors. A tensor in a folder lies in several files, so a
`StoredTensor` stands in for it.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_lockstep.checkpoint.pieces import is_dense, piece_of
from lightning_lockstep.layout import Box
from lightning_lockstep.trees import map_leaves

Chunk = tuple[Box, Callable[[], Tensor]]

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "nbytes", "is_meta", "is_quantized", "is_nested")
_NEEDS_NO_DATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")
}


class StoredTensor(Tensor):
    """Copying it into a tensor or a DTensor reads what is needed. Any other use reads it whole, and keeps it."""

    copies_into_shards = True
    _chunks: Sequence[Chunk]
    _kept: Tensor | None

    @staticmethod
    def __new__(cls: type["StoredTensor"], shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[Chunk]) -> Any:
        stored = torch.empty((), dtype=dtype, device="cpu").expand(tuple(shape)).as_subclass(cls)
        stored._chunks, stored._kept = chunks, None
        return stored

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_DATA:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if _is_plain_copy(func, args):
            return copy_into(*args)
        args, kwargs = map_leaves(lambda _, leaf: leaf._keep() if isinstance(leaf, cls) else leaf, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._keep().__reduce_ex__(protocol)

    def _keep(self) -> Tensor:
        if self._kept is None:
            self._kept = in_memory(self)
        return self._kept


class StreamingCopies(TorchFunctionMode):
    """Inside, `copy_` is `copy_into`, so that a module's own `load_state_dict` and hooks can do the loading."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return copy_into(*args) if _is_plain_copy(func, args) else func(*args, **kwargs or {})


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Fill a tensor, or this rank's part of a DTensor, from one of the same whole shape."""
    piece = piece_of(target)
    if isinstance(source, DTensor):
        local = piece_of(source).local
        piece.local.copy_(local)
        release(local)
    else:
        read_box(source, piece.box, piece.local)
    return target


def read_box(source: Tensor, box: Box, out: Tensor) -> Tensor:
    if isinstance(source, StoredTensor):
        if source._kept is None:
            for held, read in source._chunks:
                if (common := held.overlap(box)) is not None:
                    common.view(out, box).copy_(common.view(read(), held))
            return out
        source = source._kept
    out.copy_(box.view(source))
    release(source)
    return out


def in_memory(tree: Any) -> Any:
    """With tensors that no longer depend on any file. Tied ones stay tied."""
    copies: dict[object, Tensor] = {}

    def read(keys: object, leaf: Any) -> Any:
        if not is_on_disk(leaf):
            return leaf
        if (same := identity(leaf)) not in copies:
            copy = read_box(leaf, Box.whole(leaf.shape), torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"))
            if not isinstance(leaf, StoredTensor):
                copy = type(leaf)(copy) if isinstance(leaf, torch.nn.Parameter) else copy
                copy.requires_grad_(leaf.requires_grad)
            copies[same] = copy
        return copies[same]

    with torch.no_grad():
        return map_leaves(read, tree)


def is_on_disk(value: Any) -> bool:
    # Memory that torch did not allocate, such as a mapped file, cannot be resized.
    return isinstance(value, StoredTensor) or (is_dense(value) and not value.untyped_storage().resizable())


def identity(tensor: Tensor) -> object:
    """Equal for tensors that are one and the same, such as tied weights."""
    if isinstance(tensor, StoredTensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def _is_plain_copy(func: Any, args: Any) -> bool:
    if func is not Tensor.copy_ or len(args) != 2:
        return False
    target, source = args
    if isinstance(source, DTensor):
        alike = isinstance(target, DTensor) and piece_of(target).box == piece_of(source).box
    else:
        alike = (is_dense(target) or isinstance(target, DTensor)) and (is_dense(source) or type(source) is StoredTensor)
    return alike and target.shape == source.shape


def release(tensor: Tensor) -> None:
    """Give back the pages of a mapped file. They return on their own if the tensor is read again."""
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.device.type != "cpu":
        return
    first = storage.data_ptr() // mmap.PAGESIZE
    count = -(-(storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE) - first
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        # A page that a hook has edited exists in memory only, and must stay. The top three bits of its entry say so.
        kinds = {byte >> 5 for byte in set(os.pread(pagemap.fileno(), 8 * count, 8 * first)[7::8])}
        absent, present_from_file = 0b000, 0b101
        if present_from_file in kinds and kinds <= {absent, present_from_file}:
            address, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)

"""Loaded tensors stay on disk until they are copied to where they belong, one at a time.

A single file is mapped into memory, which gives ordinary tensors. A tensor in a folder lies in several files, so a
`StoredTensor` takes its place.
"""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_lockstep.checkpoint.pieces import is_dense, piece_of
from lightning_lockstep.layout import Box, is_sharded
from lightning_lockstep.trees import map_leaves

T = TypeVar("T")

# An entry of /proc/self/pagemap has eight bytes. Its top three bits say where the page is.
_PAGEMAP_ENTRY_BYTES = 8
_PAGE_ABSENT = 0b000
_PAGE_FROM_FILE = 0b101

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "nbytes", "is_meta", "is_quantized", "is_nested")
_NEEDS_NO_DATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")
}


class StoredChunk(NamedTuple):
    """A block of a stored tensor, and a function that reads it."""

    box: Box
    read: Callable[[], Tensor]


class StoredTensor(Tensor):
    """A tensor whose values are still in a folder's files.

    Copying it into a tensor or a DTensor reads what is needed. Any other use reads it whole, and keeps it.
    """

    copies_into_shards = True
    _chunks: Sequence[StoredChunk]
    _kept: Tensor | None

    @staticmethod
    def __new__(
        cls: type["StoredTensor"], shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[StoredChunk]
    ) -> "StoredTensor":
        stored = torch.empty((), dtype=dtype, device="cpu").expand(tuple(shape)).as_subclass(cls)
        stored._chunks = chunks
        stored._kept = None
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
    if is_sharded(source):
        local = piece_of(source).local
        piece.local.copy_(local)
        release(local)
    else:
        read_box(source, piece.box, piece.local)
    return target


def read_box(source: Tensor, box: Box, out: Tensor) -> Tensor:
    """Copy one box of a whole tensor, which may be on disk, into `out`."""
    if isinstance(source, StoredTensor):
        if source._kept is None:
            for chunk in source._chunks:
                common = chunk.box.overlap(box)
                if common is not None:
                    common.view(out, box).copy_(common.view(chunk.read(), chunk.box))
            return out
        source = source._kept
    out.copy_(box.view(source))
    release(source)
    return out


def in_memory(tree: T) -> T:
    """Read the tree's tensors, so that they no longer depend on any file. Tied ones stay tied."""
    copies: dict[object, Tensor] = {}

    def read(keys: object, leaf: object) -> object:
        if not is_on_disk(leaf):
            return leaf
        same = identity(leaf)
        if same not in copies:
            copy = read_box(leaf, Box.whole(leaf.shape), torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"))
            if not isinstance(leaf, StoredTensor):
                copy = type(leaf)(copy) if isinstance(leaf, torch.nn.Parameter) else copy
                copy.requires_grad_(leaf.requires_grad)
            copies[same] = copy
        return copies[same]

    with torch.no_grad():
        result: T = map_leaves(read, tree)
    return result


def is_on_disk(value: object) -> TypeGuard[Tensor]:
    # Memory that torch did not allocate, such as a mapped file, cannot be resized.
    return isinstance(value, StoredTensor) or (is_dense(value) and not value.untyped_storage().resizable())


def identity(tensor: Tensor) -> object:
    """A key that is equal for tensors that are one and the same, such as tied weights."""
    if isinstance(tensor, StoredTensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def _is_plain_copy(func: object, args: Sequence[Tensor]) -> bool:
    """Whether the call is a `copy_` that `copy_into` can do: one without broadcasting or a change of layout."""
    if func is not Tensor.copy_ or len(args) != 2:
        return False
    target, source = args
    if is_sharded(source):
        alike = is_sharded(target) and piece_of(target).box == piece_of(source).box
    else:
        alike = (is_dense(target) or is_sharded(target)) and (is_dense(source) or type(source) is StoredTensor)
    return alike and target.shape == source.shape


def release(tensor: Tensor) -> None:
    """Give back the pages of a mapped file. They return on their own if the tensor is read again."""
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.device.type != "cpu":
        return
    first, offset = divmod(storage.data_ptr(), mmap.PAGESIZE)
    count = math.ceil((offset + storage.nbytes()) / mmap.PAGESIZE)
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(_PAGEMAP_ENTRY_BYTES * first)
        entries = pagemap.read(_PAGEMAP_ENTRY_BYTES * count)
        top_bytes = set(entries[_PAGEMAP_ENTRY_BYTES - 1 :: _PAGEMAP_ENTRY_BYTES])
        states = {byte >> 5 for byte in top_bytes}
        # A page that a hook has edited exists in memory only, and must stay.
        if _PAGE_FROM_FILE in states and states <= {_PAGE_ABSENT, _PAGE_FROM_FILE}:
            address = ctypes.c_void_p(first * mmap.PAGESIZE)
            size = ctypes.c_size_t(count * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)

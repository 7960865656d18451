"""A copy of what this rank supplies to a checkpoint, so that training can go on while it is written."""

import contextlib
import copy
import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_lockstep.checkpoint.contents import SaveContents
from lightning_lockstep.checkpoint.pieces import as_words, is_dense
from lightning_lockstep.trees import leaves

_ALIGNMENT = 64
# Linux's number, which Python's mmap does not name.
_MADV_WIPEONFORK = 18


class Snapshot:
    """One block of memory, kept from save to save: getting fresh pages takes longer than filling them."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._readers: weakref.WeakSet[SaveContents] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_used = False

    def reserve(self, size: int) -> None:
        """Get the pages ahead of the first snapshot, in another thread. If memory is short, the snapshot says so."""
        with self._lock, contextlib.suppress(OSError):
            if not self._is_used:
                pages = torch.frombuffer(self._make_room(size), dtype=torch.uint8)
                ctypes.memset(pages.data_ptr(), 0, size)

    def take(self, contents: SaveContents, wait_for_readers: Callable[[], None]) -> None:
        """Turn the contents' tensors into copies. If nothing has changed, as with `save_last`, the last ones serve."""
        # `deepcopy` refuses a tensor that is inside an autograd graph.
        in_graphs = [leaf for _, leaf in leaves(contents.skeleton) if is_dense(leaf) and not leaf.is_leaf]
        contents.skeleton = copy.deepcopy(
            contents.skeleton, {id(tensor): tensor.detach().clone() for tensor in in_graphs}
        )
        earlier = next(iter(self._readers), None)
        if earlier is not None and _supply_the_same(contents, earlier):
            for entry, old in zip(contents.entries, earlier.entries, strict=True):
                entry.local = old.local
        else:
            if earlier is not None:
                wait_for_readers()
            self._readers.clear()
            with self._lock:
                self._is_used = True
                self._copy(contents)
        self._readers.add(contents)

    def _copy(self, contents: SaveContents) -> None:
        own = [(entry, entry.local) for entry in contents.entries if entry.local is not None]
        sizes = [math.ceil(local.nbytes / _ALIGNMENT) * _ALIGNMENT for _, local in own]
        memory = self._make_room(sum(sizes))
        offset = 0
        for (entry, local), size in zip(own, sizes, strict=True):
            room = torch.frombuffer(memory, dtype=torch.uint8, count=local.nbytes, offset=offset)
            entry.local = room.view(local.dtype).view(local.shape).copy_(local)
            offset += size

    def _make_room(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            # Pages that are never touched cost nothing, and spare us a new block if a little more is needed.
            self._memory = mmap.mmap(-1, size + size // 4 + mmap.PAGESIZE, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
            _keep_from_forks(self._memory)
        return self._memory


def _keep_from_forks(memory: mmap.mmap) -> None:
    """Give a forked process, such as a loader's worker, zeros in place of these pages.

    Otherwise it would keep the old snapshot alive, and the next one would have to copy every page first. With
    MADV_DONTFORK the child could reuse the addresses, and would unmap them when it collects its copy of `memory`.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel before 4.14
            memory.madvise(_MADV_WIPEONFORK)


def _supply_the_same(contents: SaveContents, other: SaveContents) -> bool:
    """Whether this rank supplies the same bits to both."""

    def same(one: Tensor | None, two: Tensor | None) -> bool:
        if one is None or two is None:
            return one is two
        alike = one.shape == two.shape and one.dtype == two.dtype
        return alike and torch.equal(as_words(one.cpu()), as_words(two))

    pairs = zip(contents.entries, other.entries, strict=False)
    return len(contents.entries) == len(other.entries) and all(same(one.local, two.local) for one, two in pairs)

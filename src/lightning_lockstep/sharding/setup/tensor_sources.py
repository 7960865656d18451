"""Tensors that are made of saved ones, and of which any part can be read alone.

Note [Reading converted weights]
Transformers converts weights with functions of whole tensors: it stacks the experts' matrices, or splits and permutes
a projection. We run such a function once on the meta device, and record what it does. Each of its results is then a
`TensorSource`: plain data that says where each value lies in the files. A rank asks that for its own rows only.
The few functions that do arithmetic cannot be recorded. Each rank runs those on whole tensors, one function at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import Box
from lightning_lockstep.sharding.setup.weight_files import SavedTensor


class TensorSource(Protocol):
    """Where a tensor's values are."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Box) -> Tensor:
        """The values in `box`, which is not empty."""

    def origins(self) -> Iterator[SavedTensor]:
        """The saved tensors that it is made of."""


@dataclass(frozen=True)
class _Concatenation:
    """The `parts`, one after another along `dim`."""

    parts: tuple[TensorSource, ...]
    dim: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, box: Box) -> Tensor:
        values = torch.empty(box.sizes, dtype=self.dtype, device="cpu")
        corner = [0] * len(self.shape)
        for part in self.parts:
            wanted = box.overlap(Box(tuple(corner), part.shape))
            if wanted is not None:
                offsets = tuple(offset - start for offset, start in zip(wanted.offsets, corner, strict=True))
                wanted.view(values, held=box).copy_(part.read(Box(offsets, wanted.sizes)))
            corner[self.dim] += part.shape[self.dim]
        return values

    def origins(self) -> Iterator[SavedTensor]:
        for part in self.parts:
            yield from part.origins()


@dataclass(frozen=True)
class _Strided:
    """Any view of a contiguous `base`: a slice, a transposition or another shape."""

    base: TensorSource
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def read(self, box: Box) -> Tensor:
        first = self.offset + _position(box.offsets, self.strides)
        last = first + _position([size - 1 for size in box.sizes], self.strides)
        run = _run_around(first, last, self.base.shape)
        values = self.base.read(run).contiguous().view(-1)
        skipped = first - _position(run.offsets, _contiguous_strides(self.base.shape))
        return values[skipped:].as_strided(box.sizes, self.strides)

    def origins(self) -> Iterator[SavedTensor]:
        return self.base.origins()


class SourceRecorder(torch_compat.DispatchMode):
    """Inside it, functions work on stand-ins for sources. See Note [Reading converted weights].

    Views, copies and concatenations are recorded. Any other operation on a stand-in raises `NotImplementedError`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[torch.UntypedStorage, TensorSource] = {}

    def stand_in(self, source: TensorSource, dtype: torch.dtype) -> Tensor:
        """A contiguous tensor on the meta device that stands for `source`."""
        tensor = torch.empty(source.shape, dtype=dtype, device="meta")
        self._by_storage[tensor.untyped_storage()] = source
        return tensor

    def source_of(self, tensor: Tensor) -> TensorSource:
        """The source of a stand-in, or of a view of one."""
        if not self._is_stand_in(tensor):
            raise NotImplementedError("it uses values that are not in the files")
        base = self._by_storage[tensor.untyped_storage()]
        if tensor.shape == base.shape and tensor.is_contiguous():
            return base
        return _Strided(base, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        recorders: dict[str, Callable[..., Tensor]] = {"cat": self._cat, "stack": self._stack, "clone": self._clone}
        inputs = [each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])]
        if not any(map(self._is_stand_in, inputs)):
            return func(*args, **kwargs)
        if name in recorders and "out" not in kwargs:
            return recorders[name](*args, **kwargs)
        # `reshape` ends in `_unsafe_view` where it has to copy.
        if (func.is_view or name == "_unsafe_view") and func is not torch.ops.aten.view.dtype:
            return func(*args, **kwargs)
        raise NotImplementedError(f"it uses {func}")

    def _is_stand_in(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_meta and value.untyped_storage() in self._by_storage

    def _clone(self, tensor: Tensor, memory_format: object = None) -> Tensor:
        return self.stand_in(self.source_of(tensor), tensor.dtype)

    def _stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self._cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        joined = torch.cat(list(tensors), dim)
        parts = tuple(self.source_of(tensor) for tensor in tensors if tensor.numel())
        return self.stand_in(_Concatenation(parts, dim % joined.ndim, tuple(joined.shape), joined.dtype), joined.dtype)


def _position(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(place * stride for place, stride in zip(index, strides, strict=True))


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _run_around(first: int, last: int, shape: Sequence[int]) -> Box:
    """The smallest box that is one run of a contiguous tensor, and has the elements from `first` to `last`."""
    offsets = [0] * len(shape)
    sizes = list(shape)
    for dim, stride in enumerate(_contiguous_strides(shape)):
        offsets[dim], first = divmod(first, stride)
        end, last = divmod(last, stride)
        sizes[dim] = end - offsets[dim] + 1
        if sizes[dim] > 1:
            break
    return Box(tuple(offsets), tuple(sizes))

"""The operations that would have given a meta tensor its values, and their replay.

Note [Histories]
A history belongs to a storage, so it has the writes through every view, and through `.data`. A random operation keeps
its generator's state. So any one tensor can be computed alone, from only the operations that it depends on.
"""

import enum
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches
from lightning_lockstep.trees import leaves_of_type, map_type

_LARGEST_COPIED_INPUT = 2**20  # elements
_WIDEST_ELEMENT = 16  # bytes

_numbers = itertools.count()
_histories: weakref.WeakKeyDictionary[torch.UntypedStorage, "History"] = weakref.WeakKeyDictionary()


def next_number() -> int:
    """Operations are numbered in the order in which they ran."""
    return next(_numbers)


class Contents(enum.Enum):
    UNRECORDED = enum.auto()  # it was made while nothing was recorded
    EMPTY = enum.auto()  # it comes from `torch.empty`, and would have no values on a device either
    KNOWN = enum.auto()
    LOST = enum.auto()  # unrecorded values went into known ones, or took their place


class Heir(NamedTuple):
    """The parameter or buffer that set-up gives a storage's values to, and its place in that storage."""

    name: str
    tensor: weakref.ref[Tensor]
    view: "MetaView"


@dataclass(eq=False)
class History:
    """All writes to one storage, in order."""

    contents: Contents = Contents.UNRECORDED
    nbytes: int = 0
    writes: list["Operation"] = field(default_factory=list)
    # See Note [Leftover tensors] for the rest.
    is_registered: bool = False  # a parameter or a buffer uses it
    heir: Heir | None = None
    memory: Tensor | None = None  # the real bytes, once a tensor that uses it has got its values


@dataclass(frozen=True)
class MetaView:
    """The place of a meta tensor in its storage."""

    history: History
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_conjugate: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "MetaView":
        storage = tensor.untyped_storage()
        history = _histories.setdefault(storage, History())
        history.nbytes = max(history.nbytes, storage.nbytes())
        return cls(history, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.is_conj())

    @property
    def covers_storage(self) -> bool:
        return self.shape.numel() * self.dtype.itemsize == self.history.nbytes and 0 not in self.stride

    def in_memory(self, memory: dict[History, Tensor], device: torch.device) -> Tensor:
        """The real tensor that stands for this one. Its storage is added to `memory` if it is new."""
        if self.history not in memory:
            nbytes = math.ceil(self.history.nbytes / _WIDEST_ELEMENT) * _WIDEST_ELEMENT
            memory[self.history] = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        tensor = memory[self.history].view(self.dtype).as_strided(self.shape, self.stride, self.offset)
        return tensor.conj() if self.is_conjugate else tensor


class RealInput:
    """A real tensor that an operation has read. A large one is not copied, so it must stay as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.clone() if tensor.numel() <= _LARGEST_COPIED_INPUT else tensor
        self._write_count = torch_compat.write_count(self._tensor)

    def read(self) -> Tensor:
        if torch_compat.write_count(self._tensor) != self._write_count:
            raise RuntimeError(
                f"A tensor of shape {tuple(self._tensor.shape)} was changed after its values went into one on the meta "
                "device. Give the model a clone() of it."
            )
        return self._tensor


@dataclass(frozen=True)
class RandomSource:
    """A generator of the user's, or else the global one of a device."""

    device: torch.device
    generator: torch.Generator | None = None

    def get_state(self) -> Tensor:
        if self.generator is not None:
            return self.generator.get_state()
        if self.device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        if self.generator is not None:
            self.generator.set_state(state)
        elif self.device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(self.device).set_rng_state(state, self.device)


@dataclass(eq=False)
class Operation:
    """One call of an operator. In its arguments, a `MetaView` or a `RealInput` stands for each tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device  # where it would have run
    reads: list[MetaView]  # the arguments whose values matter
    changes: list[MetaView]  # the arguments that it writes to
    results: dict[int, MetaView]  # the new tensors, by their place among those that it returns
    random_state: Tensor | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    number: int = field(default_factory=next_number)

    @property
    def written(self) -> list[MetaView]:
        return [*self.changes, *self.results.values()]

    @property
    def reads_known_values(self) -> bool:
        return all(view.history.contents is Contents.KNOWN for view in self.reads)

    @property
    def random_source(self) -> RandomSource:
        generators = leaves_of_type((self.args, self.kwargs), torch.Generator)
        return RandomSource(self.device, *generators)

    def replaces(self, history: History) -> bool:
        """Whether the storage's earlier values no longer matter after it."""
        if any(view.history is history for view in self.results.values()):
            return True
        if any(view.history is history for view in self.reads):
            return False
        return any(view.history is history and view.covers_storage for view in self.changes)

    def repeats(self, other: "Operation") -> bool:
        """Whether both call one operator with the same numbers, on any tensors."""
        return self.operator is other.operator and self._numbers() == other._numbers()

    def _numbers(self) -> list[float]:
        return leaves_of_type((self.args, self.kwargs), float)

    def draw(self) -> None:
        """Run a random operation on scratch memory, to move its generator on as a real tensor would."""
        self.random_state = self.random_source.get_state()
        memory = _replay(self.reads, before=self.number)
        self._call(memory)

    def call_with_values(self) -> Any:
        """Run an operation whose result leaves the meta device, and return that."""
        return self._call(_replay(self.reads, before=self.number))

    def call_for_shapes(self) -> Any:
        """Run an operation that the meta device cannot, and return meta tensors like its results."""
        source = self.random_source
        with Patches() as patches:
            patches.callback(source.set_state, source.get_state())
            result = self.call_with_values()
        return map_type(result, Tensor, lambda tensor: torch.empty_like(tensor, device="meta"))

    def replay(self, memory: dict[History, Tensor]) -> None:
        with Patches() as patches:
            if self.random_state is not None:
                source = self.random_source
                patches.callback(source.set_state, source.get_state())
                source.set_state(self.random_state)
            returned = leaves_of_type(self._call(memory), Tensor)
        for place, view in self.results.items():
            view.in_memory(memory, self.device).copy_(returned[place])

    def _call(self, memory: dict[History, Tensor]) -> Any:
        arguments = map_type((self.args, self.kwargs), MetaView, lambda view: view.in_memory(memory, self.device))
        arguments = map_type(arguments, RealInput, RealInput.read)
        args, kwargs = map_type(arguments, torch.device, lambda given: self.device if given.type == "meta" else given)
        with Patches() as patches:
            patches.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            return self.operator(*args, **kwargs)


def is_recordable(tensor: Tensor) -> bool:
    """Whether it is a meta tensor with a storage of its own, unlike a sparse or a sharded one."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.device.type == "meta" and tensor.layout is torch.strided


def history_of(tensor: Tensor) -> History | None:
    """None unless a write to the tensor was recorded."""
    history = _histories.get(tensor.untyped_storage()) if is_recordable(tensor) else None
    return history if history is not None and history.writes else None


def living_histories() -> list[History]:
    return list(_histories.values())


def values_of(view: MetaView) -> Tensor:
    """Compute what the tensor would hold now, on the device where it would be."""
    with torch_compat.without_function_hooks(), torch.no_grad():
        return view.in_memory(_replay([view]), view.history.writes[-1].device)


def memory_of(view: MetaView) -> Tensor:
    """Compute the bytes of the tensor's whole storage."""
    with torch_compat.without_function_hooks(), torch.no_grad():
        return _replay([view])[view.history]


def operations_behind(histories: Iterable[History], before: float = math.inf) -> list[Operation]:
    """List, in order, the operations that gave these storages the values they had before a given one's number."""
    needed: set[Operation] = set()
    pending = [(history, before) for history in histories]
    while pending:
        history, limit = pending.pop()
        for operation in writes_that_last(history, limit):
            if operation not in needed:
                needed.add(operation)
                pending += [(view.history, operation.number) for view in operation.reads if view.history is not history]
    return sorted(needed, key=lambda operation: operation.number)


def writes_that_last(history: History, before: float) -> Iterator[Operation]:
    """The writes before a given number whose values may remain, the latest first."""
    for operation in reversed(history.writes):
        if operation.number < before:
            yield operation
            if operation.replaces(history):
                return


def _replay(wanted: list[MetaView], before: float = math.inf) -> dict[History, Tensor]:
    """Return the memory of the `wanted` tensors. All other memory is freed after its last use."""
    kept = {view.history for view in wanted}
    operations = _each_as_late_as_possible(operations_behind(kept, before))
    last_uses = {view.history: each for each in operations for view in (*each.reads, *each.written)}
    memory: dict[History, Tensor] = {}
    for operation in operations:
        operation.replay(memory)
        for history in memory.keys() - kept:
            if last_uses.get(history, operation) is operation:
                del memory[history]
    return memory


def _each_as_late_as_possible(operations: list[Operation]) -> list[Operation]:
    """Reorder them so that few tensors are alive at once. Those that use one storage keep their order."""
    latest: dict[History, Operation] = {}
    must_follow: dict[Operation, list[Operation]] = {}
    for operation in operations:
        histories = {view.history for view in (*operation.reads, *operation.written)}
        earlier = {latest[history] for history in histories if history in latest}
        must_follow[operation] = sorted(earlier, key=lambda each: each.number)
        latest |= dict.fromkeys(histories, operation)

    ordered: dict[Operation, None] = {}
    stack = list(operations)
    while stack:
        waiting = [each for each in must_follow[stack[-1]] if each not in ordered]
        if waiting:
            stack += waiting
        else:
            ordered[stack.pop()] = None
    return list(ordered)

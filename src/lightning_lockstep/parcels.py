"""Exchanges values of any size between the ranks.

Note [Parcels]
The control channel relays each message over log N hops of plain TCP, so it must carry nothing that grows with the
user's data. A value is therefore packed into two runs of bytes. One has its tensors that lie on the device, and they
stay there. The other has its CPU tensors and the pickle of all the rest. The sync point carries their sizes, and the
bytes follow by the device's backend. A short run on the host travels with the sync point, and needs no collective.
"""

import functools
import io
import pickle
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.comm import messages
from lightning_lockstep.comm.staging import gather_bytes
from lightning_lockstep.comm.transport import bytes_of
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import Ranks

T = TypeVar("T")

_SHORT_BYTES = 4096
_HOST = torch.device("cpu")


class _Label(NamedTuple):
    """What a sync point carries of a rank's parcel."""

    pickle_bytes: int = 0
    # How many bytes follow by the backend.
    host_bytes: int = 0
    device_bytes: int = 0
    # The run on the host, if it is short.
    enclosed: bytes = b""


class _Parcel(NamedTuple):
    # It ends with the pickle.
    on_host: Tensor
    on_device: Tensor
    pickle_bytes: int


@torch_compat.never_compiled
def gather(context: ParallelContext, ranks: Ranks, name: str, value: T, *, any_object: bool = False) -> list[T]:
    """A sync point of all ranks. It returns one value for each place in a group of `ranks`. See Note [Parcels].

    The values are plain data, unless `any_object` lets the user's own objects in. See Note [Plain data].
    """
    is_wanted = context.dims.model.rank in ranks.partition[0]
    parcel = _pack(value, context.device, any_object) if is_wanted else _no_parcel(context.device)
    return [_unpack(theirs, any_object) for theirs in ranks.pick(_exchange(context, name, parcel))]


@torch_compat.never_compiled
def broadcast(context: ParallelContext, name: str, value: T, source: int = 0, *, any_object: bool = False) -> T:
    """Like `gather`, but it returns the `source` rank's value. The other ranks' values are not sent."""
    if context.dims.model.rank == source:
        _exchange(context, name, _pack(value, context.device, any_object))
        return value
    return cast(T, _unpack(_exchange(context, name, _no_parcel(context.device))[source], any_object))


def all_gather(context: ParallelContext, ranks: Ranks, table: Tensor, mine: Tensor) -> None:
    """Like `Group.all_gather`. A large CPU tensor goes by way of the device, where only that has a fast backend."""
    group = context.group(ranks, mine.device)
    if not (group.is_channel and mine.nbytes > _SHORT_BYTES and context.device.type != "cpu"):
        group.all_gather(table, mine)
        return
    everyones = gather_bytes(context.group(ranks), as_bytes(mine.detach()), [mine.nbytes] * group.size)
    for row, theirs in zip(as_bytes(table).view(group.size, -1), everyones, strict=True):
        row.copy_(theirs)


def _exchange(context: ParallelContext, name: str, parcel: _Parcel) -> list[_Parcel]:
    """Return the parcel of each rank in the world."""
    on_host = parcel.on_host
    enclosed = b""
    if len(on_host) <= _SHORT_BYTES:
        enclosed = bytes(bytes_of(on_host))
        on_host = on_host[:0]
    labels = context.control.sync(name, _Label(parcel.pickle_bytes, len(on_host), len(parcel.on_device), enclosed))
    on_hosts = _gather_runs(context, on_host, [label.host_bytes for label in labels])
    on_devices = _gather_runs(context, parcel.on_device, [label.device_bytes for label in labels])
    return [
        _Parcel(messages.as_tensor(label.enclosed) if label.enclosed else host_run, device_run, label.pickle_bytes)
        for label, host_run, device_run in zip(labels, on_hosts, on_devices, strict=True)
    ]


def _gather_runs(context: ParallelContext, mine: Tensor, sizes: list[int]) -> list[Tensor]:
    if not any(sizes):
        return [mine] * len(sizes)
    return gather_bytes(context.group(context.dims.model), mine, sizes)


def _no_parcel(device: torch.device) -> _Parcel:
    return _Parcel(_joined([], _HOST), _joined([], device), 0)


def _pack(value: object, device: torch.device, any_object: bool) -> _Parcel:
    stream = io.BytesIO()
    packer = _Packer(stream, device, any_object)
    packer.dump(value)
    on_host = _joined([*packer.on_host.parts, messages.as_tensor(stream.getvalue())], _HOST)
    return _Parcel(on_host, _joined(packer.on_device.parts, device), stream.tell())


def _joined(parts: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)


def _unpack(parcel: _Parcel, any_object: bool) -> Any:
    pickled = bytes_of(parcel.on_host)[-parcel.pickle_bytes :]
    return _Unpacker(io.BytesIO(pickled), parcel, any_object).load()


class _ByteRun:
    """The bytes of some tensors, one after the other."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self._length = 0

    def add(self, tensor: Tensor) -> tuple[int, int]:
        """Return where its bytes begin and end."""
        start = self._length
        self.parts.append(as_bytes(tensor))
        self._length += tensor.nbytes
        return start, self._length


class _Packer(messages.PlainPickler):
    """Leaves the tensors' bytes out of the pickle."""

    def __init__(self, stream: io.BytesIO, device: torch.device, any_object: bool) -> None:
        super().__init__(stream)
        self.on_host = _ByteRun()
        self.on_device = _ByteRun()
        self._device = device
        self._any_object = any_object

    def reducer_override(self, value: Any) -> Any:
        if messages.is_plain_tensor(value) and value.device.type in ("cpu", self._device.type):
            span = self.on_host.add(value) if value.is_cpu else self.on_device.add(value.to(self._device))
            return _take_tensor, (value.is_cpu, *span, value.dtype, tuple(value.shape))
        if self._any_object or value is _take_tensor:
            return NotImplemented
        return super().reducer_override(value)


class _Unpacker(messages.PlainUnpickler):
    def __init__(self, stream: io.BytesIO, parcel: _Parcel, any_object: bool) -> None:
        super().__init__(stream)
        self._parcel = parcel
        self._any_object = any_object

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _take_tensor.__name__):
            return functools.partial(_take_tensor, self._parcel)
        if self._any_object:
            return pickle.Unpickler.find_class(self, module, name)
        return super().find_class(module, name)


def _take_tensor(
    parcel: _Parcel, is_on_host: bool, start: int, end: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> Tensor:
    """A pickle calls it without the first argument, which `_Unpacker` fills in."""
    run = parcel.on_host if is_on_host else parcel.on_device
    return messages.tensor_from(run[start:end], dtype, shape)

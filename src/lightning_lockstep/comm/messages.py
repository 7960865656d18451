"""Turns what the ranks tell each other into bytes, and back.

Note [Plain data]
Whoever can write to torch's store can pose as a rank, and a pickle can name any function to call. So what comes from
the store or a socket is read by `loads`, which imports nothing and calls only the few builders in `_ALLOWED`.

Plain data is Python's own values and containers, members of enums, NumPy's and torch's arrays of numbers, torch's
dtypes and sizes, and this package's named tuples and dataclasses. Only a call that carries the user's own objects opens
a full pickle, and the rank that receives decides that by the call that it is in, never by the message.
"""

import dataclasses
import enum
import functools
import io
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.comm.transport import bytes_of

_PACKAGE = "lightning_lockstep."
_NUMPY_CODES = "?bBhHiIlLqQefdFDU"  # truth values, numbers and text
_VALUES_OF_SUBCLASSES: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


class NotPlain(pickle.UnpicklingError):
    """A message holds more than plain data."""


def dumps(value: object) -> bytes:
    """Encode plain data. A tensor arrives on the CPU, and a subclass of str, int or float as its value."""
    stream = io.BytesIO()
    PlainPickler(stream).dump(value)
    return stream.getvalue()


def dumps_if_plain(value: object) -> bytes | None:
    """Encode a value, or return None unless `loads` would give it back as it is."""
    stream = io.BytesIO()
    pickler = PlainPickler(stream)
    pickler.dump(value)
    return stream.getvalue() if pickler.is_exact else None


def loads(data: bytes | bytearray) -> Any:
    """Decode plain data, and raise `NotPlain` for anything else. See Note [Plain data]."""
    return PlainUnpickler(io.BytesIO(data)).load()


def loads_each(messages: Sequence[bytes]) -> list[Any]:
    """Decode one message of each rank. Equal ones are decoded once and give one object, so do not edit it."""
    values = {message: loads(message) for message in dict.fromkeys(messages)}
    return list(map(values.__getitem__, messages))


def is_plain_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor that is nothing more than its dtype, shape, device and bytes."""
    return _has_bytes(value) and value.is_contiguous() and not value.requires_grad and not vars(value)


def _has_bytes(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_quantized or value.is_nested)


def tensor_from(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Make a tensor with a storage of its own from its bytes, on their device."""
    tensor = torch.empty(shape, dtype=dtype, device=data.device)
    as_bytes(tensor).copy_(data)
    return tensor


def as_tensor(data: bytes) -> Tensor:
    """Copy bytes into a CPU tensor."""
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    bytes_of(tensor)[:] = data
    return tensor


class PlainPickler(pickle.Pickler):
    """Writes plain data as calls of our builders. It writes other objects as usual, so all ranks refuse them alike."""

    is_exact = True

    def reducer_override(self, value: Any) -> Any:
        """pickle asks this for all but Python's own values and containers."""
        kind: Any = type(value)
        if _is_message_type(kind):
            fields = tuple(value) if isinstance(value, tuple) else vars(value)
            return _message, (kind.__module__, kind.__qualname__, fields)
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return _member, (kind.__module__, kind.__qualname__, value.name)
        if isinstance(value, np.generic) and value.dtype.char in _NUMPY_CODES:
            return _scalar, (value.dtype.char, value.item())
        if kind is np.ndarray and value.dtype.char in _NUMPY_CODES:
            return _array, (value.dtype.str, value.shape, value.tobytes())
        if _has_bytes(value):
            self.is_exact &= value.is_cpu and is_plain_tensor(value)
            data = as_bytes(value.detach().cpu())
            return _tensor, (value.dtype, tuple(value.shape), bytes(bytes_of(data)))
        if kind is torch.dtype or kind in _PLAIN_CLASSES or any(value is each for each in _ALLOWED.values()):
            return NotImplemented
        self.is_exact = False
        for base, value_of in _VALUES_OF_SUBCLASSES.items():
            if isinstance(value, base):
                return base, (value_of(value),)
        return NotImplemented


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise _refusal(module, name)


def _refusal(module: str, name: str) -> NotPlain:
    return NotPlain(f"A message between the ranks holds a {module}.{name}, where only plain data is read.")


@functools.lru_cache(maxsize=256)
def _is_message_type(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind.__module__.startswith(_PACKAGE) and (is_named_tuple or dataclasses.is_dataclass(kind))


def _find(module: str, name: str, is_wanted: Callable[[type], bool]) -> Any:
    """Look a class up in a module that is imported already."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and is_wanted(found)):
        raise _refusal(module, name)
    return found


def _message(module: str, name: str, fields: Any) -> object:
    """Build one of our named tuples or dataclasses, without running any of its code."""
    kind = _find(module, name, _is_message_type)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields)
    message = object.__new__(kind)
    vars(message).update(fields)
    return message


def _member(module: str, name: str, member: str) -> object:
    return _find(module, name, lambda kind: issubclass(kind, enum.Enum)).__members__[member]


def _scalar(code: str, value: object) -> object:
    return np.dtype(code).type(value)


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> object:
    return np.frombuffer(data, dtype).reshape(shape).copy()  # it refuses arrays of objects


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> Tensor:
    return tensor_from(as_tensor(data), dtype, shape)


_PLAIN_CLASSES = (str, int, float, complex, bytearray, range, slice, Counter, OrderedDict, torch.Size, torch.device)
_BUILDERS = (_message, _member, _scalar, _array, _tensor)
_ALLOWED: dict[tuple[str, str], Any] = {(each.__module__, each.__name__): each for each in _PLAIN_CLASSES + _BUILDERS}

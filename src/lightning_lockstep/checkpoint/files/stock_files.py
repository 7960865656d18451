"""Checks what `torch.save` wrote, as far as that can be done without a checksum of ours. It runs none of its code."""

import os
import pickle
import posixpath
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import torch

from lightning_lockstep.checkpoint.format import BLOCK_BYTES

# What the checks raise. `zipfile` raises RuntimeError for a record that seems encrypted, or of an unknown kind.
GARBLED = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, ValueError, RuntimeError)

# In the old format, the number of a storage's elements comes before them.
_COUNT_BYTES = 8


def check_archive(archive: zipfile.ZipFile, progress: Callable[[int], None]) -> None:
    """Check each record against its CRC, and that the pickle is whole and finds all the data that it names."""
    pickles = [name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/data.pkl")]
    if not pickles:
        raise ValueError("it has no data.pkl")
    for info in archive.infolist():
        if not info.CRC:  # torch can be told to leave it out
            del info.CRC  # `zipfile` then compares none
        with archive.open(info) as member:
            while block := member.read(BLOCK_BYTES):
                progress(len(block))
    with archive.open(pickles[0]) as member:
        unpickler = _InertUnpickler(member)
        unpickler.load()
    sizes = {info.filename: info.file_size for info in archive.infolist()}
    for key, (count, itemsize) in unpickler.storages.items():
        if sizes.get(f"{posixpath.dirname(pickles[0])}/data/{key}", -1) < count * itemsize:
            raise ValueError(f"the data of storage {key} is missing or too short")


def has_old_format(stream: IO[bytes]) -> bool:
    """Whether it begins as torch's files did before 1.6."""
    magic = torch.serialization.MAGIC_NUMBER
    beginnings = tuple(pickle.dumps(magic, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1))
    stream.seek(0)
    return stream.read(max(map(len, beginnings))).startswith(beginnings)


def check_old_format(stream: IO[bytes], size: int) -> None:
    """Check that such a file has all its parts, at their lengths. It has no checksums."""
    stream.seek(0)
    _magic, version, _system = (_InertUnpickler(stream).load() for _ in range(3))
    if version != torch.serialization.PROTOCOL_VERSION:
        raise ValueError(f"its protocol is {version!r}")
    unpickler = _InertUnpickler(stream)
    unpickler.load()
    keys = _InertUnpickler(stream).load()
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(unpickler.storages):
        raise ValueError("it lists other storages than it uses")
    for key in keys:
        count, itemsize = unpickler.storages[str(key)]
        if int.from_bytes(stream.read(_COUNT_BYTES), "little") != count:
            raise ValueError(f"storage {key} has another length than its tensors need")
        stream.seek(count * itemsize, os.SEEK_CUR)
    if stream.tell() != size:
        raise ValueError(f"it has {size} bytes, not {stream.tell()}")


class _AcceptsAnything(type):
    """A class of this kind takes whatever a pickle does to a function, a class or an object, and does nothing."""

    def __call__(cls, *arguments: object, **options: object) -> Any:
        return cls

    def _ignore(cls, *arguments: object) -> None:
        pass

    __setitem__ = __setstate__ = append = extend = add = _ignore


class _Inert(metaclass=_AcceptsAnything):
    def __new__(cls, *arguments: object, **options: object) -> Any:
        return cls


class _InertUnpickler(pickle.Unpickler):
    """Walks a pickle without importing or calling anything, and notes the storages that it names."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")
        # By its key, the number of a storage's elements and the size of one.
        self.storages: dict[str, tuple[int, int]] = {}

    def load(self) -> Any:
        try:
            return super().load()
        except (OSError, zipfile.BadZipFile):
            raise
        except Exception as error:  # junk can raise nearly anything
            raise pickle.UnpicklingError(f"its pickle cannot be read: {error!r}") from None

    def find_class(self, module: str, name: str) -> type:
        return _AcceptsAnything(name, (_Inert,), {})

    def persistent_load(self, pid: Any) -> type:
        if pid[0] == "storage":
            _, kind, key, _device, count, *_ = pid
            try:
                itemsize = torch.serialization.StorageType(kind.__name__).dtype.itemsize
            except KeyError:  # an untyped storage counts bytes
                itemsize = 1
            self.storages.setdefault(str(key), (int(count), itemsize))
        return _Inert

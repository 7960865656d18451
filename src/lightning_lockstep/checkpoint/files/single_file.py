"""The full form: what `torch.save` would write, made one tensor at a time, with a version and a checksum."""

import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from lightning_lockstep.checkpoint.contents import TensorEntry
from lightning_lockstep.checkpoint.files import stock_files
from lightning_lockstep.checkpoint.format import (
    BLOCK_BYTES,
    FORMAT,
    CheckpointError,
    HashingWriter,
    Progress,
    check_format,
    checksum,
    damaged,
)
from lightning_lockstep.checkpoint.storage.holding import mappable_path
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.comm.transport import bytes_of
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.torch_compat import describe_storage

_VERSION_RECORD = "archive/.lockstep_format"
_SEAL_PREFIX = b"lockstep sha256 "
_BLANK_SEAL = _SEAL_PREFIX + b"?" * 64
_ZIP_MAGIC = b"PK\x03\x04"
_ALIGNMENT = 64
# The sizes of a zip record's header without its name, of the header of our padding, and of the field for large sizes.
_HEADER_BYTES = 30
_PADDING_HEADER_BYTES = 4
_ZIP64_FIELD_BYTES = 20


Tensors = Iterable[tuple[TensorEntry, Iterable[Tensor]]]
"""Every entry of a skeleton, with its bytes."""


def write(stream: IO[bytes], skeleton: object, tensors: Tensors) -> None:
    """Write a checkpoint file. It is sealed: it holds its format version, and ends in its checksum."""
    write_archive(_SealingWriter(stream), skeleton, tensors, sealed=True)


def write_archive(out: HashingWriter, skeleton: object, tensors: Tensors = (), sealed: bool = False) -> None:
    """Append what `torch.load` reads. Unlike `torch.save`, it reports a full disk as such."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(skeleton)
    with zipfile.ZipFile(_RelativeWriter(out), "w") as archive:  # type: ignore[call-overload]

        def record(name: str, size: int, runs: Iterable[Tensor | bytes]) -> None:
            info = zipfile.ZipInfo(name)
            large = size * 1.05 > zipfile.ZIP64_LIMIT
            # Padding in the header aligns the data, so that the file can be mapped.
            header = _HEADER_BYTES + len(name) + _PADDING_HEADER_BYTES
            if large:
                header += _ZIP64_FIELD_BYTES
            padding = -(out.tell() + header) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + b"Z" * padding
            with archive.open(info, "w", force_zip64=large) as member:
                for run in runs:
                    data = bytes_of(run) if isinstance(run, Tensor) else run
                    for start in range(0, len(data), BLOCK_BYTES):
                        member.write(data[start : start + BLOCK_BYTES])

        record("archive/data.pkl", pickled.tell(), [pickled.getvalue()])
        record("archive/byteorder", 0, [b"little"])
        record("archive/version", 0, [b"3\n"])
        for entry, runs in tensors:
            record(f"archive/data/{pickler.key(entry)}", entry.nbytes, runs)
        for storage in pickler.storages:
            data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu())
            record(f"archive/data/{pickler.key(storage)}", storage.nbytes(), [data])
        if sealed:
            record(_VERSION_RECORD, 0, [str(FORMAT).encode()])
            archive.comment = _BLANK_SEAL


def verify(file: Location, progress: Progress) -> int | None:
    """Check a file against its checksum, and return its format version.

    A file that is not ours is checked as far as its own checksums go, and gives None.
    """
    size = file.size()
    with file.open() as stream:
        magic = stream.read(len(_ZIP_MAGIC))
        stream.seek(max(size - len(_BLANK_SEAL), 0))
        seal = stream.read()
        stream.seek(0)
        sealed = seal.startswith(_SEAL_PREFIX)
        if sealed:
            found = checksum(stream, size - len(seal), lambda done: progress(done, size))
            if seal != _SEAL_PREFIX + found.encode():
                raise damaged(file.name, "its content does not match its checksum")
        elif magic != _ZIP_MAGIC and not stock_files.has_old_format(stream):
            raise CheckpointError(f"{file.name} is not a checkpoint, or is damaged: it does not begin like one.")
        try:
            if magic != _ZIP_MAGIC and not sealed:
                stock_files.check_old_format(stream, size)
                return None
            with zipfile.ZipFile(stream) as archive:
                if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                    raise CheckpointError(f"{file.name} is not a checkpoint, or is damaged: it has no data.pkl.")
                if _VERSION_RECORD not in archive.namelist():
                    stock_files.check_archive(archive, lambda done: progress(done, size))
                    return None
                version = check_format(file.name, int(archive.read(_VERSION_RECORD)))
        except CheckpointError:
            raise
        except stock_files.GARBLED as error:
            raise damaged(file.name, f"it is cut short or garbled ({error})") from None
    if not sealed:
        raise damaged(file.name, "the checksum at its end is missing")
    return version


def read(file: Location, weights_only: bool | None) -> Any:
    """Load a file that is held open. Its tensors are mapped, and take no memory until they are used."""
    is_archive = file.read(length=len(_ZIP_MAGIC)) == _ZIP_MAGIC
    with mappable_path(file) as path:
        if path is not None and is_archive and hasattr(mmap, "MAP_PRIVATE"):  # Windows cannot replace a mapped file
            with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
                return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
        with file.open() as stream:
            return torch.load(stream, map_location="cpu", weights_only=weights_only, mmap=False)


class _RelativeWriter:
    """Counts positions from where the archive begins, so that it can be cut out of a longer file."""

    def __init__(self, out: HashingWriter) -> None:
        self.write = out.write
        self.flush = out.flush
        self._out = out
        self._start = out.tell()

    def tell(self) -> int:
        return self._out.tell() - self._start


class _SealingWriter(HashingWriter):
    """The archive's comment is the last thing in the file. It becomes the checksum of all that comes before it."""

    def write(self, data: bytes | memoryview) -> int:
        return super().write(_SEAL_PREFIX + self.checksum().encode() if data is _BLANK_SEAL else data)


@dataclass
class _StorageOf:
    """Takes the place of an entry's storage in a pickle. `empty` is a storage of the entry's dtype."""

    entry: TensorEntry
    empty: object


class _Pickler(pickle.Pickler):
    """Pickles an entry as `torch.save` pickles a contiguous CPU tensor: as a reference to a record of the archive."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, protocol=2)
        self.storages: list[torch.UntypedStorage] = []
        self._keys: dict[int, str] = {}

    def key(self, owner: object) -> str:
        """The name of the record for an entry or a storage."""
        return self._keys.setdefault(id(owner), str(len(self._keys)))

    def reducer_override(self, value: object) -> Any:
        if is_sharded(value):
            raise CheckpointError("A sharded tensor is inside an object. Put it into a dict, a list or a tuple.")
        if not isinstance(value, TensorEntry):
            return NotImplemented
        rebuild, arguments = torch.empty(0, dtype=value.dtype, device="cpu").__reduce_ex__(2)
        empty, _offset, _shape, _strides, *rest = arguments
        strides = torch.empty(value.shape, device="meta").stride()
        return rebuild, (_StorageOf(value, empty), 0, value.shape, strides, *rest)

    def persistent_id(self, value: object) -> object:
        if isinstance(value, _StorageOf):
            kind, itemsize, _ = describe_storage(value.empty)
            return "storage", kind, self.key(value.entry), "cpu", value.entry.nbytes // itemsize
        if not torch.is_storage(value):
            return None
        kind, itemsize, storage = describe_storage(value)
        if id(storage) not in self._keys:
            self.storages.append(storage)
        return "storage", kind, self.key(storage), "cpu", storage.nbytes() // itemsize

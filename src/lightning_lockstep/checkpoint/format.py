"""What both forms of a checkpoint have in common: the version, the checksum and the error."""

import hashlib
from collections.abc import Callable
from typing import IO

# A checkpoint has the oldest format that can hold it. A single file has the first, and a folder the second.
FORMAT = 1
PREFIXED_FORMAT = 2
BLOCK_BYTES = 4 << 20

Progress = Callable[[int, int], None]
"""Told how many bytes have just been handled, and of how many in all."""


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or cannot be written or restored. The message names the file and the cause."""


def no_progress(done: int, total: int) -> None:
    pass


def damaged(path: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Nothing was loaded. Use another checkpoint, or a backup.")


def check_format(path: str, version: object) -> int:
    """Return a stored format version, or raise if it is not one that we can read."""
    if type(version) is not int or version < 1:
        raise damaged(path, f"its format version is {version!r}")
    if version > PREFIXED_FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {version}, and this lightning-lockstep reads up to format "
            f"{PREFIXED_FORMAT}. Upgrade lightning-lockstep."
        )
    return version


class HashingWriter:
    """A stream that only goes forward, and knows the size and checksum of what went through."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._hash = hashlib.sha256()
        self._size = 0

    def write(self, data: bytes | memoryview) -> int:
        size = memoryview(data).nbytes
        self._stream.write(data)
        self._hash.update(data)
        self._size += size
        return size

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass

    def checksum(self) -> str:
        return self._hash.hexdigest()


def checksum(stream: IO[bytes], size: int, progress: Callable[[int], None]) -> str:
    """The SHA-256 of the next `size` bytes."""
    digest = hashlib.sha256()
    while size > 0 and (block := stream.read(min(size, BLOCK_BYTES))):
        digest.update(block)
        size -= len(block)
        progress(len(block))
    return digest.hexdigest()

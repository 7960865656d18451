"""The list of a folder's files, with their sizes and checksums."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_lockstep.checkpoint.format import (
    FORMAT,
    PREFIXED_FORMAT,
    Progress,
    check_format,
    checksum,
    damaged,
)
from lightning_lockstep.checkpoint.storage.location import Location

MANIFEST = "manifest.json"
# Distributed Checkpoint's index of the shard files.
METADATA = ".metadata"
# The top-level keys without large tensors, where Lightning looks for them.
META = "meta.pt"
# The other top-level keys, with a name in place of each large tensor.
LAYOUT = "layout.pt"
# The items beside the large tensors that are not tensors.
VALUES = "values.distcp"
# torch and Lightning look for these without a prefix.
FOR_OTHER_READERS = (METADATA, META)
# The manifest of 1,024 ranks has 160 KB.
_LARGEST_MIB = 8


class ListedFile(NamedTuple):
    size: int
    sha256: str


Listing = dict[str, ListedFile]


class FolderIndex(NamedTuple):
    """What is left to write when all other files of a folder are there."""

    manifest: bytes
    prefix: str
    # The content of these files, if the folder is remote. It spares fetching them again.
    for_other_readers: dict[str, bytes]


@dataclass
class Manifest:
    """A folder's `manifest.json`. The names of all `files` begin with `prefix`."""

    folder: Location
    version: int
    files: Listing
    prefix: str

    def verify(self, progress: Progress, reader: int = 0, readers: int = 1) -> None:
        """Check the files that fall to one of several `readers`.

        A rank gets the shards that it wrote, as it is likely to read those next.
        """
        for name in (METADATA, META, LAYOUT):
            if self.prefix + name not in self.files:
                raise damaged((self.folder / MANIFEST).name, f"it does not list {self.prefix + name}")
        total = sum(listed.size for listed in self.files.values())
        for index, name in enumerate(self.files):
            writer = re.search(r"__(\d{1,9})_0\.distcp$", name)
            number = int(writer[1]) if writer else index
            if number % readers == reader:
                self.verify_file(name, self.files[name], lambda done: progress(done, total))

    def verify_file(self, name: str, listed: ListedFile, progress: Callable[[int], None]) -> None:
        file = self.folder / name
        if not file.is_file():
            raise damaged(self.folder.name, f"{name} is missing")
        if file.size() != listed.size:
            raise damaged(file.name, f"it has {file.size()} bytes, not {listed.size}")
        with file.open() as stream:
            if checksum(stream, listed.size, progress) != listed.sha256:
                raise damaged(file.name, f"its content does not match its checksum in {MANIFEST}")


def encode(files: Listing, prefix: str = "") -> bytes:
    """The content of a manifest, which ends in a checksum of itself."""
    listed = {name: {"bytes": size, "sha256": digest} for name, (size, digest) in sorted(files.items())}
    head = {"lockstep_format": PREFIXED_FORMAT, "prefix": prefix} if prefix else {"lockstep_format": FORMAT}
    content = {**head, "files": listed}
    own = hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()
    return json.dumps({**content, "sha256": own}, indent=1).encode() + b"\n"


def read_manifest(folder: Location) -> Manifest:
    """Read a folder's manifest, and check it against its own checksum."""
    file = folder / MANIFEST
    size = file.size()
    if size > _LARGEST_MIB << 20:
        raise damaged(file.name, f"it has {size:,} bytes, and the limit for a manifest is {_LARGEST_MIB} MiB")
    data = file.read(length=_LARGEST_MIB << 20)
    try:
        content = json.loads(data)
        version = check_format(file.name, content["lockstep_format"])
        prefix = content.get("prefix", "")
        files = {name: ListedFile(int(each["bytes"]), str(each["sha256"])) for name, each in content["files"].items()}
        for name in (*files, prefix + METADATA):
            check_inside(file, name)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(file.name, f"it cannot be read ({repr(error)[:200]})") from None
    if encode(files, prefix) != data:
        raise damaged(file.name, "its content does not match its checksum")
    return Manifest(folder, version, files, prefix)


def check_inside(referrer: Location, name: object) -> None:
    """Raise unless `name`, which the file `referrer` holds, is that of a file in the same folder."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name in (".", ".."):
        raise damaged(referrer.name, f"it points outside its folder, to {name!r}")

"""The list of a folder's files, with their sizes and checksums."""

import hashlib
import json
import re
from dataclasses import dataclass

from lightning_lockstep.checkpoint.format import FORMAT, Progress, check_format, checksum, damaged
from lightning_lockstep.checkpoint.storage.location import Location

MANIFEST = "manifest.json"
_LARGEST = 64 << 20

Listing = dict[str, tuple[int, str]]


@dataclass
class Manifest:
    folder: Location
    version: int
    files: Listing

    def verify(self, progress: Progress, share: int = 0, shares: int = 1) -> None:
        """Every file's presence and size, and the content of one share of them."""
        total = sum(size for size, _ in self.files.values())
        by_size = sorted(self.files.items(), key=lambda item: (-item[1][0], item[0]))
        for index, (name, (size, expected)) in enumerate(by_size):
            file = self.folder / name
            if not file.is_file():
                raise damaged(self.folder.name, f"{name} is missing")
            if file.size() != size:
                raise damaged(file.name, f"it has {file.size()} bytes, not {size}")
            if index % shares == share:
                with file.open() as stream:
                    if checksum(stream, size, lambda done: progress(done, total)) != expected:
                        raise damaged(file.name, f"its content does not match its checksum in {MANIFEST}")


def encode(files: Listing, version: int = FORMAT) -> bytes:
    listed = {name: {"bytes": size, "sha256": digest} for name, (size, digest) in sorted(files.items())}
    content = {"lockstep_format": version, "files": listed}
    own = hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()
    return json.dumps({**content, "sha256": own}, indent=1).encode() + b"\n"


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    if not file.is_file():
        raise damaged(folder.name, f"{MANIFEST} is missing")
    data = file.read(length=min(file.size(), _LARGEST))
    try:
        content = json.loads(data)
        version = check_format(file.name, content["lockstep_format"])
        files = {name: (int(listed["bytes"]), str(listed["sha256"])) for name, listed in content["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(file.name, f"it cannot be read ({error!r})") from None
    for name in files:
        check_inside(file, name)
    if encode(files, version) != data:
        raise damaged(file.name, "its content does not match its checksum")
    return Manifest(folder, version, files)


def check_inside(referrer: Location, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name in (".", ".."):
        raise damaged(referrer.name, f"it points outside its folder, to {name!r}")

"""The two ways to replace a checkpoint safely, as their callers see them."""

from contextlib import AbstractContextManager
from typing import IO, Protocol

from lightning_lockstep.checkpoint.storage import staging, uploads
from lightning_lockstep.checkpoint.storage.location import Location


class Storage(Protocol):
    """What the modules `staging` and `uploads` both offer."""

    def new_save(self, target: Location) -> staging.StagedSave | uploads.UploadedSave: ...
    def place_of(self, target: Location, token: str) -> tuple[Location, str]: ...
    def new_file(self, target: Location, size: int) -> AbstractContextManager[IO[bytes]]: ...
    def remove(self, target: Location) -> None: ...
    def try_saving(self, folder: Location, sharded: bool) -> None: ...


def storage_of(target: Location) -> Storage:
    if target.is_in_object_store:
        return uploads
    return staging

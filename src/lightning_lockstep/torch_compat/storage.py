"""The private names of torch that its file formats are made of."""

from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo

StorageInfo = _StorageInfo
"""Where a Distributed Checkpoint keeps an item: `relative_path`, `offset`, `length` and `transform_descriptors`."""

WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
"""The attributes under which `torch.compile` and activation checkpointing keep the module that they wrap."""


def describe_storage(storage: Any) -> tuple[type, int, torch.UntypedStorage]:
    """The class and the element size by which `torch.save` refers to a storage, and its bytes."""
    if isinstance(storage, torch.TypedStorage):
        return getattr(torch, storage._pickle_storage_type()), storage.dtype.itemsize, storage._untyped_storage
    return torch.UntypedStorage, 1, storage


def copy_module_versions(source: Any, target: Any, rename: Any) -> None:
    """Carry over what a state dict knows of its modules' versions, by module name."""
    if (versions := getattr(source, "_metadata", None)) is not None:
        target._metadata = type(versions)((rename(name), version) for name, version in versions.items())

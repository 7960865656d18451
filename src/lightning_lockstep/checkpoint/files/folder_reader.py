"""Reads a Distributed Checkpoint folder, ours or stock Lightning's, without trusting what it says about itself."""

import errno
import functools
import io
import pickle
import zipfile
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from lightning_lockstep.checkpoint.files import single_file, stock_files
from lightning_lockstep.checkpoint.files.folder_writer import TENSOR_MARK
from lightning_lockstep.checkpoint.files.manifest import (
    LAYOUT,
    MANIFEST,
    META,
    METADATA,
    Manifest,
    check_inside,
    read_manifest,
)
from lightning_lockstep.checkpoint.format import CheckpointError, Progress, damaged, no_progress
from lightning_lockstep.checkpoint.pieces import tile
from lightning_lockstep.checkpoint.storage import folders
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.stored import StoredChunk, StoredTensor
from lightning_lockstep.layout import Box
from lightning_lockstep.torch_compat import StorageInfo
from lightning_lockstep.trees import Keys, map_leaves

_METADATA_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING")
_STORAGE_CLASSES = ("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata")


class _Span(NamedTuple):
    """Where one archive, of a chunk or of another value, lies in a folder."""

    file: str
    offset: int
    length: int


def verify(folder: Location, progress: Progress, reader: int = 0, readers: int = 1) -> int | None:
    """Check the part of a folder that falls to one of several `readers`, and return its format version.

    A folder that is not ours is checked as far as its own checksums go, and gives None.
    """
    manifest = _manifest_of(folder)
    if manifest is not None:
        manifest.verify(progress, reader, readers)
        return manifest.version
    index = _CheckedMetadata(folder, None)
    total = sum(span.length for span in index.spans)
    for span in sorted(index.spans)[reader::readers]:
        _read_archive(folder, span, check=True)
        progress(span.length, total)
    if (folder / META).is_file():
        single_file.verify(folder / META, no_progress)
    return None


def read(folder: Location, weights_only: bool | None) -> dict[str, Any]:
    """Read a folder as a checkpoint whose large tensors are `StoredTensor`s."""
    manifest = _manifest_of(folder)
    index = _CheckedMetadata(folder, manifest)
    prefix = "" if manifest is None else manifest.prefix
    meta = folder / (prefix + META)
    rest = _load(meta, weights_only) if meta.is_file() else {}
    if manifest is None:
        return _as_lightning_saves_files({**index.unflatten(weights_only), **rest})

    def fill(keys: Keys, leaf: object) -> object:
        if not (isinstance(leaf, str) and leaf.startswith(TENSOR_MARK)):
            return leaf
        name = leaf.removeprefix(TENSOR_MARK)
        if name not in index.tensors:
            raise damaged((folder / (prefix + METADATA)).name, f"it lacks the tensor {name}, which {LAYOUT} names")
        return index.tensors[name]

    return {**map_leaves(fill, _load(folder / (prefix + LAYOUT), weights_only)), **rest}


def size_of_files(folder: Location) -> list[int]:
    """The sizes of the files that make up a folder's checkpoint."""
    manifest = _manifest_of(folder)
    if manifest is None:
        names = {METADATA, META, *(span.file for span in _CheckedMetadata(folder, None).spans)}
    else:
        names = {MANIFEST, *manifest.files}
    return [(folder / name).size() for name in names if (folder / name).is_file()]


def _manifest_of(folder: Location) -> Manifest | None:
    """The folder's manifest, or None if the folder is not ours. It raises if one of ours lacks it."""
    if (folder / MANIFEST).is_file():
        return read_manifest(folder)
    names = folder.children()
    if not folders.needs_manifest(names):
        return None
    if folders.holds_checkpoint(names):
        raise damaged(folder.name, f"{MANIFEST} is missing")
    raise FileNotFoundError(errno.ENOENT, f"Checkpoint file not found: no save to {folder.name} has finished.")


def _load(file: Location, weights_only: bool | None) -> Any:
    with file.open() as stream:
        return torch.load(stream, map_location="cpu", weights_only=weights_only)


def _as_lightning_saves_files(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Give a stock Trainer's folder the keys of its single file. In a folder, each optimizer has a top-level key."""
    if "pytorch-lightning_version" in checkpoint:
        if "state_dict" not in checkpoint and "model" in checkpoint:
            checkpoint["state_dict"] = checkpoint.pop("model")
        while (key := f"optimizer_{len(checkpoint.get('optimizer_states', ()))}") in checkpoint:
            checkpoint.setdefault("optimizer_states", []).append(checkpoint.pop(key))
    return checkpoint


class _CheckedMetadata:
    """A folder's `.metadata`, checked against the files: its tensors are never larger than the bytes that are there."""

    def __init__(self, folder: Location, manifest: Manifest | None) -> None:
        """What a manifest lists has been verified, so that not every rank has to look at every file."""
        self._folder = folder
        self._has_manifest = manifest is not None
        self._file = folder / (METADATA if manifest is None else manifest.prefix + METADATA)
        if not self._file.is_file():
            raise CheckpointError(f"{folder.name} is a folder but no checkpoint, or is damaged: {METADATA} is missing.")
        self._sizes = {} if manifest is None else {name: listed.size for name, listed in manifest.files.items()}
        self.spans: set[_Span] = set()
        self.tensors: dict[str, Tensor] = {}
        self._values: dict[str, _Span] = {}
        try:
            metadata = _MetadataUnpickler(io.BytesIO(self._file.read())).load()
            self._paths = {
                name: (metadata.planner_data or {}).get(name, (name,)) for name in metadata.state_dict_metadata
            }
            self._add_items(metadata)
        except CheckpointError:
            raise
        except Exception as error:
            raise damaged(self._file.name, f"it cannot be read ({error!r})") from None

    def unflatten(self, weights_only: bool | None) -> dict[str, Any]:
        """Rebuild the nested dicts and lists from the paths of their leaves."""
        root: dict[Any, Any] = {}
        for name, (*parents, last) in self._paths.items():
            branch = root
            for key in parents:
                branch = branch.setdefault(key, _Branch())
            if name in self.tensors:
                branch[last] = self.tensors[name]
            else:
                branch[last] = torch.load(
                    _read_archive(self._folder, self._values[name]), "cpu", weights_only=weights_only
                )
        return {key: _Branch.finish(value) for key, value in root.items()}

    def _add_items(self, metadata: dcp.Metadata) -> None:
        """Note where each value lies, and make a `StoredTensor` for each tensor."""
        distinct: dict[object, Tensor] = {}  # names with the same bytes are tied
        tilings: dict[object, list[Box]] = {}  # tensors that are laid out alike are checked once
        for name, item in metadata.state_dict_metadata.items():
            if isinstance(item, dcp.BytesStorageMetadata):
                self._values[name] = self._span(metadata, name, None)
                continue
            shape = tuple(item.size)
            dtype = item.properties.dtype
            alike = (id(item.chunks), shape)
            if alike not in tilings:
                boxes = [Box(tuple(each.offsets), tuple(each.sizes)) for each in item.chunks if 0 not in each.sizes]
                if not tile(boxes, shape):
                    raise damaged(self._file.name, f"the chunks of {name} do not make up a tensor of shape {shape}")
                tilings[alike] = boxes
            boxes = tilings[alike]
            spans = [self._span(metadata, name, box.offsets) for box in boxes]
            same = (shape, dtype, *boxes, *spans)
            if same not in distinct:
                chunks = [
                    StoredChunk(box, functools.partial(_read_chunk, self._folder, span, box, dtype))
                    for span, box in zip(spans, boxes, strict=True)
                ]
                distinct[same] = StoredTensor(shape, dtype, chunks)
            self.tensors[name] = distinct[same]
        claimed = sum(tensor.nbytes for tensor in distinct.values())
        claimed += sum(span.length for span in self._values.values())
        if claimed > sum(self._sizes.values()):
            raise damaged(self._file.name, f"it describes {claimed} bytes, more than the folder holds")

    def _span(self, metadata: dcp.Metadata, item: str, offsets: tuple[int, ...] | None) -> _Span:
        """Where a value, or a tensor's chunk at `offsets`, lies. It must be inside a file of this folder."""
        info = metadata.storage_data.get(dcp.MetadataIndex(item, offsets))
        if info is None:
            raise damaged(self._file.name, f"it does not say where {item} is stored")
        name = info.relative_path
        if name not in self._sizes:
            check_inside(self._file, name)
            if self._has_manifest:
                raise damaged(self._file.name, f"it names {name}, which {MANIFEST} does not list")
            if not (self._folder / name).is_file():
                raise damaged(self._folder.name, f"{name} is missing")
            self._sizes[name] = (self._folder / name).size()
        if info.transform_descriptors:
            raise CheckpointError(f"{self._folder.name} is compressed or encrypted. Convert it with torch's own tools.")
        if not 0 <= info.offset <= info.offset + info.length <= self._sizes[name]:
            raise damaged((self._folder / name).name, f"it is shorter than {METADATA} says")
        span = _Span(name, info.offset, info.length)
        self.spans.add(span)
        return span


def _read_archive(folder: Location, span: _Span, check: bool = False) -> io.BytesIO:
    """Read one item, which `torch.save` could have written. With `check`, its records must be whole."""
    name, offset, length = span
    file = folder / name
    stream = io.BytesIO(file.read(offset, length))
    try:
        with zipfile.ZipFile(stream) as archive:
            if sum(info.file_size for info in archive.infolist()) > length:
                raise zipfile.BadZipFile("a record claims more bytes than there are")
            if check:
                stock_files.check_archive(archive, lambda done: None)
    except stock_files.GARBLED as error:
        raise damaged(file.name, f"the item at byte {offset} is garbled ({error})") from None
    stream.seek(0)
    return stream


def _read_chunk(folder: Location, span: _Span, box: Box, dtype: torch.dtype) -> Tensor:
    chunk = torch.load(_read_archive(folder, span), map_location="cpu", weights_only=True)
    if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (box.sizes, dtype):
        raise damaged((folder / span.file).name, f"the item at byte {span.offset} is not what {METADATA} says")
    return chunk


class _Branch(dict[Any, Any]):
    """A dict or a list that is being rebuilt from paths. Only a list has numbers for keys."""

    @classmethod
    def finish(cls, value: object) -> object:
        if not isinstance(value, cls):
            return value
        if all(type(key) is int for key in value):
            return [cls.finish(value[key]) for key in sorted(value)]
        return {key: cls.finish(child) for key, child in value.items()}


class _MetadataUnpickler(pickle.Unpickler):
    """Knows the few plain classes of Distributed Checkpoint's metadata, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == dcp.__name__ and name in (*_METADATA_CLASSES, *_STORAGE_CLASSES):
            return getattr(dcp, name)
        if (module, name) == (StorageInfo.__module__, StorageInfo.__name__):
            return StorageInfo
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if (module, name) == ("torch.serialization", "_get_layout"):
            return {"torch.strided": torch.strided}.__getitem__
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath
        raise pickle.UnpicklingError(f"{module}.{name} does not belong there")

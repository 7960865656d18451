"""Writes the sharded form: a torch Distributed Checkpoint, Lightning's `meta.pt`, our layout and our manifest."""

import io
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from lightning_lockstep.checkpoint.contents import SaveContents, TensorEntry
from lightning_lockstep.checkpoint.files import manifest, single_file
from lightning_lockstep.checkpoint.files.manifest import LAYOUT, META, METADATA, VALUES
from lightning_lockstep.checkpoint.format import HashingWriter
from lightning_lockstep.checkpoint.state.optimizers import keyed_by_name
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.torch_compat import StorageInfo
from lightning_lockstep.trees import Keys, dotted, leaves, map_leaves

TENSOR_MARK = "lockstep tensor: "


class ByteRange(NamedTuple):
    offset: int
    length: int


class WrittenShards(NamedTuple):
    """What one rank has written: its file, and where its part of each entry lies in it, by the entry's number."""

    files: manifest.Listing
    ranges: dict[int, ByteRange]


def write_shards(folder: Location, prefix: str, contents: SaveContents, rank: int) -> WrittenShards:
    """Write all that this rank supplies to one file, as an archive for each part."""
    ranges = {}

    def write(out: HashingWriter) -> None:
        for number, entry in enumerate(contents.entries):
            if entry.local is not None:
                chunk = TensorEntry(tuple(entry.local.shape), entry.dtype, [], None)
                ranges[number] = _append(out, chunk, [(chunk, [as_bytes(entry.read())])])

    size = sum(entry.local.nbytes for entry in contents.entries if entry.local is not None)
    return WrittenShards(_write_file(folder, _shard_name(prefix, rank), write, size), ranges)


def write_index(
    folder: Location, prefix: str, contents: SaveContents, written: list[WrittenShards]
) -> manifest.FolderIndex:
    """Write the files that describe the shards, and return what the commit will write.

    Rank 0 calls it, once all ranks have `written` their shards.
    """
    bulk = {keys[0] for keys, leaf in leaves(contents.skeleton) if isinstance(leaf, TensorEntry)}
    values = {key: value for key, value in contents.skeleton.items() if key in bulk}
    rest = {key: value for key, value in contents.skeleton.items() if key not in bulk}
    if "pytorch-lightning_version" in contents.skeleton and "state_dict" in values and "model" not in contents.skeleton:
        values["model"] = values["state_dict"]  # the same bytes, where Lightning's consolidate_checkpoint looks
    builder = _MetadataBuilder(prefix, contents, written)

    def mark(keys: Keys, leaf: object) -> object:
        return TENSOR_MARK + builder.names[leaf] if isinstance(leaf, TensorEntry) else leaf

    files = {name: listed for listing, _ in written for name, listed in listing.items()}
    files |= _write_file(folder, prefix + VALUES, lambda out: builder.add_all(values, out))
    layout = {key: map_leaves(mark, value) if key in bulk else None for key, value in contents.skeleton.items()}
    files |= _write_file(folder, prefix + LAYOUT, lambda out: _append(out, layout))
    for_other_readers = {}
    writers: dict[str, Callable[[HashingWriter], object]] = {
        META: lambda out: _append(out, rest),
        METADATA: lambda out: pickle.dump(builder.metadata, out, protocol=4),
    }
    for name, write in writers.items():
        if not folder.is_local:  # the commit writes the same bytes again, without the prefix
            content = io.BytesIO()
            write(HashingWriter(content))
            for_other_readers[name] = content.getvalue()
            write = operator.methodcaller("write", for_other_readers[name])
        files |= _write_file(folder, prefix + name, write)
    return manifest.FolderIndex(manifest.encode(files, prefix), prefix, for_other_readers)


class _MetadataBuilder:
    """Makes Distributed Checkpoint's `.metadata`, which says where each leaf of a checkpoint lies."""

    def __init__(self, prefix: str, contents: SaveContents, written: list[WrittenShards]) -> None:
        self.metadata = Metadata({}, planner_data={}, storage_data={}, version="1.0.0")
        # The first name under which each entry is listed.
        self.names: dict[TensorEntry, str] = {}
        self._prefix = prefix
        self._numbers = {entry: number for number, entry in enumerate(contents.entries)}
        self._ranges = [ranges for _, ranges in written]
        self._shard_names = [_shard_name(prefix, rank) for rank in range(len(written))]
        # By the id of an entry's parts, so that tensors that are laid out alike have one list in the pickle.
        self._chunks: dict[int, list[ChunkStorageMetadata]] = {}

    def add_all(self, tree: object, out: HashingWriter) -> None:
        """List each leaf of `tree`. Those that are not in the shard files are written to `out`."""
        metadata = self.metadata
        for keys, value in _flatten(tree):
            name = dotted(keys)
            while name in metadata.planner_data:  # {"a.b": ...} beside {"a": {"b": ...}}
                name += "'"
            metadata.planner_data[name] = keys
            if isinstance(value, TensorEntry):
                self._add_tensor(name, value)
            else:
                metadata.state_dict_metadata[name] = BytesStorageMetadata()
                metadata.storage_data[MetadataIndex(name)] = StorageInfo(self._prefix + VALUES, *_append(out, value))

    def _add_tensor(self, name: str, entry: TensorEntry) -> None:
        self.names.setdefault(entry, name)
        if id(entry.parts) not in self._chunks:
            self._chunks[id(entry.parts)] = [
                ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box, _ in entry.parts
            ]
        chunks = self._chunks[id(entry.parts)]
        properties = TensorProperties(dtype=entry.dtype)
        self.metadata.state_dict_metadata[name] = TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
        number = self._numbers[entry]
        for chunk, (_, rank) in zip(chunks, entry.parts, strict=True):
            place = StorageInfo(self._shard_names[rank], *self._ranges[rank][number])
            self.metadata.storage_data[MetadataIndex(name, chunk.offsets)] = place


def _flatten(tree: object, keys: Keys = ()) -> Iterator[tuple[Keys, object]]:
    """The leaves with their paths, as Distributed Checkpoint has them: a string means a dict, a number a list."""
    if isinstance(tree, dict) and tree:
        for key, child in keyed_by_name(tree).items():
            yield from _flatten(child, (*keys, str(key)))
    elif isinstance(tree, list | tuple) and any(isinstance(leaf, TensorEntry) for _, leaf in leaves(tree)):
        for index, child in enumerate(tree):
            yield from _flatten(child, (*keys, index))
    else:
        yield keys, tree


def _shard_name(prefix: str, rank: int) -> str:
    return f"{prefix}__{rank}_0.distcp"


def _write_file(
    folder: Location, name: str, write: Callable[[HashingWriter], object], size: int = 0
) -> manifest.Listing:
    with (folder / name).create(size) as stream:
        out = HashingWriter(stream)
        write(out)
    return {name: manifest.ListedFile(out.tell(), out.checksum())}


def _append(out: HashingWriter, value: object, tensors: single_file.Tensors = ()) -> ByteRange:
    """Write a value as an archive of its own, and return where it lies."""
    offset = out.tell()
    single_file.write_archive(out, value, tensors)
    return ByteRange(offset, out.tell() - offset)

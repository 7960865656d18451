"""Writes the sharded form: a torch Distributed Checkpoint, Lightning's `meta.pt`, our layout and our manifest."""

import io
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from lightning_lockstep.checkpoint.files import manifest, single_file
from lightning_lockstep.checkpoint.files.manifest import LAYOUT, META, METADATA
from lightning_lockstep.checkpoint.format import HashingWriter
from lightning_lockstep.checkpoint.plan import Entry, Plan
from lightning_lockstep.checkpoint.state.optimizers import keyed_by_name
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.torch_compat import StorageInfo
from lightning_lockstep.trees import Keys, dotted, leaves, map_leaves

TENSOR_MARK = "lockstep tensor: "
_VALUES = "values.distcp"

Spans = dict[int, tuple[int, int]]
"""By the number of an entry, the offset and length of a rank's part in its file."""


def write_shards(folder: Location, prefix: str, plan: Plan, rank: int) -> tuple[manifest.Listing, Spans]:
    spans: Spans = {}

    def write(out: Any) -> None:
        for number, entry in enumerate(plan.entries):
            if entry.local is not None:
                chunk = Entry(tuple(entry.local.shape), entry.dtype, [], None)
                spans[number] = _append(out, chunk, [(chunk, [as_bytes(entry.read())])])

    size = sum(entry.local.nbytes for entry in plan.entries if entry.local is not None)
    return _write_file(folder, _shard_name(prefix, rank), write, size), spans


def write_index(
    folder: Location, prefix: str, plan: Plan, written: list[tuple[manifest.Listing, Spans]]
) -> manifest.Index:
    """Rank 0's part, once all ranks have written their shards."""
    bulk = {keys[0] for keys, leaf in leaves(plan.skeleton) if isinstance(leaf, Entry)}
    numbers = {entry: number for number, entry in enumerate(plan.entries)}
    metadata = Metadata({}, planner_data={}, storage_data={}, version="1.0.0")
    names: dict[Entry, str] = {}
    shard_names = [_shard_name(prefix, rank) for rank in range(len(written))]
    chunks_of: dict[int, list[ChunkStorageMetadata]] = {}  # tensors that are laid out alike share them

    def write_values(out: Any) -> None:
        values = {key: value for key, value in plan.skeleton.items() if key in bulk}
        if "pytorch-lightning_version" in plan.skeleton and "state_dict" in values and "model" not in plan.skeleton:
            values["model"] = values["state_dict"]  # the same bytes, where Lightning's consolidate_checkpoint looks
        for keys, value in _flatten(values):
            name = dotted(keys)
            while name in metadata.planner_data:  # {"a.b": ...} beside {"a": {"b": ...}}
                name += "'"
            metadata.planner_data[name] = keys
            if not isinstance(value, Entry):
                metadata.state_dict_metadata[name] = BytesStorageMetadata()
                metadata.storage_data[MetadataIndex(name)] = StorageInfo(prefix + _VALUES, *_append(out, value))
                continue
            names.setdefault(value, name)
            if (chunks := chunks_of.get(id(value.parts))) is None:
                boxes = (map(torch.Size, box) for box, _ in value.parts)
                chunks = chunks_of[id(value.parts)] = [ChunkStorageMetadata(*box) for box in boxes]
            properties = TensorProperties(dtype=value.dtype)
            metadata.state_dict_metadata[name] = TensorStorageMetadata(properties, torch.Size(value.shape), chunks)
            for chunk, (_, rank) in zip(chunks, value.parts, strict=True):
                span = written[rank][1][numbers[value]]
                metadata.storage_data[MetadataIndex(name, chunk.offsets)] = StorageInfo(shard_names[rank], *span)

    def mark(keys: Keys, leaf: Any) -> Any:
        return TENSOR_MARK + names[leaf] if isinstance(leaf, Entry) else leaf

    files = {name: listed for listing, _ in written for name, listed in listing.items()}
    files |= _write_file(folder, prefix + _VALUES, write_values)
    layout = {key: map_leaves(mark, value) if key in bulk else None for key, value in plan.skeleton.items()}
    rest = {key: value for key, value in plan.skeleton.items() if key not in bulk}
    files |= _write_file(folder, prefix + LAYOUT, lambda out: _append(out, layout))
    for_other_readers = {}
    writers: dict[str, Callable[[Any], object]] = {
        META: lambda out: _append(out, rest),
        METADATA: lambda out: pickle.dump(metadata, out, protocol=4),
    }
    for name, write in writers.items():
        if prefix:
            write(HashingWriter(content := io.BytesIO()))
            for_other_readers[name] = content.getvalue()
            write = operator.methodcaller("write", for_other_readers[name])
        files |= _write_file(folder, prefix + name, write)
    return manifest.Index(manifest.encode(files, prefix), for_other_readers)


def _flatten(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """As Distributed Checkpoint does it: a string in a path stands for a dict, a number for a list."""
    if isinstance(tree, dict) and tree:
        for key, child in keyed_by_name(tree).items():
            yield from _flatten(child, (*keys, str(key)))
    elif isinstance(tree, list | tuple) and any(isinstance(leaf, Entry) for _, leaf in leaves(tree)):
        for index, child in enumerate(tree):
            yield from _flatten(child, (*keys, index))
    else:
        yield keys, tree


def _shard_name(prefix: str, rank: int) -> str:
    return f"{prefix}__{rank}_0.distcp"


def _write_file(folder: Location, name: str, write: Callable[[Any], object], size: int = 0) -> manifest.Listing:
    with (folder / name).create(size) as stream:
        out = HashingWriter(stream)
        write(out)
    return {name: (out.tell(), out.checksum())}


def _append(out: HashingWriter, value: Any, tensors: single_file.Tensors = ()) -> tuple[int, int]:
    offset = out.tell()
    single_file.write_archive(out, value, tensors)
    return offset, out.tell() - offset

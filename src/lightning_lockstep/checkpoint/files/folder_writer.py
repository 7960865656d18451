"""Writes the sharded form: a torch Distributed Checkpoint, Lightning's `meta.pt`, our layout and our manifest."""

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
from lightning_lockstep.checkpoint.format import CheckpointError, HashingWriter
from lightning_lockstep.checkpoint.pieces import as_bytes
from lightning_lockstep.checkpoint.plan import Entry, Plan
from lightning_lockstep.checkpoint.state.optimizers import keyed_by_name
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.tree import Keys, dotted, leaves, map_leaves
from lightning_lockstep.torch_compat import StorageInfo

METADATA, META, LAYOUT = ".metadata", "meta.pt", "layout.pt"
TENSOR_MARK = "lockstep tensor: "
_VALUES = "values.distcp"

Spans = dict[int, tuple[int, int]]
"""By the number of an entry, the offset and length of a rank's part in its file."""


def write_shards(folder: Location, plan: Plan, rank: int) -> tuple[manifest.Listing, Spans]:
    if not folder.parent.exists() and folder.is_local:
        raise CheckpointError(
            'The ranks do not share the folder. state_dict_type="sharded" needs a file system that all of them see; '
            'without one, use "full".'
        )
    folder.fs.makedirs(folder.path, exist_ok=True)
    spans: Spans = {}

    def write(out: Any) -> None:
        for number, entry in enumerate(plan.entries):
            if entry.local is not None:
                chunk = Entry(tuple(entry.local.shape), entry.dtype, [], None)
                spans[number] = _append(out, chunk, [(chunk, [as_bytes(entry.read())])])

    return _write_file(folder, _shard_name(rank), write), spans


def write_index(folder: Location, plan: Plan, written: list[tuple[manifest.Listing, Spans]]) -> None:
    """Rank 0's part, once all ranks have written their shards."""
    bulk = {keys[0] for keys, leaf in leaves(plan.skeleton) if isinstance(leaf, Entry)}
    numbers = {entry: number for number, entry in enumerate(plan.entries)}
    metadata = Metadata({}, planner_data={}, storage_data={}, version="1.0.0")
    names: dict[Entry, str] = {}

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
                metadata.storage_data[MetadataIndex(name)] = StorageInfo(_VALUES, *_append(out, value))
                continue
            names.setdefault(value, name)
            chunks = [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box, _ in value.parts]
            properties = TensorProperties(dtype=value.dtype)
            metadata.state_dict_metadata[name] = TensorStorageMetadata(properties, torch.Size(value.shape), chunks)
            for box, rank in value.parts:
                span = written[rank][1][numbers[value]]
                metadata.storage_data[MetadataIndex(name, box.offsets)] = StorageInfo(_shard_name(rank), *span)

    def mark(keys: Keys, leaf: Any) -> Any:
        return TENSOR_MARK + names[leaf] if isinstance(leaf, Entry) else leaf

    files = {name: listed for listing, _ in written for name, listed in listing.items()}
    files |= _write_file(folder, _VALUES, write_values)
    layout = {key: map_leaves(mark, value) if key in bulk else None for key, value in plan.skeleton.items()}
    rest = {key: value for key, value in plan.skeleton.items() if key not in bulk}
    files |= _write_file(folder, LAYOUT, lambda out: _append(out, layout))
    files |= _write_file(folder, META, lambda out: _append(out, rest))
    files |= _write_file(folder, METADATA, lambda out: pickle.dump(metadata, out, protocol=4))
    _write_file(folder, manifest.MANIFEST, lambda out: out.write(manifest.encode(files)))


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


def _shard_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _write_file(folder: Location, name: str, write: Callable[[Any], object]) -> manifest.Listing:
    with (folder / name).create() as stream:
        out = HashingWriter(stream)
        write(out)
    return {name: (out.tell(), out.checksum())}


def _append(out: HashingWriter, value: Any, tensors: single_file.Tensors = ()) -> tuple[int, int]:
    offset = out.tell()
    single_file.write_archive(out, value, tensors)
    return offset, out.tell() - offset

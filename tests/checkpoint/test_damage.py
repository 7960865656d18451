"""Damage is refused by name, and a checkpoint is never trusted to run code or to say how large it is."""

import hashlib
import os
import pickle
import random
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint
from lightning_lockstep.checkpoint.files import manifest, single_file
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checkpoint.storage.location import Location
from tests.checkpoint.helpers import FORMS, assert_same, file_in, save, sharded, version
from tests.support.ranks import rank, run_ranks

FILES = [".metadata", "__0_0.distcp", "__1_0.distcp", "layout.pt", "manifest.json", "meta.pt", "values.distcp"]


def _save_both(folder):
    for form in FORMS:
        for number in (1, 2):
            save(
                {**sharded(version(number, rows=8 + number)), "state_dict" + "x" * number: 0},
                folder / f"{form}{number}",
                form,
            )


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    run_ranks(2, _save_both, folder)
    return folder


@pytest.fixture
def copies(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copies")


def flip(file, position, bit=1):
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, position)[0] ^ bit]), position)


def refused(path, name):
    with pytest.raises(CheckpointError, match=re.escape(name)):
        load_checkpoint(path)


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_every_byte_of_a_file_is_covered(copies, stride):
    file = copies / "full1"
    size = file.stat().st_size
    for position in {*range(0, size, stride), *range(size - 110, size)}:
        flip(file, position, bit := 1 << position % 8)
        refused(file, "full1")
        flip(file, position, bit)
    assert load_checkpoint(file)["number"] == 1


def test_a_file_cut_or_extended_anywhere_is_refused(copies):
    file = copies / "full1"
    data = file.read_bytes()
    for length in [*range(0, len(data), 37), *range(len(data) - 110, len(data)), len(data) + 1]:
        file.write_bytes((data + b"\0")[:length])
        refused(file, "full1")


@pytest.mark.parametrize("name", FILES)
def test_each_file_of_a_folder_is_covered(copies, name):
    folder, file = copies / "sharded1", file_in(copies / "sharded1", name)
    assert set(os.listdir(folder)) == {".metadata", "meta.pt", *(file_in(folder, each).name for each in FILES)}
    data = file.read_bytes()
    damages = [data[:-1] or b"\0", data + b"\0"]
    for position in random.Random(0).sample(range(len(data)), min(len(data), 60)):
        damages.append(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
    for content in damages:
        file.write_bytes(content)
        refused(folder, name)
    if data:
        shutil.copy(file_in(copies / "sharded2", name), file)
        refused(folder, name if name != "manifest.json" else "sharded1")
    file.unlink()
    refused(folder, f"{name} is missing")


def _load_damaged(folder):
    for path, name in [("full1", "full1"), ("sharded1", "__1_0.distcp"), ("sharded2", "__0_0.distcp")]:
        with pytest.raises(CheckpointError, match=f"{name} is damaged"):
            open_checkpoint(folder / path, all_ranks("load"), None)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        open_checkpoint(folder / ("nowhere" if rank() == 2 else "full2"), all_ranks("load"), None)
    with pytest.raises(CheckpointError, match="full1 is damaged"):
        open_checkpoint(folder / ("full1" if rank() == 1 else "full2"), all_ranks("load"), None)


def test_every_rank_refuses(copies):
    flip(copies / "full1", 900)
    flip(file_in(copies / "sharded1", "__1_0.distcp"), 500)
    flip(file_in(copies / "sharded2", "__0_0.distcp"), 500)
    run_ranks(3, _load_damaged, copies)


def test_a_newer_format_is_refused_by_name(copies, monkeypatch):
    monkeypatch.setattr(single_file, "FORMAT", 3)
    save(version(1), copies / "newer", "full")
    refused(copies / "newer", "has checkpoint format 3, and this lightning-lockstep reads up to format 2")
    (copies / "sharded1" / "manifest.json").write_text('{"lockstep_format": 7, "anything": "else"}')
    refused(copies / "sharded1", "has checkpoint format 7")


class Unusual:
    pass


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ["state_dict", "hyper_parameters"])
def test_weights_only_is_honoured(tmp_path, form, key):
    save({key: {"weight": torch.ones(1), "object": Unusual()}}, tmp_path / "a", form)
    for weights_only in (None, True):
        with pytest.raises(pickle.UnpicklingError, match="Unusual"):
            load_checkpoint(tmp_path / "a", weights_only=weights_only)
    assert isinstance(load_checkpoint(tmp_path / "a", weights_only=False)[key]["object"], Unusual)


@pytest.mark.parametrize("name", ["../full1", "/etc/hostname", "..", "a/b", ""])
def test_a_manifest_cannot_point_outside(copies, name):
    (copies / "sharded1" / "manifest.json").write_bytes(manifest.encode({name: (1, "")}))
    refused(copies / "sharded1", "points outside its folder")


@pytest.mark.parametrize(
    "content", ["[]", "{}", "[" * 100_000, '{"lockstep_format": 1, "files": {"a": {"bytes": 1e999}}}']
)
def test_a_malformed_manifest_is_refused(copies, content):
    (copies / "sharded1" / "manifest.json").write_text(content)
    refused(copies / "sharded1", "manifest.json is damaged")


def test_a_manifest_past_the_limit_is_refused_unread(copies):
    os.truncate(copies / "sharded1" / "manifest.json", 60_000_000)
    refused(copies / "sharded1", "manifest.json is damaged: it has 60,000,000 bytes, and the limit for a manifest is 8")


@pytest.mark.parametrize(
    ("table", "message"), [("state_dict_metadata", "it lacks the tensor"), ("storage_data", "it does not say where")]
)
def test_metadata_that_lacks_a_tensor_is_named(copies, table, message):
    folder = copies / "sharded1"
    file = file_in(folder, ".metadata")
    getattr(metadata := pickle.loads(file.read_bytes()), table).popitem()
    file.write_bytes(data := pickle.dumps(metadata))
    old = manifest.read_manifest(Location.of(folder))
    files = old.files | {file.name: (len(data), hashlib.sha256(data).hexdigest())}
    (folder / "manifest.json").write_bytes(manifest.encode(files, old.prefix))
    refused(folder, f".metadata is damaged: {message} state_dict.plain")


def _huge_tensor(metadata):
    item = metadata.state_dict_metadata["state_dict.layer0"]
    item.size = item.chunks[0].sizes = torch.Size([2**40, 5])


def _every_span(**changes):
    return lambda metadata: [vars(info).update(changes) for info in metadata.storage_data.values()]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_huge_tensor, "more than the folder holds"),
        (_every_span(length=2**50), "shorter than .metadata says"),
        (_every_span(relative_path="../elsewhere"), "points outside its folder"),
        (lambda metadata: metadata.state_dict_metadata["state_dict.layer0"].chunks.clear(), "do not make up"),
        (lambda metadata: setattr(metadata, "version", Unusual()), "Unusual does not belong there"),
    ],
)
def test_metadata_is_not_trusted(tmp_path, edit, message):
    dcp.save(version(1), checkpoint_id=tmp_path)
    assert_same(load_checkpoint(tmp_path), version(1))
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    edit(metadata)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(tmp_path, message)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_checkpoints_are_checked_by_their_own_checksums(tmp_path):
    torch.save(version(1), tmp_path / "file")
    torch.save(version(1), tmp_path / "old", _use_new_zipfile_serialization=False)
    dcp.save(version(1), checkpoint_id=tmp_path / "folder")
    for name in ("file", "old", "folder"):
        is_trusted = name == "old" and torch.__version__ >= "2.16"  # which reads that format in no other way
        assert_same(load_checkpoint(tmp_path / name, weights_only=False if is_trusted else None), version(1))
    weights = version(1)["state_dict"]["layer1"].numpy().tobytes()
    for path, file in [("file", "file"), ("folder", "folder/__0_0.distcp")]:
        flip(tmp_path / file, (tmp_path / file).read_bytes().index(weights))
        refused(tmp_path / path, f"{file} is damaged")


def test_a_file_that_the_user_edited_and_saved_again_loads(copies):
    torch.save({**torch.load(copies / "full1"), "number": 5}, copies / "archive")
    assert load_checkpoint(copies / "archive")["number"] == 5

"""No save, link or removal deletes or writes over a file that the user has put in a folder."""

import errno
import os

import pytest
import torch.distributed.checkpoint as dcp

from lightning_lockstep import cli
from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, saving
from lightning_lockstep.checkpoint.files import single_file
from lightning_lockstep.checkpoint.storage.location import Location
from tests.checkpoint.helpers import FORMS, assert_same, file_in, save, version, whole_number
from tests.support.ranks import in_process

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")

# Most of them resemble a checkpoint's own.
NAMES = ["tokenizer.json", "layout.pt", "values.distcp", "ema.distcp", "__7_0.distcp", "my-meta.pt", "export/meta.pt"]


def add_files(folder, names):
    for name in names:
        if not folder.is_in_object_store:
            folder.fs.makedirs((folder / name).parent.path, exist_ok=True)
        (folder / name).write(b"mine")


def assert_kept(folder, names):
    assert [(folder / name).read() for name in names] == [b"mine"] * len(names)


@pytest.mark.parametrize("where", ["disk", "s3", "memory"])
def test_saving_and_removing_keep_them(tmp_path, bucket, where):
    path = {"disk": f"{tmp_path}/a", "s3": f"{bucket}/a", "memory": "memory://kept/a"}[where]

    def work():
        save(version(1), path, "sharded")
        folder = Location.of(path)
        backup = next(name for name in folder.children() if name.endswith("-meta.pt")) + ".bak"
        add_files(folder, names := [*NAMES, backup])
        save(version(2), path, "sharded")
        assert whole_number(path) == 2 and len(folder.children()) == 8 + len(names)
        assert_kept(folder, names)
        saving.remove(path)
        assert len(folder.children()) == len(names) and folder.parent.children() == ["a"]
        assert_kept(folder, names)

    in_process(work)


@pytest.mark.sample(1)
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_folder_of_other_things_takes_a_checkpoint_unless_a_name_clashes(tmp_path, bucket, where):
    def work():
        for name in ["todo.txt", "manifest.json", ".metadata", "meta.pt"]:
            folder = Location.of(f"{tmp_path if where == 'disk' else bucket}/with-{name}")
            add_files(folder, [name])
            if name == "todo.txt":
                assert saving.is_unfinished(folder.name)
                save(version(1), folder.name, "sharded")
                assert whole_number(folder.name) == 1 and not saving.is_unfinished(folder.name)
            else:
                with pytest.raises(IsADirectoryError, match=f"{name}, which belongs to no checkpoint"):
                    save(version(1), folder.name, "sharded")
            saving.remove(folder.name)
            assert folder.children() == [name]
            assert_kept(folder, [name])

    in_process(work)


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_file_does_not_take_the_place_of_their_folder(tmp_path, monkeypatch, moment):
    folder, write = Location.of(tmp_path / "a"), single_file.write
    save(version(1), folder.name, "sharded")
    if moment == "before":
        add_files(folder, ["notes.txt"])
    else:
        monkeypatch.setattr(single_file, "write", lambda *args: (add_files(folder, ["notes.txt"]), write(*args)))
    with pytest.raises(IsADirectoryError, match=r"notes\.txt, which belongs to no checkpoint"):
        save(version(2), folder.name, "full")
    assert whole_number(folder.name) == 1 and os.listdir(tmp_path) == ["a"]
    assert_kept(folder, ["notes.txt"])


def test_in_an_object_store_a_file_hides_their_folder(s3, bucket):
    def work():
        save(version(1), path := f"{bucket}/a", "sharded")
        add_files(Location.of(path), ["notes.txt"])
        save(version(2), path, "full")
        assert whole_number(path) == 2 and s3.keys(bucket) == ["a", "a/notes.txt"]

    in_process(work)


@pytest.mark.parametrize("form", FORMS)
def test_a_link_is_replaced_and_removed_but_never_followed(tmp_path, form):
    save(version(1), tmp_path / "best", "sharded")
    add_files(Location.of(tmp_path / "best"), ["notes.txt"])
    before = sorted(os.listdir(tmp_path / "best"))
    saving.link(tmp_path / "last", tmp_path / "best")
    saving.remove(tmp_path / "last")
    saving.link(tmp_path / "last", tmp_path / "best")
    save(version(2), tmp_path / "last", form)
    assert whole_number(tmp_path / "last") == 2 and not (tmp_path / "last").is_symlink()
    assert whole_number(tmp_path / "best") == 1 and sorted(os.listdir(tmp_path / "best")) == before


@pytest.mark.parametrize("has_links", [True, False])
def test_a_link_becomes_a_copy_in_their_folder(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
        monkeypatch.setattr(os, "link", refuse)
    save(version(0), tmp_path / "last", "sharded")
    add_files(Location.of(tmp_path / "last"), ["notes.txt"])
    for number in (1, 2):
        save(version(number), tmp_path / "best", "sharded")
        saving.link(tmp_path / "last", tmp_path / "best")
        saving.remove(tmp_path / "best")
        assert whole_number(tmp_path / "last") == number and len(os.listdir(tmp_path / "last")) == 9
        assert cli.main(["verify", str(tmp_path / "last")]) == 0
    assert_kept(Location.of(tmp_path / "last"), ["notes.txt"])


@pytest.mark.parametrize("lost", ["manifest.json", "layout.pt", "__0_0.distcp"])
def test_a_damaged_checkpoint_can_be_saved_over(tmp_path, lost):
    save(version(1), tmp_path / "a", "sharded")
    file_in(tmp_path / "a", lost).write_text("junk")
    save(version(2), tmp_path / "a", "sharded")
    assert whole_number(tmp_path / "a") == 2 and len(os.listdir(tmp_path / "a")) == 8


def test_what_torch_saves_into_our_folder_is_not_passed_over_in_silence(tmp_path):
    save(version(1), tmp_path, "sharded")
    ours = [file_in(tmp_path, "manifest.json"), *tmp_path.glob(file_in(tmp_path, "*").name)]
    dcp.save(version(2), checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="holds two checkpoints"):
        load_checkpoint(tmp_path)
    for file in ours:
        file.unlink()
    assert_same(load_checkpoint(tmp_path)["state_dict"], version(2)["state_dict"])

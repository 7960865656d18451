"""A reader beside a writer gets one whole checkpoint: the one that it has verified."""

import contextlib
import gc
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, loading, saving
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks, alone
from lightning_lockstep.checkpoint.storage import fetching, holding, owners
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.stored import in_memory
from tests.checkpoint.helpers import FORMS, assert_same, save, sharded, version, whole_number
from tests.support.ranks import in_process, rank, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=["disk", "s3"])
def path(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/last.ckpt"


def save_alone(number, path, form):
    """As another job does."""
    saving.save(version(number), path, ["state_dict"], alone(), saving.SaveOptions(sharded=form == "sharded"))


def number_of(opened):
    checkpoint = in_memory(opened)
    assert_same(checkpoint, version(checkpoint["number"]))
    return checkpoint["number"]


def before_first_call(patches, owner, name, action):
    function = getattr(owner, name)

    def once(*arguments):
        patches.setattr(owner, name, function)
        action()
        return function(*arguments)

    patches.setattr(owner, name, once)


@pytest.mark.sample(2)
@pytest.mark.parametrize("form", FORMS[::-1])
def test_a_save_at_each_stage_of_a_load(path, form):
    """One rank makes it, while the other goes ahead. The tensors are read after yet another save."""
    stages = [(fetching, "_new_scratch"), (fetching, "_download"), (fetching, "held")]
    stages += [(loading, "_which_copy"), (loading, "_verify"), (loading, "read")]

    def work():
        for owner, name in stages:
            save(sharded(version(1)), path, form)
            with pytest.MonkeyPatch.context() as patches:
                if rank() == (name != "_new_scratch"):
                    before_first_call(patches, owner, name, lambda: save_alone(2, path, form))
                opened = open_checkpoint(path, all_ranks("load"), True)
            save(version(3), path, form)
            yield number_of(opened)

    first, second = run_ranks(2, lambda: list(work()))
    assert first == second and set(first) == {1, 2}


@pytest.mark.parametrize("form", FORMS)
def test_a_save_between_two_ranks_opens(tmp_path, form):
    def work():
        save(sharded(version(1)), path := tmp_path / "a", form)
        group, hold = all_ranks("load"), fetching.held

        def hold_in_turn(source):
            fetching.held = hold
            first = hold(source) if rank() == 0 else None
            if rank() == 0:
                save_alone(2, path, form)
            group.gather_objects(None)
            return first or hold(source)

        fetching.held = hold_in_turn
        return number_of(open_checkpoint(path, group, True))

    assert run_ranks(2, work) == [2, 2]


@pytest.mark.parametrize("form", FORMS)
def test_ranks_that_hold_the_same_files_verify_each_byte_once(tmp_path, form):
    def work():
        save(sharded(version(1, rows=20_000)), tmp_path / "a", form)
        verified = []

        def progress_bar(doing):
            return contextlib.nullcontext(lambda done, total: verified.append(done))

        loading.use_verified(Location.of(tmp_path / "a"), all_ranks("load"), lambda *_: None, progress_bar)
        return sum(verified)

    assert 1 < sum(run_ranks(2, work)) / (3 * 20_000 * 5 * 4) < 1.05


@pytest.mark.sample(1)
@pytest.mark.parametrize("old", ["format_1", "stock"])
def test_a_folder_whose_names_are_used_again(path, tmp_path, monkeypatch, old):
    """Our save writes over its `.metadata` and `meta.pt`."""
    original = tmp_path / "original"
    if old == "stock":
        dcp.save({"state_dict": version(1)["state_dict"]}, checkpoint_id=original)
        torch.save({"number": 1}, original / "meta.pt")
    else:
        shutil.copytree(Path(__file__).parent / "format_1" / "sharded.ckpt", original)

    def work():
        expected, target = load_checkpoint(original), Location.of(path)
        for name in ("_which_copy", "_verify", "read"):
            saving.remove(path)
            target.fs.put(str(original), target.path, recursive=True)
            before_first_call(monkeypatch, loading, name, lambda: save_alone(2, path, "sharded"))
            found = load_checkpoint(path)
            assert_same(found, version(2) if found.get("number") == 2 else expected)

    in_process(work)


@pytest.mark.parametrize("forms", [("full",), ("sharded",), pytest.param(FORMS, marks=pytest.mark.slow)], ids="+".join)
@pytest.mark.parametrize("saves", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_ranks_load_beside_a_job_that_saves_all_the_time(path, forms, saves):
    def read():
        numbers = [0]
        while numbers[-1] < saves:
            numbers.append(number_of(open_checkpoint(path, all_ranks("load"), True)))
        return numbers

    in_process(save, version(0), path, forms[0])
    writer = os.fork()
    if writer == 0:
        try:
            for number, form in enumerate(itertools.cycle(forms)):
                save_alone(number, path, form)
        finally:
            os._exit(1)
    try:
        first, second = run_ranks(2, read, limit=200)
    finally:
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
    assert first == second == sorted(first)


def test_a_reader_that_is_always_overtaken_says_so(tmp_path, monkeypatch):
    def hold_too_late(source):
        save_alone(1, tmp_path / "a", "sharded")
        raise holding.replaced(source)

    monkeypatch.setattr(fetching, "held", hold_too_late)
    monkeypatch.setattr(loading, "_MOST_ATTEMPTS", 3)
    with pytest.raises(CheckpointError, match="was replaced 3 times while it was read"):
        load_checkpoint(tmp_path / "a")


def test_a_chunk_that_a_host_has_not_fetched_in_time_raises(bucket):
    def work():
        owners.socket.gethostname = lambda: f"host {rank()}"
        save(sharded(version(1)), path := f"{bucket}/a", "sharded")
        opened = open_checkpoint(path, all_ranks("load"), True)
        save(sharded(version(2)), path, "sharded")
        with pytest.raises(CheckpointError, match="was deleted or written over while the checkpoint was read"):
            in_memory(opened)

    run_ranks(2, work)


def test_a_file_that_another_program_writes_over_in_place(tmp_path, monkeypatch):
    def copy_over():
        shutil.copyfile(tmp_path / "damaged", tmp_path / "a")

    save(version(1), tmp_path / "a", "full")
    os.utime(tmp_path / "a", (0, 0))
    (tmp_path / "damaged").write_bytes((tmp_path / "a").read_bytes()[:-1] + b"!")
    before_first_call(monkeypatch, loading, "read", copy_over)
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        load_checkpoint(tmp_path / "a")


@pytest.mark.parametrize("form", FORMS)
def test_files_are_closed_with_the_last_tensor(tmp_path, form):
    def work():
        gc.disable()
        save(version(1), tmp_path / "a", form)
        gc.collect()
        before = psutil.Process().num_fds()
        assert whole_number(tmp_path / "a") == 1 and psutil.Process().num_fds() == before

    in_process(work)


@pytest.mark.parametrize("can_raise_limit", [True, False])
def test_a_folder_with_more_files_than_a_process_may_open(tmp_path, can_raise_limit):
    state = {f"weight{index}": torch.tensor([index]) for index in range(150)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "a", single_file_per_rank=False, sync_files=False))

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 512 if can_raise_limit else 128))
        opened = open_checkpoint(tmp_path / "a", alone(), True)
        if can_raise_limit:
            shutil.rmtree(tmp_path / "a")
        assert_same(in_memory(opened), state)

    in_process(work)

"""Whatever happens to a writer, the path holds the old checkpoint or the new one."""

import contextlib
import errno
import itertools
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, saving, wait_for_saves
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checkpoint.storage import owners, staging
from lightning_lockstep.checkpoint.storage.location import Location
from tests.checkpoint.helpers import FORMS, killed_at, save, sharded, version, whole_number
from tests.support.ranks import in_process, launch, rank, run_ranks
from tests.support.training import Task, loader, make_trainer

# Python reports each of these just before it happens. ctypes is how two folders are exchanged.
DISK_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "ctypes.dlsym"}


def at_each_change(watch):
    sys.addaudithook(lambda event, arguments: event in DISK_EVENTS and watch())


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("old", "new", "can_exchange"),
    [*itertools.product(FORMS, FORMS, [True]), ("sharded", "sharded", False)],
)
def test_a_kill_at_every_step_of_a_save(tmp_path, monkeypatch, old, new, can_exchange):
    if not can_exchange:  # as on NFS
        monkeypatch.setattr(staging, "_exchange", lambda one, other: False)
    path, found, gaps = tmp_path / "last.ckpt", [], 0
    for step in itertools.count():
        save(version(1), path, old)
        assert os.listdir(tmp_path) == ["last.ckpt"]
        was_killed = killed_at(step, lambda: save(version(2), path, new), at_each_change)
        gaps += not path.exists()
        found.append(whole_number(path))
        if not was_killed:
            break
    assert found == sorted(found) and found.count(1) > 4 and found.count(2) > 4
    assert gaps == (0 if can_exchange else 1)


def test_a_kill_at_every_step_of_relinking_and_removing(tmp_path):
    def move_on():
        saving.link(tmp_path / "last", tmp_path / "2")
        saving.remove(tmp_path / "1")

    save(version(2), tmp_path / "2", "sharded")
    for step in itertools.count():
        save(version(1), tmp_path / "1", "sharded")
        saving.link(tmp_path / "last", tmp_path / "1")
        was_killed = killed_at(step, move_on, at_each_change)
        whole_number(tmp_path / "last")
        assert not (tmp_path / "1").exists() or whole_number(tmp_path / "1") == 1
        if not was_killed:
            break
    assert step > 10 and sorted(os.listdir(tmp_path)) == ["2", "last"] and os.readlink(tmp_path / "last") == "2"


def _save_until_killed(path, form, background, victim, delay):
    save(sharded(version(0, rows=20_000)), path, form, background)
    wait_for_saves()  # the ranks are connected by now: no watchdog is there to end a rendezvous with a dead one
    assert rank() or os.listdir(path.parent) == [path.name]
    if rank() == victim:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    for number in itertools.count(1):
        save(sharded(version(number, rows=20_000)), path, form, background)


@pytest.mark.parametrize("seed", [(3, 4), pytest.param(range(108), marks=pytest.mark.slow)])
def test_a_kill_of_any_rank_at_a_random_moment(tmp_path, seed):
    for case in seed:
        form, victim, background = FORMS[case % 2], case // 2 % 2, case // 4 % 2 == 1
        delay = random.Random(case).uniform(0, 0.15)
        outcomes = launch(2, _save_until_killed, tmp_path / "last.ckpt", form, background, victim, delay, limit=40)
        assert outcomes[victim].exit_code == -signal.SIGKILL, outcomes[victim].error
        assert "LockstepError" in outcomes[1 - victim].error
        whole_number(tmp_path / "last.ckpt", rows=20_000)


@contextlib.contextmanager
def file_size_limit(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _save_without_room(folder):
    for (form, victim), background in itertools.product([("full", 0), ("sharded", 0), ("sharded", 1)], [False, True]):
        save(sharded(version(1)), folder / "last", form, background)
        wait_for_saves()
        with file_size_limit(100_000 if rank() == victim else -1), pytest.raises(OSError, match="last") as caught:
            save(sharded(version(2, rows=20_000)), folder / "last", form, background)
            if background:
                saving.after_saves(lambda: saving.remove(folder / "last"), background)
                wait_for_saves()
        assert caught.value.errno == errno.EFBIG
        assert whole_number(folder / "last") == 1
        assert rank() or os.listdir(folder) == ["last"]


def test_a_full_disk_raises_on_every_rank_and_keeps_the_old_checkpoint(tmp_path):
    run_ranks(2, _save_without_room, tmp_path)


def _save_to_read_only_folder(folder):
    for form in FORMS:
        save(sharded(version(1)), folder / form, form)
    os.chmod(folder, 0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    for form in FORMS:
        with pytest.raises(PermissionError, match=form):
            save(sharded(version(2)), folder / form, form)
        assert whole_number(folder / form) == 1
    os.seteuid(user)


def test_a_read_only_folder_raises_on_every_rank():
    with tempfile.TemporaryDirectory() as folder:  # unlike pytest's, another user can reach it
        run_ranks(2, _save_to_read_only_folder, Path(folder))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("names", [["todo.txt"], [".metadata", "manifest.json", "todo.txt"]])
def test_a_folder_of_other_things_is_not_replaced(tmp_path, form, names):
    (tmp_path / "notes").mkdir()
    for name in names:
        (tmp_path / "notes" / name).write_text("keep me")
    with pytest.raises(IsADirectoryError, match="no checkpoint"):
        save(version(1), tmp_path / "notes", form)
    assert os.listdir(tmp_path) == ["notes"] and sorted(os.listdir(tmp_path / "notes")) == names


def test_only_staging_folders_count_as_leftovers(tmp_path):
    (tmp_path / ".lockstep-notes").mkdir()
    under_way, abandoned = (f".lockstep-{'0' * 12}-1-{int(time.time()) - age}-000000" for age in (0, 2 * 24 * 3600))
    for name in (under_way, abandoned):  # of another host
        (tmp_path / name).mkdir()
    save(version(1), tmp_path / "a", "full")
    assert sorted(os.listdir(tmp_path)) == [under_way, ".lockstep-notes", "a"]


def test_a_reader_that_comes_too_early_leaves_the_save_alone(tmp_path):
    url = f"memory://{tmp_path}/a"
    with staging.new_file(Location.of(url), 4) as stream:
        stream.write(b"done")
        with pytest.raises(FileNotFoundError):
            load_checkpoint(url)
    assert Location.of(url).read() == b"done"


def _load_own_copies(folder, form):
    os.chdir(folder / str(rank()))
    with pytest.raises(CheckpointError, match=f"{form} is not the same checkpoint on rank 1 as on rank 0"):
        open_checkpoint(form, all_ranks("load_checkpoint"), None)


@pytest.mark.parametrize("form", FORMS)
def test_hosts_with_different_checkpoints_at_one_path_are_refused(tmp_path, form):
    for host in range(2):
        save(version(host), tmp_path / str(host) / form, form)
    run_ranks(2, _load_own_copies, tmp_path, form)


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_the_staging_folder_of_a_living_writer_is_left_alone(tmp_path, monkeypatch, is_elsewhere):
    with contextlib.ExitStack() as writing:
        with monkeypatch.context() as theirs:
            if is_elsewhere:  # where no process of this number runs
                theirs.setattr(owners, "this_host", lambda: "0" * 12)
                theirs.setattr(os, "getpid", lambda: 2**30)
            stream = writing.enter_context(staging.new_file(Location.of(tmp_path / "a"), 4))
        in_process(save, version(1), tmp_path / "a", "full")
        stream.write(b"done")
    assert (tmp_path / "a").read_bytes() == b"done"


@pytest.mark.parametrize(
    "token", ["0123456789abcdef", f"{'0' * 12}-1-9999999999-000000"], ids=["0.1.0", "another host"]
)
def test_a_folder_that_an_unknown_writer_moved_aside_comes_back(tmp_path, monkeypatch, token):
    monkeypatch.setattr(staging, "_SECONDS_BETWEEN_RENAMES", 0)
    save(version(1), tmp_path / f".lockstep-{token}" / "old" / "a", "sharded")
    assert whole_number(tmp_path / "a") == 1


def test_a_path_is_resolved_as_the_system_does(tmp_path):
    (tmp_path / "deep" / "real").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/real")
    save(version(1), f"{tmp_path}/link/../a.ckpt", "full")
    assert whole_number(tmp_path / "deep" / "a.ckpt") == 1


@pytest.mark.parametrize("fault", ["cannot rename", "Not a directory"])
def test_a_folder_that_cannot_take_checkpoints_fails_before_training(tmp_path, fault):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def work():
        os.replace = refuse  # as on Mountpoint for S3
        trainer = make_trainer("ddp", callbacks=ModelCheckpoint(tmp_path / "run" / "a"), enable_checkpointing=True)
        with pytest.raises(OSError, match=f"A trial save .*run/a failed.* {fault}"):
            trainer.fit(Task(), loader())
        assert trainer.global_step == 0

    if fault == "Not a directory":
        (tmp_path / "run").touch()
    run_ranks(2, work, init=False)
    assert os.listdir(tmp_path) == ["run"] * (fault == "Not a directory")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", FORMS)
def test_everything_is_synced_before_the_commit(tmp_path, monkeypatch, form):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    save(version(1), tmp_path / "a", form)
    assert events[-2:] == ["commit", str(tmp_path)]
    assert {os.path.basename(path) for path in events[:-2]} == {path.name for path in tmp_path.rglob("*")}

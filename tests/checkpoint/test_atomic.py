"""Whatever happens to a writer, the path holds the old checkpoint or the new one."""

import contextlib
import errno
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lockstep import DDPStrategy, cli
from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, saving, wait_for_saves
from lightning_lockstep.checkpoint.files import folder_writer
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checkpoint.storage import owners, saves, staging
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.strategies.trainer.newest import run_from_newest
from tests.checkpoint.helpers import FORMS, assert_same, killed_at, save, sharded, version, whole_number
from tests.support.ranks import in_process, launch, rank, run_ranks
from tests.support.training import QUIET, Task, loader, make_trainer

# Python reports each of these just before it happens.
DISK_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link"}
FIXTURES = Path(__file__).parent


def at_each_change(watch):
    sys.addaudithook(lambda event, arguments: event in DISK_EVENTS and watch())


def last_in(folder):
    """What `ckpt_path="last"` means to a Trainer with our strategy."""
    arguments = QUIET | {"enable_checkpointing": True}
    trainer = Trainer(accelerator="cpu", strategy=DDPStrategy(), callbacks=ModelCheckpoint(folder), **arguments)
    connector = trainer._checkpoint_connector
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return run_from_newest(trainer, connector._parse_ckpt_path, TrainerFn.FITTING, "last", True, True)


def check_other_readers(path):
    """torch's reader gets one whole save, and Lightning's never gets the `meta.pt` of another."""
    found = _load_distributed_checkpoint(path)
    number = int(found["state_dict"]["plain"][0])
    assert_same(found["state_dict"], version(number)["state_dict"])
    assert found.get("number", number) == number


@pytest.mark.sample(2)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("full", "sharded"),
        ("full", "full"),
        ("sharded", "full"),
        *(("link", form) for form in FORMS),
        ("sharded", "sharded"),
    ],
)
def test_a_kill_at_every_step_of_a_save(tmp_path, old, new):
    path, found = tmp_path / "run" / "last.ckpt", []
    save(version(1), tmp_path / "linked", "sharded")
    for step in itertools.count():
        if old == "link":
            saving.link(path, tmp_path / "linked")
        else:
            save(version(1), path, old)
        assert os.listdir(path.parent) == ["last.ckpt"] and (path.is_file() or len(os.listdir(path)) == 8)
        was_killed = killed_at(step, lambda: save(version(2), path, new), at_each_change)
        assert path.exists() or old != new
        assert last_in(path.parent) == str(path)
        found.append(whole_number(path))
        assert cli.main(["verify", str(path)]) == 0
        if path.is_dir():
            check_other_readers(path)
        if not was_killed:
            break
    assert found == sorted(found) and found.count(1) > 4 and found.count(2) > 4
    assert whole_number(tmp_path / "linked") == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("has_notes", [False, True])
def test_a_killed_first_save_is_never_the_last_checkpoint(tmp_path, has_notes):
    found = []
    for step in itertools.count():
        path = tmp_path / str(step) / "last-v1.ckpt"
        save(version(1), path.parent / "last.ckpt", "full")
        os.utime(path.parent / "last.ckpt", (0, 0))
        if has_notes:
            path.mkdir()
            (path / "notes.txt").touch()
        was_killed = killed_at(step, partial(save, version(2), path, "sharded"), at_each_change)
        found.append(whole_number(last_in(path.parent)))
        assert has_notes or path.exists() == (found[-1] == 2)
        if not was_killed:
            break
    assert found == sorted(found) and found.count(1) > 4 and found.count(2) > 4


def test_a_killed_save_does_not_make_an_older_folder_the_last(tmp_path):
    for number, name in enumerate(["last.ckpt", "last-v1.ckpt"]):
        save(version(number), tmp_path / name, "sharded")
        for each in (tmp_path / name, tmp_path / name / "manifest.json"):
            os.utime(each, (number, number))
    (tmp_path / "last.ckpt" / f"{owners.new_token()}-__0_0.distcp").touch()
    assert whole_number(last_in(tmp_path)) == 1


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("old", ["format_1", "format_2", "stock"])
def test_a_kill_at_every_step_of_saving_over_an_earlier_format(tmp_path, old):
    if old == "stock":
        dcp.save({"global_step": 3}, checkpoint_id=(original := tmp_path / "stock"))
    else:
        original = FIXTURES / old / "sharded.ckpt"
    found = []
    for step in itertools.count():
        path = shutil.copytree(original, tmp_path / str(step) / "last.ckpt")
        (path / "ema.distcp").write_text("mine")
        was_killed = killed_at(step, partial(save, version(2), path, "sharded"), at_each_change)
        found.append("global_step" not in load_checkpoint(path) and whole_number(path) == 2)
        save(version(3), path.parent / "other.ckpt", "full")
        kept = [name for name in os.listdir(path) if name != "ema.distcp"]
        assert len(kept) == 8 if found[-1] else sorted(kept) == sorted(os.listdir(original))
        assert (path / "ema.distcp").read_text() == "mine" and len(os.listdir(path.parent)) == 2
        if not was_killed:
            break
    assert found == sorted(found) and found.count(False) > 4 and found.count(True) > 4


class StartsAt(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_start(self, trainer, module):
        assert trainer.current_epoch == self.epoch


@pytest.mark.parametrize("start_method", ["popen", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_trainer_resumes_from_what_an_earlier_version_had_set_aside(tmp_path, start_method):
    def fit(epoch, start_method):
        callbacks = [ModelCheckpoint(tmp_path, save_last=True, save_top_k=0), StartsAt(epoch)]
        strategy = DDPStrategy(state_dict_type="sharded", start_method=start_method)
        arguments = QUIET | {"max_epochs": epoch + 1, "callbacks": callbacks, "enable_checkpointing": True}
        Trainer(accelerator="cpu", devices=2, strategy=strategy, **arguments).fit(Task(), loader(), ckpt_path="last")

    run_ranks(2, fit, 0, "popen", init=False)
    os.renames(tmp_path / "last.ckpt", tmp_path / f".lockstep-{'0' * 12}-1-1-000000" / "old" / "last.ckpt")
    if start_method == "spawn":
        in_process(fit, 1, start_method)
    else:
        run_ranks(2, fit, 1, start_method, init=False)
    assert os.listdir(tmp_path) == ["last.ckpt"]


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
        assert rank() or form == "full" or len(os.listdir(folder / "last")) == 9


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


def test_only_staging_folders_count_as_leftovers(tmp_path):
    (tmp_path / ".lockstep-notes").mkdir()
    under_way, abandoned = (f".lockstep-{'0' * 12}-1-{int(time.time()) - age}-000000" for age in (0, 2 * 24 * 3600))
    for name in (under_way, abandoned):  # of another host
        (tmp_path / name).mkdir()
    save(version(1), tmp_path / "a", "full")
    assert sorted(os.listdir(tmp_path)) == [under_way, ".lockstep-notes", "a"]


def test_a_reader_that_comes_too_early_leaves_the_save_alone(tmp_path):
    url = f"memory://{tmp_path}/a"
    with saves.new_file(Location.of(url), 4) as stream:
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
            stream = writing.enter_context(saves.new_file(Location.of(tmp_path / "a"), 4))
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


@pytest.mark.parametrize(("form", "is_first"), [("full", True), ("sharded", True), ("sharded", False)])
def test_everything_is_synced_once_before_the_commit(tmp_path, monkeypatch, form, is_first):
    path, events, fsync, replace = tmp_path / "a", [], os.fsync, os.replace
    if not is_first:
        save(version(0), path, form)
    committed = path if is_first else path / "manifest.json"
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda old, new: (events.append(new), replace(old, new)))
    save(version(1), path, form)
    commit = events.index(str(committed))
    assert events[commit + 1] == committed.parent.stat().st_ino
    for each in tmp_path.rglob("*"):
        assert each.stat().st_ino in events[:commit] and (each.is_dir() or events.count(each.stat().st_ino) == 1)


def test_two_first_saves_to_one_folder_both_succeed(tmp_path, monkeypatch):
    write_index = folder_writer.write_index

    def write_after_another_save(*arguments):
        monkeypatch.undo()
        save(version(1), tmp_path / "a", "sharded")
        (tmp_path / "a" / "notes.txt").touch()
        return write_index(*arguments)

    monkeypatch.setattr(folder_writer, "write_index", write_after_another_save)
    save(version(2), tmp_path / "a", "sharded")
    assert whole_number(tmp_path / "a") == 2 and len(os.listdir(tmp_path / "a")) == 9

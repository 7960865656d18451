"""Checkpoints on a real S3 server."""

import io
import itertools
import os
import subprocess
import sys
import tempfile

import pytest
import s3fs
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

from lightning_lockstep import cli
from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, saving
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checkpoint.storage import fetching, owners, saves
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.stored import copy_into, in_memory
from tests.checkpoint.helpers import FORMS, assert_same, killed_at, save, sharded, version, whole_number
from tests.support.platforms import everywhere
from tests.support.ranks import in_process, rank, run_ranks
from tests.support.training import Task, loader, make_trainer, seeded, weights

# With parts of 5 MiB, this makes an upload of two.
MANY_ROWS = 110_000


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", 5 << 20)


def barrier():
    all_ranks("a barrier")


def at_each_change(watch):
    call = s3fs.S3FileSystem._call_s3

    async def watched(self, method, *args, **kwargs):
        if not method.startswith(("list", "head", "get")):
            watch()
        return await call(self, method, *args, **kwargs)

    s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem.call_s3 = watched, s3fs.core.sync_wrapper(watched)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("full", "full"),
        ("sharded", "sharded"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in itertools.permutations(FORMS)),
    ],
)
def test_a_kill_at_every_request_of_a_save(s3, bucket, old, new):
    path, rows = f"{bucket}/run/last.ckpt", MANY_ROWS if new == "full" else 7

    def work():
        found = []
        for step in itertools.count():
            save(version(1, rows), path, old)
            was_killed = killed_at(step, lambda: save(version(2, rows), path, new), at_each_change)
            found.append(whole_number(path, rows=rows))
            save(version(3), f"{bucket}/run/other.ckpt", "full")
            form = old if found[-1] == 1 else new
            assert len(s3.keys(bucket)) - 1 == (1 if form == "full" else 8) and not s3.unfinished_uploads(bucket)
            if not was_killed:
                return found
        return None

    found = run_ranks(1, work, init=False, limit=300)[0]
    assert found == sorted(found) and found.count(1) > 3 and found.count(2) > 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", FORMS)
def test_data_travels_once_each_way(s3, bucket, form):
    path, rows = f"{bucket}/a.ckpt", 200_000
    size = 3 * rows * 5 * 4

    def work():
        save(sharded(version(0)), path, form)
        rank() or s3.take_requests()
        barrier()
        save(sharded(version(1, rows)), path, form)
        saved = rank() or s3.take_requests()
        assert_same(in_memory(open_checkpoint(path, all_ranks("load"), True)), version(1, rows))
        barrier()
        return saved, rank() or s3.take_requests()

    saved, loaded = run_ranks(3, work)[0]
    assert not any(request.is_copy for request in saved) and size < sum(each.uploaded for each in saved) < 1.02 * size
    assert len(saved) <= (11 if form == "full" else 24), saved
    assert size < sum(request.downloaded for request in loaded) < 1.02 * size


def test_each_host_fetches_what_it_needs(s3, bucket):
    """Small tensors, such as Adam's step counts, lie in every rank's file."""

    def work():
        owners.socket.gethostname = lambda: f"host {rank()}"
        checkpoint = sharded(version(1, rows=90_000))
        checkpoint["state_dict"] |= {f"step{index}": torch.tensor(index) for index in range(9)}
        save(checkpoint, f"{bucket}/a", "sharded")
        rank() or s3.take_requests()
        for name, stored in open_checkpoint(f"{bucket}/a", all_ranks("load"), True)["state_dict"].items():
            copy_into(checkpoint["state_dict"][name], stored)
        barrier()
        return rank() or sum(request.downloaded for request in s3.take_requests())

    assert 1 < run_ranks(3, work)[0] / (3 * 90_000 * 5 * 4) < 1.05


def test_a_key_with_two_slashes_is_another_key(bucket):
    def work():
        save(version(9), f"{bucket}/run/a", "full")
        for number, form in enumerate(["full", "sharded", "sharded", "full"]):
            save(version(number), f"{bucket}/run//a", form)
            assert whole_number(f"{bucket}/run//a") == number
        saving.remove(f"{bucket}/run//a")
        assert whole_number(f"{bucket}/run/a") == 9 and not Location.of(f"{bucket}/run//a").exists()

    in_process(work)


@pytest.mark.parametrize("form", FORMS)
def test_a_whole_bucket_is_refused_as_a_path(s3, bucket, form):
    def work():
        for path in (bucket, f"{bucket}/"):
            with pytest.raises((ValueError, CheckpointError), match=f"is a whole bucket.*{bucket}/a.ckpt"):
                save(version(1), path, form)

    run_ranks(2, work)
    assert not s3.keys(bucket)


def test_a_failure_after_the_commit_is_made_good_by_the_next_save(s3, bucket):
    def work():
        save(version(1), path := f"{bucket}/a", "sharded")
        s3.fail("PUT /[^/]*/a/meta.pt", 503)
        save(version(2), path, "sharded")
        s3.heal()
        save(version(3), f"{bucket}/b", "full")
        assert whole_number(path) == torch.load(io.BytesIO(Location.of(f"{path}/meta.pt").read()))["number"] == 2
        assert len(s3.keys(bucket)) == 9

    in_process(work)


def test_a_small_file_takes_two_requests(s3, bucket):
    in_process(save, version(0), f"{bucket}/run/a.ckpt", "full")
    s3.take_requests()
    in_process(save, version(1), f"{bucket}/run/a.ckpt", "full")
    assert [request.method for request in s3.take_requests()] == ["GET", "PUT"]


@pytest.mark.sample(2)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["s3", "memory", "disk"])
def test_a_path_is_no_pattern(s3, bucket, tmp_path, form, where):
    folder = {"s3": bucket, "memory": "memory://patterns", "disk": tmp_path}[where]

    def work():
        odd, plain = f"{folder}/[a]*?.ckpt", f"{folder}/abc.ckpt"
        save(version(9), plain, form)
        for number, as_form in enumerate([form, *FORMS, form]):
            save(version(number), odd, as_form)
            assert whole_number(odd) == number
        saving.remove(odd)
        assert Location.of(folder).children() == ["abc.ckpt"] and whole_number(plain) == 9

    in_process(work)


@pytest.mark.parametrize(("form", "how"), [("full", "reset"), ("sharded", 503)])
def test_passing_errors_are_retried(s3, bucket, form, how):
    def work():
        s3.fail("", how, every=7 if form == "sharded" else 3)
        for number in range(2):
            save(version(number), f"{bucket}/a", form)
        return whole_number(f"{bucket}/a")

    assert in_process(work) == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("form", "refused"), [("full", "PUT.*partNumber=2"), ("sharded", "PUT.*__1_0"), ("sharded", "PUT.*manifest")]
)
def test_a_lasting_error_fails_on_all_ranks_and_harms_nothing(s3, bucket, form, refused):
    def work():
        save(sharded(version(1)), path := f"{bucket}/a", form)
        before = s3.keys(bucket)
        rank() or s3.fail(refused, 503)
        with pytest.raises((OSError, CheckpointError), match="on purpose"):
            save(sharded(version(2, MANY_ROWS if form == "full" else 7)), path, form)
        barrier()
        s3.heal()
        assert whole_number(path) == 1
        barrier()
        save(sharded(version(3)), path, form)
        assert len(s3.keys(bucket)) == len(before) and not s3.unfinished_uploads(bucket)

    run_ranks(2, work)


def test_the_uploads_of_a_killed_save_are_aborted_page_by_page(s3, bucket):
    """moto lists all uploads at once, and S3 1,000 at a time. Here a page has two."""

    def work():
        killed = saves.Save(target := Location.of(f"{bucket}/a"))
        prefix, call = killed.open_folder().prefix, target.fs.call_s3
        name = bucket.removeprefix("s3://")
        for key in ["a.other", *(f"a/{prefix}__{number}_0.distcp" for number in range(5))]:
            call("create_multipart_upload", Bucket=name, Key=key)
        owners.release(killed.token)

        def in_pages(method, *more, **arguments):
            after = arguments.pop("KeyMarker", ""), arguments.pop("UploadIdMarker", "")
            answer = call(method, *more, **arguments)
            if method != "list_multipart_uploads":
                return answer
            left = [each for each in sorted((u["Key"], u["UploadId"]) for u in answer["Uploads"]) if each > after]
            page = [{"Key": key, "UploadId": upload} for key, upload in left[:2]]
            marks = {"NextKeyMarker": page[-1]["Key"], "NextUploadIdMarker": page[-1]["UploadId"]}
            return {"Uploads": page, "IsTruncated": len(left) > 2, **marks}

        target.fs.call_s3 = in_pages
        save(version(1), f"{bucket}/b", "full")

    in_process(work)
    assert s3.unfinished_uploads(bucket) == ["a.other"] and s3.keys(bucket) == ["b"]


def test_a_save_of_another_host_is_left_alone_even_at_the_same_path(s3, bucket, monkeypatch):
    def work():
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(owners, "this_host", lambda: "0" * 12)
            (theirs := saves.Save(target := Location.of(f"{bucket}/a"))).open_folder()
        (shard := target / f"{theirs.token}-__0_0.distcp").write(b"so far")
        with pytest.raises(FileNotFoundError, match=r"no save to .* has finished"):
            load_checkpoint(target.name)
        save(version(1), target.name, "sharded")
        assert shard.exists()
        monkeypatch.setattr(owners, "_LONGEST_SAVE_SECONDS", -1)
        save(version(1), f"{bucket}/b", "full")
        assert not shard.exists() and whole_number(target.name) == 1 and len(s3.keys(bucket)) == 9

    in_process(work)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_readers_and_a_full_temporary_folder(bucket, tmp_path, monkeypatch):
    def work():
        for number in range(2):
            save(version(number), path := f"{bucket}/a", "sharded")
        state = {"state_dict": version(7)["state_dict"]}
        dcp.load(state, storage_reader=FsspecReader(path))
        assert_same(state["state_dict"], version(1)["state_dict"])
        assert cli.main(["inspect", path]) == cli.main(["consolidate", path, f"{bucket}/b"]) == 0
        Location.of(path).fs.get(path, str(tmp_path / "copy"), recursive=True)
        assert whole_number(tmp_path / "copy") == whole_number(f"{bucket}/b") == 1
        monkeypatch.setattr(fetching, "_has_room", lambda size: False)
        assert whole_number(path) == 1
        with pytest.raises(OSError, match="Set TMPDIR"):
            load_checkpoint(f"{bucket}/b")

    in_process(work)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("form", FORMS)
def test_the_trainer_prunes_and_resumes(s3, bucket, form):
    def train(epochs, path=None):
        saver = ModelCheckpoint(f"{bucket}/run", "[{epoch}]", save_last=True)
        options = {"state_dict_type": form, "async_save": True}
        trainer = make_trainer("fsdp", options, max_epochs=epochs, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(task := seeded(Task), loader(12), ckpt_path=path)
        return weights(task)

    def work():
        tempfile.tempdir = os.getcwd()
        if form == "sharded":  # what another host's first save has left, whose name must stay in use
            Location.of(f"{bucket}/run/last.ckpt/{'0' * 12}-1-9999999999-000000-meta.pt").write(b"?")
        train(2)
        assert {key.split("/")[1] for key in s3.keys(bucket)} == {"[epoch=1].ckpt", "last.ckpt"}
        torch.testing.assert_close(train(3, f"{bucket}/run/last.ckpt"), train(3), atol=0, rtol=0)
        assert not [name for name in os.listdir() if name.startswith("lockstep-")]

    run_ranks(2, work, init=False)


def test_a_bucket_that_is_missing_fails_before_training(bucket):
    def work():
        trainer = make_trainer("ddp", callbacks=ModelCheckpoint(f"{bucket}-typo/run"), enable_checkpointing=True)
        with pytest.raises(OSError, match="A trial save to the checkpoint folder s3://"):
            trainer.fit(Task(), loader())
        assert trainer.global_step == 0

    run_ranks(2, work, init=False)


@pytest.mark.slow
def test_a_background_save_finishes_when_the_script_ends(s3, bucket):
    script = f"""
import time
from tests.checkpoint.helpers import *
saving.after_saves(lambda: time.sleep(1), background=True)
save(version(1), "{bucket}/a", "sharded", background=True)
"""
    # A name, unlike an address, is looked up in a thread.
    environment = os.environ | {"AWS_ENDPOINT_URL": s3.url.replace("127.0.0.1", "localhost"), "no_proxy": "localhost"}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert in_process(whole_number, f"{bucket}/a") == 1

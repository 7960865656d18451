"""On a zonal bucket of GCS, an upload destroys the object of its name as it begins."""

import itertools
import os
from functools import partial

import pytest

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.participants import alone
from lightning_lockstep.checkpoint.storage import saves
from lightning_lockstep.checkpoint.storage.location import Location
from tests.checkpoint.helpers import FORMS, killed_at, save, version, whole_number
from tests.support import zonal
from tests.support.ranks import in_process

PATH = "gs://bucket/last.ckpt"


def at_each_change(watch):
    zonal.ZonalStore.before_change = staticmethod(watch)


@pytest.mark.parametrize("form", FORMS)
def test_a_kill_at_every_request_of_a_save(tmp_path, form):
    def work():
        zonal.install(tmp_path)
        found = []
        for step in itertools.count():
            save(version(1), PATH, form)
            assert os.listdir(tmp_path / "bucket") == ["last.ckpt"]
            assert form == "full" or len(os.listdir(tmp_path / "bucket" / "last.ckpt")) == 8
            was_killed = killed_at(step, partial(save, version(2), PATH, form), at_each_change)
            found.append(whole_number(PATH))
            if not was_killed:
                return found
        return None

    found = in_process(work)
    assert found == sorted(found) and found.count(1) > 2 and found[-1] == 2


def test_a_save_that_fails_keeps_the_old_file(tmp_path):
    def work():
        zonal.install(tmp_path)
        save(version(1), PATH, "full")
        with pytest.raises(MemoryError), saves.new_file(Location.of(PATH), 4) as stream:
            stream.write(b"half")
            raise MemoryError
        assert whole_number(PATH) == 1 and os.listdir(tmp_path / "bucket") == ["last.ckpt"]

    in_process(work)


def test_a_bucket_that_cannot_rename_fails_in_the_trial(tmp_path):
    def work():
        zonal.install(tmp_path)
        saving.try_saving("gs://bucket", False, alone())
        zonal.ZonalStore.mv_file = zonal.ZonalStore.cp_file  # what gcsfs falls back to
        with pytest.raises(NotImplementedError):
            saving.try_saving("gs://bucket", False, alone())
        assert not os.listdir(tmp_path / "bucket")

    in_process(work)

"""A loader's workers are forked while a rank holds the snapshot of a background save."""

import os
import sys

import pytest
import torch

from lightning_lockstep.checkpoint.contents import list_contents
from lightning_lockstep.checkpoint.participants import alone
from lightning_lockstep.checkpoint.storage.snapshot import Snapshot


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can wipe pages in a child")
def test_a_forked_process_gets_none_of_the_snapshots_pages():
    contents = list_contents({"state_dict": {"weight": torch.ones(5000)}}, ["state_dict"], alone(), spread=False)
    Snapshot().take(contents, lambda: None)
    copy = contents.entries[0].local.numpy()
    child = os.fork()
    if child == 0:
        os._exit(int(copy.any()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert copy.all()

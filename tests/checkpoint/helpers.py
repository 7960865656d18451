"""Small states to save without Lightning, and a strict comparison."""

import itertools
import json
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_lockstep.checkpoint import load_checkpoint, saving
from lightning_lockstep.checkpoint.participants import all_ranks

FORMS = ("full", "sharded")


def save(checkpoint, path, form, background=False):
    options = saving.SaveOptions(sharded=form == "sharded", background=background)
    saving.save(checkpoint, path, ["state_dict"], all_ranks("save_checkpoint"), options)


def file_in(folder, name):
    """A folder's file, whose name on the disk begins with that of the save."""
    prefix = json.loads((folder / "manifest.json").read_text()).get("prefix", "")
    return folder / (name if name == "manifest.json" else prefix + name)


def version(number, rows=7):
    """A checkpoint that shows its number in every part, so that a mixture of two cannot pass for either."""
    weights = {f"layer{i}": torch.arange(rows * 5.0).view(rows, 5) + 1000 * number + i for i in range(3)}
    return {"number": number, "state_dict": {**weights, "plain": torch.full((3,), number)}}


def sharded(checkpoint):
    if not dist.is_initialized():
        return checkpoint
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {
        key: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None) if value.ndim == 2 else value
        for key, value in checkpoint["state_dict"].items()
    }
    return {**checkpoint, "state_dict": state}


def assert_same(actual, expected, where="checkpoint"):
    """Types, keys, order and bits."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}.{index}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{where}: {m}")
    else:
        assert actual == expected, where


def whole_number(path, **options):
    checkpoint = load_checkpoint(path)
    assert_same(checkpoint, version(checkpoint["number"], **options))
    return checkpoint["number"]


def killed_at(step, action, at_each_change):
    """Whether a process that runs `action` was killed before its `step`-th change to the storage."""
    child = os.fork()
    if child == 0:
        changes = itertools.count()
        try:
            signal.alarm(60)
            at_each_change(lambda: next(changes) == step and os.kill(os.getpid(), signal.SIGKILL))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0

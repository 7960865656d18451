import functools
import gc
import os
import secrets

import pytest
import torch

# Imported once here, so that no forked rank pays for it.
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.export._trace
from lightning.fabric.utilities import registry

from benchmarks.link import LinkUnavailable, two_hosts
from lightning_lockstep.comm import rendezvous
from tests.support import s3 as s3_support

pytest_plugins = ["tests.support.matrix", "tests.support.libraries", "tests.support.cores"]

# A thread pool does not survive a fork.
torch.set_num_threads(1)
# Nor does a CUDA context, which any other way of looking for a GPU would make.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Each Trainer and Fabric would read the metadata of every installed package.
registry.entry_points = functools.cache(registry.entry_points)
for group in ("lightning.pytorch.callbacks_factory", "lightning.fabric.callbacks_factory"):
    registry.entry_points(group=group)


def pytest_collection_finish():
    # The collector would otherwise touch, and so copy, every page that a rank inherits.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_backward_pass_in_this_process():
    """Autograd counts the devices at its first pass, so every later test on the simulated device would fail."""

    def refuse(*args, **kwargs):
        pytest.fail("This test runs a backward pass in pytest's own process. Use in_process or run_ranks.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "_engine_run_backward", refuse)
        os.register_at_fork(after_in_child=patch.undo)
        yield


@pytest.fixture(autouse=True)
def prompt_rendezvous(monkeypatch):
    """Rank 0 would sleep for a fifth of a usual test."""
    monkeypatch.setattr(rendezvous, "_POLL_SECONDS", 0.003)


@pytest.fixture
def link():
    try:
        with two_hosts() as link:
            yield link
    except LinkUnavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def s3():
    import s3fs  # noqa: F401

    with s3_support.running() as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """Its URL. Use it in forked processes only: s3fs starts a thread."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket(f"bucket-{secrets.token_hex(4)}")

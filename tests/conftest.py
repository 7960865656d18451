import gc
import os

import pytest
import torch

# Imported once here, so that no forked rank pays for it.
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp

import lightning_lockstep  # noqa: F401
from benchmarks.link import LinkUnavailable, two_hosts

pytest_plugins = ["tests.support.matrix"]

# A thread pool does not survive a fork.
torch.set_num_threads(1)
# Nor does a CUDA context, which any other way of looking for a GPU would make.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def pytest_collection_finish():
    # The collector would otherwise touch, and so copy, every page that a rank inherits.
    gc.freeze()


@pytest.fixture
def link():
    try:
        with two_hosts() as link:
            yield link
    except LinkUnavailable as reason:
        pytest.skip(str(reason))

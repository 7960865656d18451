"""The one way in which ranks compare tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lockstep.checksums import checksums
from tests.support.platforms import everywhere
from tests.support.ranks import device, rank
from tests.support.training import Net, assert_like_one_process, is_reference, make_fabric, seeded, sgd, weights


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(2, 70), st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8]), st.randoms())
def test_only_equal_values_have_one_checksum(length, dtype, random):
    values = torch.tensor(random.sample(range(1, 100), length)).to(dtype)
    changed = values.clone()
    changed[random.randrange(length)] = 0
    strided = torch.stack([values, changed], dim=1)[:, 0]
    shifted = torch.cat([values[:1], values])[1:]
    assert len(set(checksums([values, -values, values.flip(0), values.roll(1) * 0, changed]))) == 5
    assert len({*checksums([values, strided, shifted]), checksums([values, torch.ones(2**17)])[0]}) == 1


def test_empty_sparse_and_long_tensors():
    long = torch.ones(2**17 + 2)
    other = long.clone()
    other[-1] = -1
    sparse = [torch.tensor(values).to_sparse() for values in ([0.0, 1.0], [1.0, 0.0])]
    assert len(set(checksums([torch.ones(0), long, other, *sparse]))) == 5
    assert checksums([]) == []


@everywhere
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_assigned_gradients_that_differ_only_in_sign_are_averaged(kind):
    def work():
        fabric, net = make_fabric(kind), seeded(Net)
        _, optimizer = fabric.setup(net, sgd(net.parameters()))
        sign = 0 if is_reference() else (-1) ** rank()
        net.head.weight.grad = sign * torch.linspace(1, 2, 16).view(2, 8).to(device())
        optimizer.step()
        return weights(net)

    assert_like_one_process(2, work)

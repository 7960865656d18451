"""Muon gives one process's weights to the bit, and the ranks share its work."""

import random

import pytest
import torch
from torch import nn
from torch.optim import Muon

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.training import is_reference, make_fabric, weights

LAYOUTS = {
    "ddp": ("ddp", 3, {}),
    "fsdp": ("fsdp", 3, {}),
    "hybrid": ("fsdp", 4, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}),
    "offloaded": ("fsdp", 2, {"cpu_offload": True}),
}


class Matrices(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        torch.manual_seed(0)
        self.matrices = nn.ParameterList(map(torch.randn, shapes))

    def forward(self, step):
        """Its gradients are small whole numbers, which any mean over ranks leaves as they are."""
        generator = torch.Generator().manual_seed(step)
        used = [matrix for index, matrix in enumerate(self.matrices) if index != step]
        return sum((m * (12 * torch.randint(-9, 9, m.shape, generator=generator)).to(device())).sum() for m in used)


def train(kind, options, shapes):
    fabric, orthogonalised = make_fabric(kind, options), []
    original = torch_compat.orthogonalise
    torch_compat.orthogonalise = lambda *args: orthogonalised.append(args) or original(*args)
    net = fabric.setup_module(Matrices(shapes))
    first, *others = net.parameters()
    special = {"params": [first], "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    optimizer = fabric.setup_optimizers(Muon([special, {"params": others}], lr=0.02))
    for step in range(3):
        optimizer.zero_grad()
        fabric.backward(net(step))
        optimizer.step()
    stats = None if is_reference() else ParallelContext.current().world.stats
    return weights(net), len(orthogonalised), stats and stats.all_to_all.calls


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_processs_weights(layout, platform):
    (kind, size, options), dice = LAYOUTS[layout], random.Random(0)
    shapes = [(7, 5), (1, 6), (6, 1), (2, 9), *((dice.randint(1, 12), dice.randint(1, 12)) for _ in range(8))]
    expected, *_ = oracle(train, kind, options, shapes)
    results = run_ranks(size, train, kind, options, shapes, init=False)
    for found, count, exchanges in results:
        torch.testing.assert_close(found, expected, atol=2e-3 if platform.name == "cuda" else 1e-7, rtol=0)
        assert count > 0 and exchanges == (6 if kind == "fsdp" else 0)
    assert sum(count for _, count, _ in results) == 3 * (len(shapes) - 1) * (2 if layout == "hybrid" else 1)


@on("cpu", "native")
def test_more_ranks_than_matrices():
    shapes = [(1, 3), (4, 2)]
    expected, *_ = oracle(train, "fsdp", {}, shapes)
    for found, *_ in run_ranks(3, train, "fsdp", {}, shapes, init=False):
        torch.testing.assert_close(found, expected, atol=1e-7, rtol=0)


def test_ranks_with_other_gradients_raise():
    def work():
        net = (fabric := make_fabric("fsdp")).setup_module(Matrices([(2, 2)] * 2))
        fabric.backward(net(9))
        if rank() == 1:
            net.matrices[0].grad = None
        Muon(net.parameters()).step()

    assert all("gradients for the same matrices" in each.error for each in launch(2, work, init=False))


@on("cpu", "native")
def test_a_muon_of_ones_own_is_close_too():
    class Own(Muon):
        def step(self):
            return super().step()

    def work():
        net = (fabric := make_fabric("fsdp")).setup_module(Matrices([(7, 5), (1, 6), (5, 9)]))
        fabric.backward(net(9))
        Own(net.parameters(), lr=0.02).step()
        return weights(net)

    torch.testing.assert_close(run_ranks(3, work, init=False)[0], oracle(work), atol=1e-5, rtol=0)

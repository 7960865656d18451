"""A head that only some ranks use makes their buckets late. Nothing else in the backward pass may overtake them."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.platforms import on, on_every_transport
from tests.support.ranks import run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    batches,
    fit,
    is_reference,
    make_fabric,
    ones,
    seeded,
    sgd,
    shard,
    weights,
)

SMALL = {"bucket_cap_mb": 1e-4}


class Heads(nn.Module):
    """After two steps, in which DDP settles on its buckets, only the even samples use `rare`. They go to rank 0."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x, index):
        takes_rare = (index % 2 == 0) | (index < 12)
        x = self.usual(x)
        return torch.where(takes_rare[:, None], self.rare(x), x) if takes_rare.any() else x


class Normed(Task):
    def __init__(self):
        super().__init__()
        self.heads = Heads()
        for block in self.net.blocks:
            block.norm = nn.BatchNorm1d(8)

    def loss(self, batch):
        return (self.heads(self(batch[0]), batch[2]) - batch[1]).square().mean()


class Centred(Task):
    def __init__(self):
        super().__init__()
        self.heads = Heads()

    def loss(self, batch):
        output = self(batch[0])
        output = output - self.all_gather(output, sync_grads=True).reshape(-1, 2).mean(0)
        return (self.heads(output, batch[2]) - batch[1]).square().mean()


@on_every_transport
def test_beside_sync_batchnorm():
    def work():
        variants = [{}, {"find_unused_parameters": True}, {"ddp_comm_hook": allreduce_hook}]
        return [fit("ddp", Normed, SMALL | each, 24, sync_batchnorm=not is_reference()) for each in variants]

    assert_like_one_process(2, work)


@on_every_transport
def test_beside_a_differentiable_all_gather(platform):
    if platform.name == "native" and torch.__version__ < "2.13":
        pytest.skip("torch differentiates all_gather by an all-to-all, which its gloo lacks")

    class Retaining(Centred):
        def backward(self, loss):
            loss.backward(retain_graph=True)
            loss.backward()

    assert_like_one_process(
        2, lambda: [fit("ddp", build, {"bucket_cap_mb": 1e-6}, 24) for build in (Centred, Retaining)]
    )


@on("native", "sim", "cuda")
def test_beside_sync_batchnorm_behind_a_branch_that_is_seldom_taken():
    class Seldom(Task):
        def __init__(self):
            super().__init__()
            self.heads, self.norm = Heads(), nn.BatchNorm1d(2)

        def loss(self, batch):
            output = self(batch[0])
            output = self.norm(output) if self.global_step == 3 else output
            return (self.heads(output, batch[2]) - batch[1]).square().mean()

    options = SMALL | {"find_unused_parameters": True}
    assert_like_one_process(2, lambda: fit("ddp", Seldom, options, 30, sync_batchnorm=not is_reference()))


@on_every_transport
@pytest.mark.parametrize("body", ["replicated", "sharded"])
def test_beside_another_model(body):
    def work():
        fabric, net, heads = make_fabric("ddp", SMALL), seeded(Net), seeded(Heads)
        first, second = fabric.setup(net) if body == "replicated" else shard(net), fabric.setup(heads)
        optimizer = sgd([*net.parameters(), *heads.parameters()])
        for x, y, index in batches(24):
            optimizer.zero_grad()
            fabric.backward((second(first(x), index) - y).square().mean(), model=second)
            optimizer.step()
        return weights(net), weights(heads)

    assert_like_one_process(2, work)


@on("native", "sim", "cuda")
@pytest.mark.parametrize(
    ("beside", "options", "overlaps"),
    [
        ("nothing", {}, True),
        ("all_gather", {}, True),
        ("norm", {}, True),
        ("norm in eval mode", {}, True),
        ("norm", {"find_unused_parameters": False}, True),
    ],
)
def test_buckets_wait_no_longer_than_they_must(beside, options, overlaps):
    def hook(sent, bucket):
        sent.append(bucket.index())
        return allreduce_hook(None, bucket)

    def work():
        sent, sent_early, net = [], [], Net()
        if "norm" in beside:
            net.blocks[0].norm = nn.SyncBatchNorm(8).train(beside == "norm")
        fabric = make_fabric("ddp", SMALL | options)
        model = fabric.setup(net)
        model._forward_module.register_comm_hook(sent, hook)
        net.stem.weight.register_hook(lambda _: sent_early.append(len(sent)))
        for _ in range(3):
            sent.clear()
            output = model(ones(2, 4))
            fabric.backward((fabric.all_gather(output, sync_grads=True) if beside == "all_gather" else output).sum())
        assert sent == list(range(len(sent)))
        return sent_early[-1] > 0

    assert run_ranks(2, work, init=False) == [overlaps] * 2

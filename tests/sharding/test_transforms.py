"""The transforms of `torch.func`, and dual tensors, go through units. See Note [Transforms]."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad, functional
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.utils.checkpoint import checkpoint

import lightning_lockstep as lockstep
from lightning_lockstep.sharding.running.unit import unit_of
from tests.support.platforms import everywhere, on
from tests.support.ranks import in_process, rank, run_ranks
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    both_front_ends,
    is_reference,
    loader,
    make_trainer,
    ones,
    seeded,
    sgd,
    shard,
    weights,
)

# Each takes a function and a batch, and gives a result with a row for each sample.


def plain(function, x):
    return function(x)


def by_jvp(function, x):
    y, slope = jvp(function, (x,), (x.cos(),))
    return y + slope


def by_jvp_as_a_target(function, x):
    with torch.no_grad():
        _, slope = jvp(function, (x,), (x.cos(),))
    return function(x) + slope


def by_its_tangent_alone(function, x):
    return jvp(function, (x.detach(),), (x.cos(),))[1]


def by_dual_tensors(function, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def by_vmap(function, x):
    return vmap(function)(x)


def by_vmap_in_chunks(function, x):
    return vmap(function, chunk_size=2)(x)


def by_recomputed_vmap(function, x):
    return checkpoint(vmap(function), x, use_reentrant=False)


def by_grad(function, x):
    return grad(lambda x: function(x).sin().sum())(x)


def by_vjp(function, x):
    y, pull_back = vjp(function, x)
    return pull_back(y.cos())[0]


def by_jacrev(function, x):
    return vmap(jacrev(function))(x).mean(1)


def by_jacfwd(function, x):
    return vmap(jacfwd(function))(x).mean(1)


def by_hessian(function, x):
    return vmap(hessian(lambda row: function(row).sum()))(x).mean(1)


def by_two_backward_passes(function, x):
    return functional.jvp(function, x, x.cos(), create_graph=True)[1]


def by_batched_backward_pass(function, x):
    return functional.jacobian(lambda x: function(x).sum(0), x, create_graph=True, vectorize=True).mean(0)


def by_vmap_of_a_backward_pass(function, x):
    y = function(x := x.clone().requires_grad_())
    slopes = vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(torch.stack([y, y.cos()]).detach())
    return y * slopes.mean((0, 2))[:, None]


WAYS = [value for name, value in globals().items() if name.startswith("by_")]


def train(net, output_of, samples=12):
    optimizer = sgd(net.parameters())
    for x, _, _ in batches(samples):
        optimizer.zero_grad()
        (output_of(x.to(next(net.parameters()).dtype)) - 1).square().mean().backward()
        optimizer.step()
    return weights(net)


class Inside(Net):
    """Each block goes through a transform, with inputs that need a gradient."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.way(block, x).tanh()
        return self.head(x)


def around_the_model(way, **options):
    net = shard(seeded(Net).double(), **options)
    return train(net, functools.partial(way, net))


def around_each_block(way, **options):
    net = shard(seeded(Inside, way).double(), **options)
    return train(net, net)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("place", [around_the_model, around_each_block])
def test_each_transform_trains_as_on_one_process(place):
    assert_like_one_process(2, lambda: {way.__name__: place(way) for way in WAYS}, atol=1e-10, init=True)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing_policy": {Block}, "forward_prefetch": True},
        {"compile_units": {"backend": "aot_eager"}},
        {"sharding_strategy": "SHARD_GRAD_OP"},
        {"cpu_offload": True},
        {"auto_wrap_policy": {Block, nn.Linear}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_transforms_with_other_options(options):
    ways = [by_jvp, by_jvp_as_a_target, by_dual_tensors, by_vmap, by_jacrev]
    assert_like_one_process(2, lambda: {way.__name__: around_each_block(way, **options) for way in ways}, init=True)


@everywhere
def test_a_transform_of_code_that_uses_shards_outside_their_unit():
    def work():
        net = shard(seeded(Net))
        net.head.bias.requires_grad_(False)

        def method(x):
            x = net.blocks[0](net.stem(x)) * net.blocks[1].norm.weight.to(x.dtype).exp()
            return x @ net.head.weight.T + net.head.bias.cos()

        return {
            way.__name__: train(net, functools.partial(way, method))
            for way in (by_jvp, by_dual_tensors, by_vmap, by_jacrev)
        }

    assert_like_one_process(2, work, init=True)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_transforms_in_the_steps_of_both_front_ends(kind):
    class Flow(Task):
        def loss(self, batch):
            x = batch[0]
            return (by_jvp(self, x) - batch[1]).square().mean() + by_grad(self.net, x).square().mean()

    def work():
        task = seeded(Flow)
        trainer = make_trainer(kind, inference_mode=False)
        trainer.fit(task, loader(), loader(12))
        return trainer.callback_metrics["loss"].cpu(), both_front_ends(kind, Flow)

    assert_like_one_process(2, work)


@everywhere
def test_forward_mode_and_vmap_leave_the_blocks_sharded_and_may_run_on_one_rank():
    def work():
        net = shard(seeded(Net))
        for way in (by_jvp, by_dual_tensors, by_vmap):
            loss = way(net, ones(2, 4)).sum()
            assert is_reference() or not any(unit_of(block).fsdp.is_gathered for block in net.blocks)
            loss.backward()
        with torch.no_grad():
            alone = [by_jvp(net, ones(2, 4)) for _ in range(1 + rank())]
        with lockstep.summon_full_params(net), torch.no_grad():
            return alone[-1], by_jvp(net, ones(2, 4))

    assert_like_one_process(2, work, init=True)


@everywhere
def test_ranks_that_transform_different_blocks():
    class Routed(Net):
        def forward(self, x, way):
            rows = []
            for row in self.stem(x).split(1):
                block = self.blocks[int(row.sum().item() * 100) % len(self.blocks)]
                rows.append(way(block, row))
            return self.head(torch.cat(rows))

    def routed(way):
        net = shard(seeded(Routed, 3).double())
        return train(net, lambda x: net(x, way), 36)

    ways = [by_jvp, by_vmap]
    assert_like_one_process(2, lambda: {way.__name__: routed(way) for way in ways}, atol=1e-10, init=True)


@everywhere
def test_mixed_precision_casts_primals_and_tangents():
    def work():
        policy = MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32)
        net = shard(seeded(Net), auto_wrap_policy=set(), mixed_precision=policy)
        return by_jvp(net, ones(2, 4)).detach(), train(net, functools.partial(by_jvp, net))

    assert_like_one_process(2, work, init=True)


def test_linearize_is_refused_by_name():
    def work():
        with pytest.raises(RuntimeError, match=r"linearize cannot record it\. Use torch\.func\.jvp"):
            linearize(shard(seeded(Net)), ones(2, 4))

    run_ranks(2, work)


calls = st.tuples(st.integers(0, 2), st.sampled_from([plain, by_jvp, by_its_tangent_alone, by_vmap, by_vjp]))


@on("cpu", "native", "sim")
@settings(
    derandomize=True,
    max_examples=2,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.lists(calls, min_size=1, max_size=4), min_size=12, max_size=12))
def test_any_mixture_of_transformed_and_plain_calls(programs):
    class Programmed(Net):
        def forward(self, x, program):
            x = self.stem(x)
            for index, way in program:
                x = way(self.blocks[index], x).tanh()
            return self.head(x)

    def work():
        net = shard(seeded(Programmed, 3).double())
        steps = iter(programs)
        return train(net, lambda x: net(x, next(steps)), 6 * len(programs))

    expected = in_process(work)
    for result in run_ranks(2, work):
        torch.testing.assert_close(result, expected, atol=1e-10, rtol=0)

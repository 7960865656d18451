"""`compression=` through the Trainer and Fabric. PowerSGD is linear, so N ranks must give what one process gives."""

import copy
import threading
from dataclasses import replace

import lightning as L
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from benchmarks.link import LinkUnavailable, two_hosts
from lightning_lockstep.comm import CommStats, Group
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.strategies.models import compressor_of
from tests.compression.training import (
    FRONTS,
    Job,
    Model,
    SpoilLastRow,
    distance,
    make_strategy,
    make_trainer,
    train,
    train_alone,
)
from tests.support.oracles import oracle as one_process
from tests.support.platforms import everywhere
from tests.support.ranks import device, rank, run_ranks, world_size

POWERSGD = lockstep.PowerSGD(rank=2, warmup_steps=1)
ROUNDING = 1e-5
PLAIN = Job()
EVENTFUL = Job(batches=16, accumulate=2, clip=0.5, scaled=True, spoilt=(4, 9), idle=(6, 7, 11), zero=(2, 3))


def compressing(shards=1):
    """PowerSGD on the whole batch's gradients, for each shard's rows apart."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    group, compressors = (
        ParallelContext.current().world.group(torch.device("cpu")),
        [copy.deepcopy(POWERSGD) for _ in range(shards)],
    )

    def compress(gradients):
        for shard, compressor in enumerate(compressors):
            compressor.begin_backward(None)
            compressor.all_reduce({name: gradient.chunk(shards)[shard] for name, gradient in gradients.items()}, group)
            compressor.end_backward(())

    return compress


def oracle(job, shards=1):
    compressed, dense = one_process(lambda: (train_alone(job, compressing(shards)), train_alone(job)))
    assert distance(compressed, dense) > 100 * ROUNDING
    return compressed


def agreed(results):
    for theirs in results[1:]:
        torch.testing.assert_close(theirs, results[0], rtol=0, atol=0)
    return results[0]


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("size", "nodes", "mode", "options"),
    [
        (2, 1, "DDP", {"shared_memory": False, "bucket_cap_mb": 0.005}),
        (3, 1, "DDP", {"find_unused_parameters": True, "gradient_as_bucket_view": False}),
        (2, 1, "NO_SHARD", {}),
        (4, 2, "HYBRID_SHARD", {}),
    ],
)
def test_powersgd_gives_the_weights_of_one_process(size, nodes, mode, options):
    """Through accumulation, clipping, infs, a changing loss scale, and zero and missing gradients."""
    job = replace(EVENTFUL, nodes=nodes)

    def main():
        return [train(front, make_strategy(front, mode, compression=POWERSGD, **options), job) for front in FRONTS]

    expected = oracle(job, shards=2 if mode == "HYBRID_SHARD" else 1)
    for result in agreed(run_ranks(size, main, nodes=nodes)):
        assert distance(result, expected) < ROUNDING


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("size", "nodes", "modes"),
    [(2, 1, ["DDP", "SHARD_GRAD_OP", "NO_SHARD"]), (3, 1, ["FULL_SHARD"]), (4, 2, ["HYBRID_SHARD"])],
)
def test_casts_halve_the_bytes_in_every_mode(size, nodes, modes):
    job = replace(EVENTFUL, nodes=nodes)

    def main():
        results = []
        for mode in modes:
            for front, name in [("trainer", "fp16"), ("fabric", "fp16"), ("fabric", "bf16")]:
                strategy = make_strategy(front, mode, compression=name)
                results.append((name == "fp16", train(front, strategy, job)))
                assert 1.96 < strategy.comm_stats.compression_ratio <= 2.01
        return results

    expected = one_process(train_alone, job)
    for is_fp16, result in agreed(run_ranks(size, main, nodes=nodes)):
        assert 1e-6 < distance(result, expected) < (1e-4 if is_fp16 else 1e-3)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("size", "nodes", "mode"), [(3, 1, "DDP"), (4, 2, "HYBRID_SHARD")])
def test_a_resumed_run_continues_bit_for_bit(size, nodes, mode):
    job = Job(nodes=nodes)

    def main():
        for front, layout in zip(FRONTS, ["full", "sharded"], strict=True):
            options = {"bucket_cap_mb": 0.005} if mode == "DDP" else {}

            def strategy(front=front, layout=layout, options=options):
                return make_strategy(front, mode, compression=POWERSGD, state_dict_type=layout, **options)

            train(front, strategy(), replace(job, batches=3), save=f"{front}.ckpt")
            assert distance(train(front, strategy(), job, resume=f"{front}.ckpt"), train(front, strategy(), job)) == 0

    run_ranks(size, main, nodes=nodes)


@pytest.fixture
def double_precision():
    """Over steps, power iteration amplifies rounding. In fp64 that leaves room for a far stricter comparison."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@everywhere
@pytest.mark.usefixtures("double_precision")
def test_another_world_size_keeps_the_summed_error(tmp_path):
    def main(job, **files):
        return [
            train(front, make_strategy(front, compression=POWERSGD), job, **{k: v / front for k, v in files.items()})
            for front in FRONTS
        ]

    run_ranks(3, lambda: main(Job(batches=3), save=tmp_path))
    expected = oracle(PLAIN)
    for result in agreed(run_ranks(2, lambda: main(PLAIN, resume=tmp_path))):
        assert distance(result, expected) < 1e-11


class TakingTurns(Model):
    """Each optimizer gets a backward pass of its own, while the other's parameters are toggled off."""

    def __init__(self):
        super().__init__(PLAIN)
        self.automatic_optimization = False

    def configure_optimizers(self):
        parts = ([*self.blocks.parameters()], [*self.extra.parameters(), *self.head.parameters()])
        return [torch.optim.SGD(part, lr=0.1) for part in parts]

    def training_step(self, _):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self(self.current_epoch))
                optimizer.step()


@everywhere
@pytest.mark.usefixtures("double_precision")
def test_several_optimizers():
    def alone():
        model, compress = TakingTurns(), compressing()
        for index in range(PLAIN.batches):
            for optimizer in model.configure_optimizers():
                model.zero_grad()
                model(index).backward(inputs=optimizer.param_groups[0]["params"])
                compress({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
                optimizer.step()
        return model.state_dict()

    def main():
        model = TakingTurns()
        make_trainer(make_strategy("trainer", compression=POWERSGD), PLAIN).fit(model, DataLoader(range(1)))
        return model.state_dict()

    assert distance(agreed(run_ranks(2, main)), one_process(alone)) < 1e-11


def launched(strategy):
    fabric = L.Fabric(accelerator=device().type, strategy=strategy, devices=world_size())
    fabric.launch()
    return fabric


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@everywhere
def test_complex_and_channels_last_gradients():
    def main():
        results = []
        for compression in (None, "fp16", POWERSGD):
            fabric = launched(make_strategy("fabric", compression=compression))
            torch.manual_seed(rank())
            real, complex_ = torch.nn.Conv2d(8, 9, 2), torch.nn.Conv2d(9, 3, 1, dtype=torch.cfloat)
            real.register_forward_hook(lambda module, inputs, output: output.cfloat())
            model = fabric.setup(torch.nn.Sequential(real.to(memory_format=torch.channels_last), complex_))
            inputs = torch.randn(1, 8, 2, 2)  # one sample a rank, so that two directions hold the whole gradient
            for _ in range(2):
                model.zero_grad()
                fabric.backward(model(inputs).abs().sum())
            results.append(gradients(model))
        return results

    dense, *compressed = agreed(run_ranks(2, main))
    for result in compressed:
        assert distance(result, dense) < 2e-3


@everywhere
def test_the_first_pass_of_a_static_graph_ends_like_any_other():
    def main():
        results = []
        for static_graph in (False, True):
            fabric = launched(make_strategy("fabric", compression=lockstep.PowerSGD(2, 0), static_graph=static_graph))
            model = fabric.setup(Model(Job(spoilt=(0,))))
            for index in range(3):
                model.zero_grad()
                fabric.backward(model(index))
            results.append((gradients(model), compressor_of(model).state_dict()))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    run_ranks(2, main)


@everywhere
def test_an_inf_in_a_parameter_kept_whole_leaves_the_state_clean():
    def main():
        bare = Model(PLAIN)
        options = {"device_mesh": (2, 2), "ignored_modules": [bare.extra], "compression": lockstep.PowerSGD(2, 0)}
        fabric = launched(make_strategy("fabric", "HYBRID_SHARD", **options))
        model, optimizer = fabric.setup(bare, bare.configure_optimizers())
        fabric.backward(model(0))
        residuals = compressor_of(model).residuals
        before = copy.deepcopy(residuals)
        assert {"extra.weight", "blocks.0.0.weight"} <= before.keys()
        fabric.save("a.ckpt", {"model": model, "optimizer": optimizer})
        for layer in (bare.extra, bare.blocks[0][0]):  # and one in a single shard leaves the whole ones' state clean
            model.zero_grad()
            with layer.register_forward_hook(lambda layer, inputs, output: output + SpoilLastRow.apply(layer.weight)):
                fabric.backward(model(1))
            assert distance(residuals, before) == 0
        fabric.backward(model(2))
        fabric.load("a.ckpt", {"model": model, "optimizer": optimizer})
        assert distance(residuals, before) == 0

    run_ranks(4, main)


@everywhere
def test_an_idle_parameter_gets_its_residual_once():
    def main():
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
        fabric = launched(make_strategy("fabric", compression=lockstep.PowerSGD(1, 0), **options))
        bare = Model(Job(idle=(2,)))
        model, owed = fabric.setup(bare), []
        for index in range(3):
            model.zero_grad(set_to_none=False)
            fabric.backward(model(index))
            owed.append(fabric.all_reduce(compressor_of(model).residuals["extra.weight"].clone(), reduce_op="sum"))
        torch.testing.assert_close(bare.extra.weight.grad + owed[2], owed[1], rtol=0, atol=1e-7)

    run_ranks(2, main)


def test_replicas_out_of_the_compressors_reach_are_refused():
    def main():
        fabric = launched(make_strategy("fabric", "HYBRID_SHARD", device_mesh=(2, 1), compression=POWERSGD))
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
        with pytest.raises(ValueError, match="2-D mesh"):
            fabric.setup(fully_shard(Model(PLAIN), mesh=mesh))
        fabric.backward(fabric.setup(fully_shard(Model(PLAIN), mesh=mesh["shards"]))(0))
        assert fabric.strategy.comm_stats.compressed_gradient_bytes

    run_ranks(2, main)


class Signs(lockstep.Compressor):
    def all_reduce(self, gradients, group):
        for gradient in gradients.values():
            votes = gradient.sign().to(torch.int8)
            group.all_reduce(votes, "sum")
            gradient.copy_(votes).mul_(0.01 / group.size)


def test_a_users_own_class_and_the_modes_that_are_refused():
    def main():
        start = Model(PLAIN).state_dict()
        for front in FRONTS:
            strategy = make_strategy(front, compression=Signs())
            assert distance(train(front, strategy, Job(batches=1)), start) == pytest.approx(0.001, rel=1e-3)
            assert strategy.comm_stats.compression_ratio == 4
            for mode, compression in [("FULL_SHARD", "powersgd"), ("SHARD_GRAD_OP", Signs())]:
                with pytest.raises(ValueError, match="HYBRID_SHARD"):
                    train(front, make_strategy(front, mode, compression=compression), PLAIN)

    run_ranks(2, main)


def test_a_users_class_cannot_lose_its_work_in_silence():
    class Assigning(lockstep.Compressor):
        def all_reduce(self, gradients, group):
            gradients["weight"] = torch.zeros(2)

    class Returning(lockstep.Compressor):
        def all_reduce(self, gradients, group):
            return gradients

    for compressor, message in [(Assigning(), "item assignment"), (Returning(), "Returning.all_reduce must write")]:
        flat, group = torch.ones(2), Group([0, 1], 0, None, None, CommStats())
        with pytest.raises(TypeError, match=message):
            Averager(compressor).all_reduce(flat, {"weight": flat}, group)

    compressor = Signs()
    compressor.residuals["weight"] = flat
    assert compressor.residuals.keys() == {"weight"}
    compressor.residuals = {}


def test_communication_overlaps_the_backward_pass():
    """The first layer's backward waits for a bucket's reduction, which must therefore run meanwhile."""
    reduced = threading.Event()

    class Announcing(lockstep.PowerSGD):
        def all_reduce(self, gradients, group):
            super().all_reduce(gradients, group)
            reduced.set()

    def main():
        strategy = lockstep.fabric.DDPStrategy(compression=Announcing(2, 0), shared_memory=False, bucket_cap_mb=0.005)
        fabric, bare, in_time = L.Fabric(accelerator="cpu", strategy=strategy, devices=2), Model(PLAIN), []
        fabric.launch()
        model = fabric.setup(bare)
        fabric.backward(model(0))  # DDP starts with one bucket
        reduced.clear()
        bare.blocks[0][0].weight.register_hook(lambda _: in_time.append(reduced.wait(20)))
        fabric.backward(model(1))
        return in_time

    assert run_ranks(2, main) == [[True], [True]]


def test_comm_stats_agree_with_the_interface():
    def main(link):
        measured = {}
        for name in (None, "fp16", lockstep.PowerSGD(rank=16, warmup_steps=0)):
            strategy = lockstep.fabric.DDPStrategy(compression=name)
            fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=1, num_nodes=2)
            fabric.launch()
            model, host = fabric.setup(torch.nn.Linear(1024, 1024)), link.hosts[fabric.global_rank]
            fabric.barrier()
            strategy.comm_stats.reset()
            before = host.bytes_sent()
            for _ in range(3):
                fabric.backward(model(torch.ones(1024)).sum())
            fabric.barrier()
            measured[name] = sent = host.bytes_sent() - before
            assert sent == pytest.approx(strategy.comm_stats.bytes, rel=0.1)
            assert measured[None] / sent == pytest.approx(strategy.comm_stats.compression_ratio, rel=0.1)

    try:
        with two_hosts() as link:
            run_ranks(2, main, link, nodes=2, init=False, before=lambda rank: link.hosts[rank].enter())
    except LinkUnavailable as reason:
        pytest.skip(str(reason))

"""torch's DDP hooks through the Trainer and Fabric, on CPU."""

import gc
import pickle

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.torch_hooks import TorchHook
from tests.compression.training import FRONTS, Job, Model, distance, make_strategy, make_trainer, train, train_alone
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import run_ranks

SMALL_BUCKETS = {"bucket_cap_mb": 0.005}


def powersgd(**more):
    state = PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    return {"ddp_comm_state": state, "ddp_comm_hook": powerSGD_hook, **SMALL_BUCKETS, **more}


def post_local(period=3, **state):
    return {
        "ddp_comm_state": PostLocalSGDState(None, None, start_localSGD_iter=2, **state),
        "ddp_comm_hook": post_localSGD_hook,
        "model_averaging_period": period,
    }


def spread(weights):
    """How far the other rank's weights are from ours."""
    both = [None, None]
    dist.all_gather_object(both, weights)
    return distance(*both)


def quoted(calls: "list", bucket: "dist.GradBucket") -> "torch.futures.Future[torch.Tensor]":
    calls.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket)


@everywhere
def test_casts_and_a_users_own_function():
    job = Job(idle=(3,))
    dense = oracle(train_alone, job)

    def main():
        for front in FRONTS:
            for hook, wrapper, most in [
                (default_hooks.fp16_compress_hook, None, 2e-4),
                (default_hooks.bf16_compress_hook, None, 2e-3),
                (default_hooks.allreduce_hook, default_hooks.bf16_compress_wrapper, 2e-3),
            ]:
                result = train(front, make_strategy(front, ddp_comm_hook=hook, ddp_comm_wrapper=wrapper), job)
                assert most / 100 < distance(result, dense) < most
                assert spread(result) == 0
            calls = []
            for options in ({"ddp_comm_hook": quoted, "ddp_comm_state": calls}, {"ddp_comm_hook": Recorder(calls)}):
                calls.clear()
                assert distance(train(front, make_strategy(front, **options), job), dense) < 1e-6
                assert calls == [0] * job.batches

    run_ranks(2, main)


class Recorder:
    def __init__(self, calls):
        self.calls = calls

    def __call__(self, state, gradients):
        return quoted(self.calls, gradients)


def test_the_logging_name_under_fast_dev_run():
    class Reading(lockstep.DDPStrategy):
        def teardown(self):
            self.hook_name = self.model._get_ddp_logging_data()["comm_hook"]
            super().teardown()

    def main():
        wrapper = default_hooks.fp16_compress_wrapper
        for options, expected in [
            ({"ddp_comm_hook": default_hooks.bf16_compress_hook}, "bf16_compress_hook"),
            (powersgd(), "powerSGD_hook"),
            (powersgd(ddp_comm_wrapper=wrapper), wrapper(powerSGD_hook).__qualname__),
        ]:
            strategy, job = Reading(**options), Job(norm=True)
            make_trainer(strategy, job, fast_dev_run=True).fit(Model(job), DataLoader(range(1)))
            assert strategy.hook_name == expected

    run_ranks(2, main)


@pytest.mark.slow
@on_cpu_and_native
def test_wrapped_powersgd_trains_long_with_many_buckets():
    job = Job(batches=60, norm=True)

    def main():
        for front in FRONTS:
            options = powersgd(ddp_comm_wrapper=default_hooks.fp16_compress_wrapper)
            result, model = train(front, make_strategy(front, **options), job), Model(job)
            state, untrained = options["ddp_comm_state"], model(1000)
            assert state.iter == job.batches
            assert len(state.error_dict) >= 3
            assert spread(result) == 0
            model.load_state_dict(result, strict=False)
            assert model(1000) < untrained / 4

    run_ranks(2, main)


def test_a_powersgd_state_serves_a_second_fit_and_a_second_module():
    def main():
        job, options = Job(), powersgd()
        trainer, model = make_trainer(lockstep.DDPStrategy(**options), job), Model(job)
        trainer.fit(model, DataLoader(range(1)))
        trainer.fit_loop.max_epochs += 4
        trainer.fit(model, DataLoader(range(1)))
        assert options["ddp_comm_state"].iter == job.batches + 2
        assert spread(model.state_dict()) == 0

        fabric = L.Fabric(accelerator="cpu", strategy=lockstep.fabric.DDPStrategy(**powersgd()), devices=2)
        fabric.launch()
        twins = [fabric.setup(Model(job)) for _ in range(2)]
        for index in range(5):
            for twin in twins:
                twin.zero_grad()
                fabric.backward(twin(index))
        assert distance(*({name: p.grad for name, p in twin.named_parameters()} for twin in twins)) == 0

    run_ranks(2, main)


def test_a_powersgd_state_brings_nothing_from_a_deleted_model():
    def main():
        state = powersgd()["ddp_comm_state"]
        for width in (20, 30):
            ddp = DistributedDataParallel(torch.nn.Linear(width, width))
            TorchHook(state, powerSGD_hook).register(ddp, ParallelContext.current())
            for _ in range(4):
                ddp(torch.ones(width)).sum().backward()
            del ddp
            gc.collect()
        assert state.iter == 4
        assert type(pickle.loads(pickle.dumps(state)).error_dict) is dict

        ddp = DistributedDataParallel(torch.nn.Linear(2, 2, dtype=torch.cfloat))
        with pytest.raises(ValueError, match="complex"):
            TorchHook(state, powerSGD_hook).register(ddp, ParallelContext.current())

    run_ranks(1, main)


@everywhere
def test_post_local_sgd():
    dense = oracle(train_alone, Job())

    def main():
        for front in FRONTS:
            # Gradients are averaged in steps 1 and 2, and weights after steps 3, 6, ...
            for batches, differ in [(5, True), (6, False)]:
                strategy = make_strategy(front, **post_local(post_local_gradient_allreduce=False))
                result = train(front, strategy, Job(batches=batches))
                assert spread(result) > 1e-3 if differ else spread(result) == 0
            # The default subgroup is the node, which here is everyone.
            assert distance(train(front, make_strategy(front, **post_local()), Job()), dense) < 1e-6

    run_ranks(2, main)


def test_post_local_sgd_averages_every_optimizer_and_refuses_distributed_ones():
    def main():
        hook = TorchHook(PostLocalSGDState(None, None, 0), post_localSGD_hook, model_averaging_period=2)
        parameters = [torch.nn.Parameter(torch.tensor([float(dist.get_rank())])) for _ in range(2)]
        optimizers = [torch.optim.SGD([parameter]) for parameter in parameters]
        sum(parameters).backward()
        for optimizer in optimizers:
            hook.after_optimizer_step(optimizer, ParallelContext.current())
        assert [parameter.item() for parameter in parameters] == [0.5, 0.5]
        with pytest.raises(ValueError, match="distributed optimizer of type ZeroRedundancyOptimizer"):
            hook.after_optimizer_step(ZeroRedundancyOptimizer(parameters, torch.optim.SGD), ParallelContext.current())

        ddp = DistributedDataParallel(torch.nn.Linear(2, 2))
        hook.register(ddp, ParallelContext.current())
        assert dist.get_process_group_ranks(hook.state.subgroup) == [dist.get_rank()]
        dist.barrier()  # rank 0 holds the store, through which rank 1 may still be connecting its subgroup

    run_ranks(2, main, nodes=2)


def test_post_local_sgd_averages_in_place_whatever_moved_in_the_period():
    def main():
        hook = TorchHook(PostLocalSGDState(None, None, 1), post_localSGD_hook, model_averaging_period=2)
        layers = torch.nn.ModuleList(torch.nn.Conv2d(3, 4, 2) for _ in range(3)).to(memory_format=torch.channels_last)
        torch.nn.init.constant_(layers[2].weight, dist.get_rank())
        optimizer = torch.optim.SGD(layers.parameters())
        for layer in layers[:2]:
            optimizer.zero_grad()
            layer(torch.full((3, 2, 2), float(dist.get_rank()))).sum().backward()
            optimizer.step()
            hook.after_optimizer_step(optimizer, ParallelContext.current())
        assert [spread(layer.state_dict()) for layer in layers] == [0, 0, 1]
        assert layers[1].weight.is_contiguous(memory_format=torch.channels_last)

    run_ranks(2, main)


def test_a_hook_that_returns_no_future_is_named():
    def main():
        ddp = DistributedDataParallel(torch.nn.Linear(2, 2))
        TorchHook(hook=lambda state, bucket: bucket.buffer()).register(ddp, ParallelContext.current())
        with pytest.raises(TypeError, match="<lambda> must return a Future"):
            ddp(torch.ones(2)).sum().backward()

    run_ranks(1, main)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ddp_comm_hook": default_hooks.fp16_compress_hook, "compression": "fp16"}, "compression"),
        ({"ddp_comm_hook": "fp16"}, "must be a function"),
        ({"ddp_comm_hook": powerSGD_hook}, "needs a PowerSGDState"),
        ({"ddp_comm_hook": post_localSGD_hook}, "needs a PostLocalSGDState"),
        (powersgd(ddp_comm_hook=default_hooks.fp16_compress_hook), "needs a process group or None"),
        (post_local(period=None), "period is not provided"),
        (post_local(period=0), "positive integer"),
    ],
)
def test_arguments_that_cannot_work(front, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_strategy(front, **options)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ddp_comm_wrapper": default_hooks.fp16_compress_wrapper}, "`ddp_comm_wrapper` does nothing without a hook"),
        ({"ddp_comm_state": object()}, "`ddp_comm_state` does nothing without a hook"),
        ({"model_averaging_period": 4}, "belongs to post-localSGD"),
    ],
)
def test_arguments_that_lightning_ignores_get_a_warning(front, options, message):
    with pytest.warns(UserWarning, match=message):
        make_strategy(front, **options)


def test_it_unpickles_before_there_is_a_process_group():
    for state, hook in [(None, quoted), (PowerSGDState(None, matrix_approximation_rank=7), powerSGD_hook)]:
        restored = pickle.loads(pickle.dumps(lockstep.DDPStrategy(ddp_comm_state=state, ddp_comm_hook=hook)))
        assert (type(restored._ddp_comm_state), restored._ddp_comm_hook) == (type(state), hook)
    assert (restored._ddp_comm_state.matrix_approximation_rank, restored._ddp_comm_state.process_group) == (7, None)

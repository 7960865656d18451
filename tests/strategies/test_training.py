"""Both strategies, through both front ends, against one process."""

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.fsdp import ShardingStrategy

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere, on_every_transport
from tests.support.ranks import device, rank, run_ranks, world_size
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    fabric_fit,
    fit,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


class AdamTask(Task):
    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0, "lr": 0.003},
        ]
        return torch.optim.AdamW(groups, lr=0.01)


@pytest.mark.sample(3)
@everywhere
@both
@pytest.mark.parametrize("size", [1, 2, 3])
def test_weights_match_one_process_with_clipping_and_accumulation(kind, size):
    def work():
        return [
            fit(kind, gradient_clip_val=0.5, accumulate_grad_batches=4, max_epochs=2),
            fit(kind, gradient_clip_val=0.05, gradient_clip_algorithm="value"),
            fit(kind, AdamTask),
            fabric_fit(kind, accumulate=2, clip={"max_norm": 0.5}),
            fabric_fit(kind, clip={"max_norm": 0.1, "norm_type": float("inf")}),
            fabric_fit(kind, AdamTask, clip={"clip_val": 0.05}),
        ]

    assert_like_one_process(size, work)


@on_every_transport
def test_every_sharding_mode_matches_one_process(platform):
    layouts = [
        {"sharding_strategy": "full_shard", "keep_gradients_sharded": True},
        {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        {"sharding_strategy": "No_Shard"},
        {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (3, 1), "cpu_offload": True},
        {
            "backward_prefetch": None,
            "forward_prefetch": platform.name != "network",
            "activation_checkpointing_policy": {"Block"},
        },
    ]

    def work():
        return [
            fit("ddp", options={"bucket_cap_mb": 1e-4}, accumulate_grad_batches=2),
            *(fit("fsdp", options=each, accumulate_grad_batches=2, gradient_clip_val=0.5) for each in layouts),
            *(fabric_fit("fsdp", options=each, accumulate=2) for each in layouts),
        ]

    assert_like_one_process(3, work)


@on_every_transport
def test_hybrid_shards_within_each_node():
    def work():
        options = {"sharding_strategy": "HYBRID_SHARD"}
        nodes = {"num_nodes": 2, "devices": 3} if world_size() > 1 else {}
        task = seeded(Task)
        make_trainer("fsdp", options, gradient_clip_val=0.5, **nodes).fit(task, loader())
        if nodes:
            assert task.net.stem.weight.device_mesh.mesh.tolist() == [rank() // 3 * 3 + peer for peer in range(3)]
        return weights(task)

    assert_like_one_process(6, work, nodes=2)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_rank_holds_its_share_of_weights_and_moments(size):
    def share(task, optimizer):
        tensors = [*task.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
        assert len(tensors) == 2 * len(list(task.parameters()))
        return sum(t.to_local().untyped_storage().nbytes() for t in tensors) / sum(4 * t.numel() for t in tensors)

    def work():
        task = AdamTask()
        trainer = make_trainer("fsdp")
        trainer.fit(task, loader())
        fabric, other = make_fabric("fsdp"), AdamTask()
        model, optimizer = fabric.setup(other, other.configure_optimizers())
        fabric.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        return share(task, trainer.optimizers[0]), share(other, optimizer)

    for shares in run_ranks(size, work):
        assert all(0.7 / size < share < 1.2 / size for share in shares)


@everywhere
@both
def test_stages_run_in_any_order_and_repeatedly(kind):
    def work():
        task = seeded(Task)
        trainer = make_trainer(kind)
        results = [trainer.validate(task, loader(), verbose=False)]
        trainer.fit(task, loader(), loader())
        results.append(trainer.test(task, loader(), verbose=False))
        results.append(lockstep.gather_predictions(trainer.predict(task, loader())))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(task, loader(), loader())
        make_trainer(kind, fast_dev_run=2).fit(task, loader(), loader())
        return results, weights(task)

    assert_like_one_process(2, work)


def test_evaluation_under_inference_mode_does_not_spoil_training():
    def work():
        # Lightning uses inference mode on every backend that is not spelt "gloo".
        options = {"process_group_backend": "cpu:gloo"}
        task = seeded(Task)
        modes = []
        task.net.register_forward_hook(lambda *_: modes.append(torch.is_inference_mode_enabled()))
        trainer = make_trainer("fsdp", options)
        trainer.validate(task, loader(), verbose=False)
        assert all(modes)
        trainer.fit(task, loader())
        return trainer.test(task, loader(), verbose=False), weights(task)

    assert_like_one_process(2, work)


@pytest.mark.sample(4)
@everywhere
@both
@pytest.mark.parametrize(("precision", "atol"), [("64-true", 1e-12), ("bf16-mixed", 0.02), ("bf16-true", 0.04)])
def test_precision_means_what_it_means_on_one_device(kind, precision, atol):
    """16-bit sums depend on how the batch is split, so they get a few of bf16's steps at these weights' size."""

    class Converting(Task):
        def loss(self, batch):
            dtype = self.net.blocks[0].norm.weight.dtype
            return super().loss([batch[0].to(dtype), batch[1].to(dtype)])

    def work():
        return [run(kind, Converting, precision=precision) for run in (fit, fabric_fit)]

    assert_like_one_process(2, work, atol=atol)


@everywhere
def test_mixed_precision_gathers_in_16_bits_unless_told_to_compute_as_ddp_does():
    def work():
        def run(kind, **options):
            task, seen = seeded(Task), set()
            task.net.blocks[0].up.register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.dtype))
            make_trainer(kind, options, precision="bf16-mixed").fit(task, loader())
            assert {parameter.dtype for parameter in task.parameters()} == {torch.float32}
            return seen, weights(task)

        assert run("fsdp")[0] == {torch.bfloat16}
        seen, exact = run("fsdp", mixed_precision="autocast")
        assert seen == {torch.float32}
        torch.testing.assert_close(exact, run("ddp")[1], atol=0, rtol=0)

    run_ranks(2, work)


@everywhere
@both
def test_an_overflow_on_one_rank_skips_the_step_on_all(kind):
    class Overflowing(Task):
        def training_step(self, batch, batch_idx):
            # Only the first row of one weight overflows, and so only rank 0's shard.
            spike = self.net.head.weight[0, 0] * (float("inf") if batch_idx == 2 and 13 in batch[2] else 0)
            return self.loss(batch) + spike

    def work():
        results = []
        for run, plugin in ((fit, MixedPrecision), (fabric_fit, FabricMixedPrecision)):
            scaler = torch.amp.GradScaler(device().type, init_scale=64)
            results.append(run(kind, Overflowing, plugins=plugin("16-mixed", device().type, scaler)))
            assert scaler.get_scale() == 32
        return results

    assert_like_one_process(2, work, atol=2e-3)


@everywhere
def test_ranks_start_from_rank_zeros_buffers():
    def work():
        def build():
            net = Net()
            net.register_buffer("noise", torch.randn(3))
            net.register_buffer("mask", torch.rand(5) > 0.5)
            return Task(net)

        return [weights(make_fabric(kind).setup(seeded(build))) for kind in ("ddp", "fsdp")]

    assert_like_one_process(2, work, atol=0)

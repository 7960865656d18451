"""What lives on which device, and what happens there when a rank fails."""

import time

import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

import lightning_lockstep as lockstep
from lightning_lockstep.control import watchdog
from tests.support import platforms
from tests.support.platforms import on, on_devices
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    fit,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    ones,
    seeded,
    shard,
    weights,
)


class Perceptual(MeanSquaredError):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(2, 3).requires_grad_(False)

    def update(self, output, target):
        super().update(self.features(output), self.features(target))


class Measured(Task):
    def __init__(self):
        super().__init__()
        self.perceptual = Perceptual()

    def setup(self, stage):
        if stage == "test":
            self.late = MeanSquaredError()
            self.register_buffer("shift", torch.ones(2))

    def validation_step(self, batch, batch_idx):
        self.perceptual.update(self(batch[0]), batch[1])
        self.log("perceptual", self.perceptual)

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        self.late.update(self(batch[0]) + self.shift, batch[1])
        self.log("late", self.late)


@on_devices
@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}], ids=str)
def test_metrics_and_buffers_are_on_the_device_in_every_run_of_a_sharded_model(options):
    def work():
        task, trainer = seeded(Measured), make_trainer("fsdp", options)
        trainer.fit(task, loader(12), loader(7))
        return trainer.validate(task, loader(7), verbose=False), trainer.test(task, loader(7), verbose=False)

    assert_like_one_process(2, work)


@on_devices
def test_a_metric_may_share_a_sharded_layer():
    class Sharing(Task):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()
            self.error.stem = self.net.stem

        def validation_step(self, batch, batch_idx):
            self.error.update(self.error.stem(batch[0])[:, :2].contiguous(), batch[1])

        def on_validation_epoch_end(self):
            self.log("error", self.error.compute())
            self.error.reset()

    def work():
        task, arguments = seeded(Sharing), {"inference_mode": False, "num_sanity_val_steps": 0}
        make_trainer("fsdp", **arguments).fit(task, loader(12), loader(6))
        result = make_trainer("fsdp", **arguments).validate(task, loader(6), verbose=False)
        make_trainer("fsdp", **arguments).fit(task, loader(12))
        return result, weights(task)

    assert_like_one_process(2, work)


@on_devices
def test_what_an_evaluation_made_in_inference_mode_can_be_trained_with():
    class Caching(Task):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()
            self.register_buffer("table", torch.ones(2))

        def validation_step(self, batch, batch_idx):
            self.table = ones(2) * 2
            self.error.reset()

        def loss(self, batch):
            self.error.update(batch[1], batch[1])
            return (self(batch[0]) * self.table - batch[1]).square().mean()

    def work():
        task, trainer = seeded(Caching), make_trainer("fsdp", inference_mode=not is_reference())
        trainer.validate(task, loader(6))
        trainer.fit(task, loader(12))
        return weights(task)

    assert_like_one_process(2, work)


@on("sim", "simccl", "cuda")
def test_cpu_tensors_travel_beside_a_backend_for_devices():
    def work():
        fabric = make_fabric("ddp")
        mine = torch.tensor(1.0 + rank())
        return fabric.strategy.all_reduce(mine.clone()).item(), fabric.strategy.all_gather(mine).tolist()

    assert run_ranks(2, work, init=False) == [(1.5, [1, 2])] * 2


@on("sim", "simccl", "cuda")
@pytest.mark.parametrize("size", [1, 2])
def test_device_id_moves_a_cpu_module_and_its_inputs(size):
    def work():
        if platforms.current().backend != "gloo":
            with pytest.raises(ValueError, match=r"cannot carry CPU tensors\. Pass device_id"):
                lockstep.shard(Net())
        model = lockstep.shard(Net(), device_id=device().index)
        assert model(torch.ones(1, 4)).device == device()
        with lockstep.summon_full_params(model, offload_to_cpu=True):
            assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
        assert {parameter.device for parameter in model.parameters()} == {device()}

    run_ranks(size, work)


@on_devices
def test_a_model_from_the_meta_device_is_one_model_on_all_ranks():
    def work():
        with torch.device("meta"):
            net = Net()
        torch.manual_seed(rank())
        state = weights(shard(net, ignored_modules="head"))
        assert all(value.std() > 0.05 for value in state.values() if value.ndim == 2)
        return state

    torch.testing.assert_close(*run_ranks(2, work), atol=0, rtol=0)


@on_devices
def test_an_offloaded_fused_optimizer_refuses_a_rate_on_the_device():
    class Fused(Task):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=ones(()) / 100, fused=True)

    for outcome in launch(2, fit, "fsdp", Fused, {"cpu_offload": True}, init=False):
        assert "Pass lr as a number or a CPU tensor" in outcome.error


@platforms.everywhere
def test_a_compressor_computes_outside_autocast():
    class Checking(lockstep.Compressor):
        def all_reduce(self, gradients, group):
            seen.append((ones(1, 1) @ ones(1, 1)).dtype)

        def reduce_scatter(self, output, input, group):
            self.all_reduce({}, group)
            group.reduce_scatter(output, input, "mean")

    def work():
        for kind in ("ddp", "fsdp"):
            model = make_fabric(kind, {"compression": Checking(), "shared_memory": True}).setup(nn.Linear(2, 2))
            with torch.autocast(device().type, torch.bfloat16):
                model(ones(1, 2)).sum().backward()
        return seen

    seen = []
    assert run_ranks(2, work, init=False) == [[torch.float32] * 2] * 2


@on_devices
def test_a_rank_that_hears_of_a_failure_in_its_backward_pass_is_left_to_clean_up(monkeypatch):
    """The error comes up in autograd's thread."""
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_KILL_SECONDS", 0.5)

    def work():
        fabric = make_fabric("fsdp")
        loss = fabric.setup(Net())(ones(1, 4)).sum()
        if rank() == 1:
            raise ValueError("bad sample")
        with pytest.raises(lockstep.LockstepError, match="bad sample"):
            fabric.backward(loss)
        time.sleep(1)
        return "cleaned up"

    assert launch(2, work, init=False)[0].value == "cleaned up"


@on_devices
def test_a_call_in_the_backward_pass_is_shown_with_the_users_line():
    def work():
        fabric = make_fabric("fsdp")
        loss = fabric.setup(Net())(ones(1, 4)).sum()
        with pytest.raises(lockstep.LockstepError, match=r"rank 1: the start of the backward.*, at .*test_placement"):
            fabric.backward(loss) if rank() else fabric.barrier()

    run_ranks(2, work, init=False)

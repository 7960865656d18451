"""The ranks train one model: they take rank 0's initial values, and stop if they drift apart later."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd

import lightning_lockstep as lockstep
from lightning_lockstep.torch_compat import local_tensor
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank, run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    batches,
    both_front_ends,
    fit,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])
REPLICAS = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}


def drifting(at, what):
    class Drifting(Task):
        def on_train_batch_end(self, *args):
            if self.global_step == at and rank() == world_size() - 1:
                if what == "rate":
                    self.optimizers().param_groups[0]["lr"] /= 2
                else:
                    local_tensor(self.net.blocks[1].up.bias).data[0] += 1e-6

    return Drifting


class FromData(Task):
    """Its `shift` gets no gradient in the first step, so the result depends only on whose values it takes."""

    def __init__(self):
        super().__init__()
        self.shift, self.is_initialised = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if self.is_initialised:
            return self.net(x + self.shift)
        self.is_initialised = True
        self.shift.data.copy_(x[0])
        return self.net(x)


@everywhere
@both
def test_an_initialisation_from_data_takes_rank_0_s_values(kind):
    assert_like_one_process(2, both_front_ends, kind, FromData)


def test_so_does_one_before_a_first_save_or_for_an_optimizer_that_starts_late():
    def work():
        fabric, layers = make_fabric("ddp"), [nn.Linear(4, 1) for _ in range(2)]
        pairs = [fabric.setup(each, torch.optim.SGD(each.parameters())) for each in layers]
        for layer, (model, optimizer) in zip(layers, pairs, strict=True):
            for step, (x, _, _) in enumerate(batches()):
                if step == 0:
                    with torch.no_grad():
                        layer.bias -= model(x).mean()
                    if layer is layers[0]:
                        fabric.save("first.ckpt", {"model": model})
                fabric.backward(model(x).sum())
                optimizer.step()
        return [weights(layer) for layer in layers]

    torch.testing.assert_close(*run_ranks(2, work, init=False), rtol=0, atol=0)


@everywhere
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("kind", "options", "at", "what", "name", "found_at"),
    [
        ("fsdp", {}, 1, "rate", "learning rate of group 0 of SGD", 1),
        ("ddp", {}, 1, "weight", "parameter net.blocks.1.up.bias", 1),
        ("ddp", {}, 10, "weight", "parameter net.blocks.1.up.bias", 99),
        ("fsdp", REPLICAS, 6, "weight", "parameter net.blocks.1.up.bias", 6),
    ],
)
def test_later_drift_stops_every_rank(kind, options, at, what, name, found_at):
    def work():
        trainer = make_trainer(kind, options)
        with pytest.raises(lockstep.LockstepError, match=f"the {name} differs between ranks 0 and 1"):
            trainer.fit(seeded(drifting(at, what)), loader(900 if found_at == 99 else 36))
        return trainer.global_step

    assert [outcome.value for outcome in launch(2, work, init=False)] == [found_at] * 2


def test_a_drifted_model_replaces_no_checkpoint():
    def work():
        callbacks = [ModelCheckpoint("saved", "model", every_n_train_steps=1), OnExceptionCheckpoint("saved", "model")]
        trainer = make_trainer("ddp", callbacks=callbacks, enable_checkpointing=True)
        with pytest.raises(lockstep.LockstepError, match="DIFFERENT MODELS"):
            trainer.fit(seeded(drifting(5, "weight")), loader())
        return [torch.load(path)["global_step"] for path in Path("saved").glob("*.ckpt")]

    assert [outcome.value for outcome in launch(2, work, init=False)] == [[5]] * 2  # saved just before the edit


def test_drift_can_be_a_warning():
    def work():
        with warnings.catch_warnings(record=True) as caught:
            fit("ddp", drifting(2, "weight"), {"safeguards": lockstep.Safeguards(raise_on_drift=False)})
        return sum("DIFFERENT MODELS" in str(each.message) for each in caught)

    assert run_ranks(2, work, init=False) == [1, 0]


@pytest.mark.slow
def test_local_sgd_and_the_shards_of_replicas_are_no_drift():
    def work():
        state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], 0)
        options = {"ddp_comm_state": state, "ddp_comm_hook": local_sgd.post_localSGD_hook, "model_averaging_period": 4}
        fit("ddp", Task, options)
        fit("fsdp", Task, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)})

    run_ranks(4, work)


def test_fabric_compares_the_rates_of_all_optimizers_before_a_save():
    def work():
        fabric, layers = make_fabric("ddp"), [nn.Linear(1, 1) for _ in range(2)]
        _, optimizers = zip(*(fabric.setup(each, torch.optim.SGD(each.parameters())) for each in layers), strict=True)
        optimizers[1].param_groups[0]["lr"] += rank()
        with pytest.raises(lockstep.LockstepError, match=r"learning rate of group 0 of SGD \(model 2\)"):
            fabric.save("one.ckpt", {"first": layers[0]})

    run_ranks(2, work)


def test_an_optimizer_that_steps_inside_the_backward_pass_stops_before_its_update():
    def work():
        fabric, layer = make_fabric("ddp"), nn.Linear(4, 1, bias=False)
        model, optimizer = fabric.setup(layer), torch.optim.SGD(layer.parameters())
        layer.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        before = layer.weight.detach().clone()
        with pytest.raises(lockstep.LockstepError, match=r"SGD steps weight inside the backward pass, at .*test_drift"):
            fabric.backward(model(batches()[0][0]).sum())
        return torch.equal(layer.weight, before)

    assert [outcome.value for outcome in launch(2, work, init=False)] == [True, True]


@everywhere
@both
@pytest.mark.parametrize("how", ["itself", "alias", "once"])
@pytest.mark.sample(2)
def test_a_gradient_that_is_kept_stays(kind, how):
    class Keeping(Task):
        previous = None

        def on_before_optimizer_step(self, optimizer):
            now = [p.grad if how == "itself" else p.grad.detach() for p in self.parameters()]
            if self.previous is not None:
                for gradient, previous in zip(now, self.previous, strict=True):
                    gradient.add_(previous, alpha=0.5)
            if how != "once" or self.global_step == 3:
                self.previous = now

    assert_like_one_process(2, lambda: fit(kind, Keeping, samples=84, accumulate_grad_batches=2))


@everywhere
def test_gradients_stay_views_where_none_is_kept():
    class Looking(Task):
        def on_after_backward(self):
            self.storages = len({p.grad.untyped_storage().data_ptr() for p in self.parameters()})

    def work():
        make_trainer("ddp", gradient_clip_val=1).fit(task := Looking(), loader())
        return task.storages

    assert run_ranks(2, work, init=False) == [1, 1]


@everywhere
@both
def test_what_is_added_to_gradients_in_place_is_averaged(kind):
    class Adding(Task):
        def loss(self, batch):
            self.mean = batch[1].mean(0)
            return super().loss(batch)

        def on_after_backward(self):
            self.net.head.bias.grad.data += self.mean

    assert_like_one_process(2, fit, kind, Adding)


@everywhere
@both
@pytest.mark.sample(2)
def test_noise_that_is_added_to_gradients_keeps_its_size(kind):
    class Noisy(Task):
        def __init__(self):
            super().__init__()
            self.wide = nn.Parameter(torch.zeros(4000))

        def loss(self, batch):
            return super().loss(batch) + 0 * self.wide.sum()

        def on_after_backward(self):
            self.wide.grad += torch.randn(4000).to(self.device)

    def work():
        return fit(kind, Noisy, samples=6)["wide"].std() / 0.05

    assert_like_one_process(2, work, atol=0.1)


@everywhere
@both
@pytest.mark.parametrize("first", [None, torch.ones(1)])
@pytest.mark.sample(2)
def test_a_persistent_buffer_may_grow_and_another_is_a_ranks_own(kind, first):
    class Stateful(Task):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", first)
            self.register_buffer("constant", torch.rand(()))
            self.register_buffer("carried", torch.zeros(6 // world_size(), 4), persistent=False)

        def loss(self, batch):
            x, y, index = batch
            length = index // 6 * (index % 2)
            if length.any() and (self.table is None or len(self.table) <= length.max()):
                self.table = torch.arange(int(length.max()) + 1.0, device=x.device).cos()
            x = x + self.carried + self.constant + (self.table[length, None] if length.any() else 1)
            self.carried = x.detach() / 2
            return super().loss([x, y])

    def work():
        make_trainer(kind, max_epochs=2, num_sanity_val_steps=0).fit(task := seeded(Stateful), loader(24), loader(12))
        return weights(task.net)

    assert_like_one_process(2, work)

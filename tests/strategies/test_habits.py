"""Things that people do to their models on one device, and expect to go on doing."""

import copy
import pickle

import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on_cpu_and_native, on_every_transport
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import (
    Block,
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


class MomentumTeacher(Task):
    def __init__(self):
        super().__init__()
        self.teacher = Net().requires_grad_(False)

    def follow(self):
        for ours, theirs in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            ours.data = ours.data * 0.7 + theirs.data * 0.3

    def loss(self, batch):
        return super().loss([batch[0], batch[1] + self.teacher(batch[0])])


class EditsInTheStep(MomentumTeacher):
    def training_step(self, batch, batch_idx):
        self.follow()
        with torch.no_grad():
            self.net.head.weight.copy_(nn.functional.normalize(self.net.head.weight))
        self.net.stem.requires_grad_(batch_idx != 2)
        return self.loss(batch)


class EditsBetweenSteps(MomentumTeacher):
    def on_train_batch_end(self, *args):
        self.follow()


class MasksGradients(Task):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].up.weight.register_hook(lambda gradient: gradient.tril())
        self.decayed = [self.net.blocks[1].up.weight]

    def on_train_start(self):
        self.net.head.weight.register_hook(lambda gradient: gradient / 2)

    def loss(self, batch):
        return super().loss(batch) + self.decayed[0].square().sum() / 10

    def on_before_optimizer_step(self, optimizer):
        weight = self.net.blocks[1].up.weight
        weight.grad = weight.grad * ones(weight.shape).triu()
        self.net.blocks[0].up.weight.grad.view(-1)[::3] = 0


class GradientPenalty(Task):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return super().loss(batch) + slope.square().mean()


class Boxed:
    def __init__(self, value):
        self.value = value


class Leaky(Block):
    def forward(self, x):
        output = super().forward(x)
        self.auxiliary = (output * self.norm.weight).square().mean()
        return Boxed(output)


class Viewing(Block):
    def forward(self, x):
        return super().forward(x).view(x.shape)


class SideDoors(Task):
    def __init__(self):
        super().__init__()
        self.net.blocks = nn.ModuleList([Leaky(), Viewing(), Block()])
        self.net.blocks[2].down.register_forward_hook(lambda layer, args, output: self.features.append(output))

    def loss(self, batch):
        self.features, (leaky, viewing, hooked) = [], self.net.blocks
        x = leaky(self.net.stem(batch[0])).value
        y = viewing(x)
        y += x
        hooked(y)
        return (self.net.head(self.features[0]) - batch[1]).square().mean() + leaky.auxiliary


class ChosenInputs(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        loss = self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(loss, inputs=list(self.net.blocks.parameters()))
        self.optimizers().step()


class Normed(Task):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].norm = nn.BatchNorm1d(8)


HABITS = {
    "edits in the step": (EditsInTheStep, {}, {}),
    "edits between steps": (EditsBetweenSteps, {"sharding_strategy": "SHARD_GRAD_OP"}, {"accumulate_grad_batches": 2}),
    "gradient masks": (MasksGradients, {}, {}),
    "gradient penalty": (GradientPenalty, {}, {}),
    "side doors": (SideDoors, {"auto_wrap_policy": {Block}}, {}),
    "chosen inputs": (ChosenInputs, {}, {}),
}


@on_every_transport
@pytest.mark.parametrize("habit", HABITS)
def test_under_fsdp(habit):
    build, options, arguments = HABITS[habit]

    assert_like_one_process(2, lambda: fit("fsdp", build, options, **arguments))


@everywhere
def test_recomputation_counts_a_batch_once():
    options = {"activation_checkpointing_policy": {Block}}
    assert_like_one_process(2, lambda: fit("fsdp", Normed, options, sync_batchnorm=not is_reference()))


@on_cpu_and_native
def test_whole_tensor_operations_on_uneven_shards():
    def work():
        net = seeded(Net)
        net = net if is_reference() else lockstep.shard(net)
        weight = net.blocks[0].up.weight
        torch.manual_seed(0)
        with torch.no_grad():
            nn.init.orthogonal_(weight)
            weight.add_(torch.randn_like(weight))
            vector = nn.utils.parameters_to_vector(net.parameters())
        with lockstep.summon_full_params(net):
            exported = pickle.loads(pickle.dumps(copy.deepcopy(net)))
        return vector, exported(torch.ones(1, 4))

    assert_like_one_process(3, work, init=True)


@everywhere
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_layer_that_is_added_during_training_trains_alike_with_a_warning(kind):
    class Growing(Task):
        def on_train_start(self):
            self.extra = nn.Linear(2, 2, device=self.device)
            nn.init.eye_(self.extra.weight), nn.init.zeros_(self.extra.bias)
            self.trainer.optimizers[0].add_param_group({"params": self.extra.parameters()})

        def forward(self, x):
            return self.extra(self.net(x))

    expected, outcomes = oracle(fit, kind, Growing), launch(2, fit, kind, Growing)
    assert "extra.weight was added to the model after set-up" in outcomes[0].output
    for outcome in outcomes:
        torch.testing.assert_close(outcome.value, expected, atol=1e-5, rtol=0)


@everywhere
def test_what_cannot_be_kept_in_step_is_refused():
    class Replacing(Task):
        def on_train_batch_end(self, *args):
            self.net.head.weight = nn.Parameter(torch.zeros(2, 8))

    def work():
        with pytest.raises(RuntimeError, match=r"net\.head\.weight was replaced"):
            fit("fsdp", Replacing)
        with pytest.raises(RuntimeError, match="was edited during a step"):
            fit("fsdp", EditsInTheStep, precision="bf16-mixed")
        net = shard(Net())
        with pytest.raises(RuntimeError, match="cannot change its shape or dtype"):
            net.head.bias.data = torch.zeros(2).double()
        net(torch.ones(1, 4)).sum().backward()
        with pytest.raises(RuntimeError, match=r"stem\.weight was replaced or converted"):
            net.double()(torch.ones(1, 4).double())

    run_ranks(2, work)


@everywhere
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_in_fabric(kind):
    """A frozen teacher, a distribution as output, calls to parts, torch's own clipping, and kept gradients."""

    class Policy(Net):
        def forward(self, x):
            return torch.distributions.Normal(self.head(self.stem(x)), 1.0)

    def work():
        fabric, net = make_fabric(kind, {"auto_wrap_policy": set()} if kind == "fsdp" else {}), seeded(Policy)
        model, teacher = fabric.setup(net), fabric.setup(seeded(Net).requires_grad_(False))
        optimizer = sgd([*net.stem.parameters(), *net.head.parameters()])
        copied = copy.deepcopy(model)
        for x, y, _ in batches():
            optimizer.zero_grad()
            fabric.backward(-model(x).log_prob(y + teacher(x)).mean())
            first = net.head.weight.grad
            optimizer.zero_grad()
            fabric.backward(model.head(model.stem(x)).square().mean())
            net.head.weight.grad += first
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        return weights(net), weights(copied)

    assert_like_one_process(2, work)


@pytest.mark.sample(1)
@on_every_transport
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_goes_on_after_a_backward_pass_ran_out_of_memory(kind):
    def fail(gradient):
        raise MemoryError

    def work(syncs):
        fabric, net = make_fabric(kind), seeded(Net)
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        for index, (x, y, _) in enumerate(batches()):
            optimizer.zero_grad()
            if index % 2:
                with fabric.no_backward_sync(model, enabled=not syncs):
                    fabric.backward((model(x) - y).square().mean())
                optimizer.step()
                continue
            hook = net.blocks[0].up.register_forward_hook(lambda _, args, output: output.register_hook(fail) and None)
            with hook, fabric.no_backward_sync(model, enabled=not syncs), pytest.raises(MemoryError):
                fabric.backward(model(x).sum())
        return weights(net)

    assert_like_one_process(2, work, False)
    if kind == "fsdp":
        assert_like_one_process(2, work, True)
    else:
        assert all("run backward under no_sync" in outcome.error for outcome in launch(2, work, True))


@everywhere
def test_lbfgs_and_parameters_of_each_ranks_own_under_ddp():
    class Searching(Task):
        def __init__(self):
            super().__init__()
            self.own = nn.Linear(1, 1 + rank())
            self._ddp_params_and_buffers_to_ignore = ["own.weight", "own.bias"]

        def on_train_end(self):
            del self.own

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    assert_like_one_process(2, lambda: fit("ddp", Searching, samples=12, precision="64-true"))

"""A parameter stays the same object, and an edit through any reference reaches the weight that a step uses."""

import copy
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.load import _lazy_load
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from lightning_lockstep.layout import is_sharded
from tests.support.platforms import everywhere, on, on_cpu_and_native
from tests.support.ranks import device, in_process, rank, run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    batches,
    fit,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    shard,
    weights,
)


def steps(net, optimizer, data):
    for inputs, targets, _ in data:
        optimizer.zero_grad()
        (net(inputs) - targets).square().mean().backward()
        optimizer.step()


class Tagged(nn.Parameter):
    def describe(self):
        return f"tagged {self.tag}"


@everywhere
def test_a_parameter_stays_the_same_object_through_sharding_and_back():
    def work():
        net = seeded(Net)
        net.blocks[1].up.weight = net.blocks[0].up.weight
        net.head.weight = Tagged(net.head.weight.data)
        net.head.weight.tag = "head"
        references = [weakref.ref(parameter) for parameter in net.parameters()]
        slow = {id(parameter) for parameter in net.blocks.parameters()}
        net.stem.weight.register_hook(lambda gradient: 2 * gradient)
        early = torch.optim.Adagrad(net.stem.parameters())  # it builds its state at once

        def check():
            assert all(ref() is parameter for ref, parameter in zip(references, net.parameters(), strict=True))
            assert all(isinstance(parameter, nn.Parameter) for parameter in net.parameters())
            assert isinstance(net.head.weight, Tagged) and net.head.weight.describe() == "tagged head"

        shard(net)
        check()
        assert is_reference() or all(map(is_sharded, net.parameters()))
        late = torch.optim.SGD([{"params": [p], "lr": 0.01 if id(p) in slow else 0.1} for p in net.parameters()])
        for optimizer in (late, early):
            steps(net, optimizer, batches(18))
        check()
        lockstep.unshard(net)
        check()
        assert type(net.head.weight) is Tagged and type(net.stem.weight) is nn.Parameter
        steps(net, early, [[torch.ones(1, width, device=device()) for width in (4, 2, 1)]])
        return weights(net)

    assert_like_one_process(2, work, init=True)


def test_a_parameter_from_the_meta_device_stays_the_same_object():
    def work():
        with torch.device("meta"):
            net = Net()
        before = list(net.parameters())
        optimizer = sgd(before)
        shard(net)
        assert all(old is new and not new.is_meta for old, new in zip(before, net.parameters(), strict=True))
        initial = weights(net)
        steps(net, optimizer, batches(6))
        assert not any(torch.equal(initial[name], value) for name, value in weights(net).items())

    run_ranks(2, work)


def lerp_each(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, 0.3)


def lerp_data(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.data.mul_(0.7).add_(source.data, alpha=0.3)


def assign_data(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.data = 0.7 * target.data + 0.3 * source.data


def lerp_rows(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target[-1:].lerp_(source[-1:], 0.3)


def lerp_lists(targets, sources):
    torch._foreach_lerp_(list(targets), list(sources), 0.3)


def lerp_out(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        torch.add(0.7 * target, source, alpha=0.3, out=target)


def through_vector(targets, sources):
    flat = [nn.utils.parameters_to_vector(each) for each in (targets, sources)]
    nn.utils.vector_to_parameters(flat[0].lerp(flat[1], 0.3), targets)


IN_PLACE = [lerp_each, lerp_data, lerp_rows, lerp_lists, lerp_out]
REFERENCES = {
    "parameters": lambda net: list(net.parameters()),
    "data": lambda net: [parameter.data for parameter in net.parameters()],
    "state dict": lambda net: list(net.state_dict().values()),
    "views": lambda net: [parameter.data.view(-1) for parameter in net.parameters()],
}
PLANS = st.tuples(st.sampled_from(list(REFERENCES)), st.sampled_from(["__init__", "start", "step"]))


class Taught(Task):
    """Each step moves a teacher towards the student, in one of the ways of `plans`, and then uses the teacher."""

    def __init__(self, plans):
        super().__init__(Net(1).to(device()))
        self.teacher = Net(1).to(device()).requires_grad_(False)
        self.plans = plans
        self.kept = {}
        self.keep("__init__")

    def keep(self, moment):
        for index, (_, kind, when) in enumerate(self.plans):
            if when == moment:
                self.kept[index] = [REFERENCES[kind](net) for net in (self.teacher, self.net)]

    def on_train_start(self):
        self.keep("start")

    def training_step(self, batch, batch_idx):
        self.keep("step")
        index = batch_idx % len(self.plans)
        with torch.no_grad():
            before = self.teacher(batch[0])
            self.plans[index][0](*self.kept[index])
            target = self.teacher(batch[0])
        return (self(batch[0]) - batch[1] - 3 * (target - before) - target).square().mean()

    def configure_optimizers(self):
        return sgd(self.net.parameters())


def teach(plans, options=None):
    task = seeded(Taught, plans)
    make_trainer("fsdp", options).fit(task, loader(6 * max(len(plans), 4)))
    return weights(task)


@everywhere
@pytest.mark.parametrize("when", ["__init__", "start", "step"])
def test_a_teacher_follows_edits_through_each_kind_of_reference(when):
    plans = [(edit, "parameters", when) for edit in IN_PLACE]
    plans += [(lerp_each, "data", when), (lerp_lists, "state dict", when), (lerp_each, "views", when)]
    assert_like_one_process(2, teach, plans)


@everywhere
def test_a_teacher_follows_assignments_to_data():
    assert_like_one_process(3, teach, [(assign_data, "parameters", "__init__"), (through_vector, "parameters", "step")])


@pytest.mark.slow
@on_cpu_and_native
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(IN_PLACE), PLANS), min_size=2, max_size=6))
def test_any_series_of_edits(series):
    plans = [(edit, *plan) for edit, plan in series]
    results = run_ranks(2, teach, plans, init=False)
    torch.testing.assert_close(results[0], in_process(teach, plans), atol=1e-5, rtol=0)


def test_the_tensor_that_a_parameter_was_made_from_follows_it_and_still_serves_a_loader():
    def work():
        net = seeded(Net, 1)
        vectors = torch.linspace(-0.2, 0.2, 16).view(2, 8)
        net.head.weight = nn.Parameter(vectors)
        steps(shard(net), sgd(net.parameters()), batches(12))
        rows = DataLoader([0, 1], batch_size=None, num_workers=1, collate_fn=lambda index: len(vectors[index]))
        assert list(rows) == [8, 8]
        trained = vectors.clone()
        lockstep.unshard(net)
        vectors[0].zero_()
        return trained, weights(net)

    assert_like_one_process(2, work, init=True)


class Swapping(Task):
    """Swaps a moving average in for each validation step, as torch_ema's context manager does."""

    def __init__(self):
        super().__init__()
        self.live = list(self.parameters())
        self.shadow = [parameter.detach().clone() for parameter in self.live]

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        self.shadow = [slow.to(parameter.device) for slow, parameter in zip(self.shadow, self.live, strict=True)]
        for slow, parameter in zip(self.shadow, self.live, strict=True):
            slow.sub_(0.3 * (slow - parameter))

    def validation_step(self, batch, batch_idx):
        stored = [parameter.clone() for parameter in self.live]
        for parameter, slow in zip(self.live, self.shadow, strict=True):
            parameter.data.copy_(slow.data)
        super().validation_step(batch, batch_idx)
        for parameter, kept in zip(self.live, stored, strict=True):
            parameter.data.copy_(kept.data)


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    "options", [{}, {"sharding_strategy": "SHARD_GRAD_OP"}, {"mixed_precision": "autocast"}, {"cpu_offload": True}]
)
def test_an_average_is_swapped_in_inside_the_validation_step(options):
    def work():
        task = seeded(Swapping)
        torch.manual_seed(0)
        task.shadow = [torch.randn(parameter.shape) for parameter in task.live]
        trainer = make_trainer("fsdp", options, max_epochs=2, num_sanity_val_steps=0)
        trainer.fit(task, loader(24), loader(7))  # one rank has fewer batches
        return trainer.callback_metrics["loss"].cpu(), weights(task)

    assert_like_one_process(2, work, atol=1e-4)


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("made", ["as a part", "before sharding", "after sharding"])
def test_torchs_averaged_model(made):
    def average(net):
        return AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.7)).requires_grad_(False)

    class Averaging(Task):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.beside = [average(self.net).to(device())] if made == "before sharding" else []
            self.part = average(self.net) if made == "as a part" else None

        def on_train_start(self):
            if made == "after sharding":
                self.beside = [average(self.net)]

        def training_step(self, batch, batch_idx):
            averaged = self.beside[0] if self.beside else self.part
            averaged.update_parameters(self.net)
            with torch.no_grad():
                target = averaged(batch[0])
            return (self(batch[0]) - batch[1] - target).square().mean()

    def work():
        task = Averaging()
        make_trainer("fsdp").fit(task, loader())
        return weights(task)

    assert_like_one_process(2, work)


@everywhere
def test_a_state_dict_is_loaded_inside_a_step():
    class Resetting(Task):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            if batch_idx % 2:
                self.teacher.load_state_dict(self.net.state_dict())
            return (self(batch[0]) - batch[1] - self.teacher(batch[0])).square().mean()

    def work():
        task = seeded(Resetting)
        make_trainer("fsdp").fit(task, loader())
        return weights(task)

    assert_like_one_process(2, work)


@on("cpu", "sim", "cuda")
def test_lazily_loaded_tensors_and_assigned_ones_go_into_the_shards():
    def work():
        fabric = make_fabric("fsdp")
        net = seeded(Net)
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        torch.manual_seed(5)
        torch.save(Net().state_dict(), f"{rank()}.pt")
        model.load_state_dict(_lazy_load(f"{rank()}.pt"))
        steps(model, optimizer, batches(12))
        results = [weights(net)]
        net.head.load_state_dict(nn.Linear(8, 2).to(device()).state_dict(), assign=not is_reference())
        steps(model, optimizer, batches(12))
        return [*results, weights(net)]

    assert_like_one_process(2, work)


def test_errors_about_a_sharded_model_name_unshard():
    def work():
        net = shard(Net())
        with pytest.raises(ValueError, match=r"already sharded.*lockstep\.unshard"):
            shard(net, cpu_offload=True)
        with pytest.raises(ValueError, match=r"another sharded model.*lockstep\.unshard"):
            shard(nn.Sequential(net.stem, nn.Linear(8, 2)))
        lockstep.unshard(net)
        probe = shard(nn.Sequential(net.stem, nn.Linear(8, 2)))
        assert probe[0].weight is net.stem.weight and is_sharded(probe[0].weight)

    run_ranks(2, work)


@everywhere
def test_a_weight_that_a_step_adds_to_the_optimizer_trains():
    class Unfreezing(Task):
        def configure_optimizers(self):
            return sgd(self.net.blocks.parameters())

        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.optimizers[0].add_param_group({"params": [self.net.head.weight]})
            return self.loss(batch)

    assert_like_one_process(2, fit, "fsdp", Unfreezing)


class Sparing(Task):
    """Regularises all weights but two, which it tells from the others by their attributes."""

    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(8, 2)
        self.twin.weight = self.net.head.weight

    def training_step(self, batch, batch_idx):
        penalty = 0
        for parameter, again in zip(self.parameters(), self.parameters(), strict=True):
            assert parameter is again
            assert sum(other is parameter for other in self.parameters()) == 1
            if parameter is not self.twin.weight and id(parameter) != id(self.net.stem.bias):
                penalty = penalty + parameter.square().sum()
        assert next(self.parameters()).device == batch[0].device
        assert not any(is_sharded(each) for each in (self.net.stem.weight, self.net.head.weight, self.twin.weight))
        return self.loss(batch) + 0.1 * penalty


@everywhere
def test_a_loop_over_parameters_in_a_step_knows_them_by_their_attributes():
    assert_like_one_process(2, fit, "fsdp", Sparing)


@everywhere
def test_a_step_computes_while_a_loop_over_parameters_is_unfinished():
    class Peeking(Task):
        def training_step(self, batch, batch_idx):
            self.rest = self.net.parameters()
            assert next(self.rest) is self.net.stem.weight
            return self.loss(batch)

        def on_train_end(self):
            del self.rest

    assert_like_one_process(2, fit, "fsdp", Peeking)


@on_cpu_and_native
def test_compiled_code_reads_parameters():
    class Regularised(Net):
        def forward(self, x):
            x = x.to(next(self.parameters()).dtype)
            chosen = (p for p in self.parameters() if p is not self.head.weight and id(p) not in self.spared)
            return super().forward(x) + 0.01 * sum(p.square().sum() for p in chosen)

    def work():
        net = seeded(Regularised).to(device())
        net.spared = {id(net.stem.weight)}
        shard(net)
        steps(torch.compile(net, backend="aot_eager"), sgd(net.parameters()), batches())
        return weights(net)

    assert_like_one_process(2, work, init=True)

"""A backward pass finds each unit gathered, by whichever tensor it comes in. See Note [Exits]."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.running.unit import unit_of
from tests.support.libraries import hugging_face
from tests.support.platforms import everywhere, on, on_cpu_and_native, on_every_transport
from tests.support.ranks import device, in_process, rank, run_ranks, world_size
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    fabric_fit,
    fit,
    is_reference,
    loader,
    make_trainer,
    ones,
    seeded,
    sgd,
    shard,
    weights,
)

penalties = []


class Penalised(Block):
    """Its penalty is newer than its output, and leaves by a list."""

    def forward(self, x):
        output = super().forward(x)
        penalties.append(self.up(output).square().mean())
        return output


def penalised_net():
    net = Net()
    net.blocks = nn.ModuleList(Penalised() for _ in range(3))
    return net


class WithPenalties(Task):
    def __init__(self):
        super().__init__(penalised_net())

    def loss(self, batch):
        penalties.clear()
        return super().loss(batch) + sum(penalties)


class OnlyPenalties(WithPenalties):
    """The last block's output, and the model's, are no part of the loss."""

    def loss(self, batch):
        super().loss(batch)
        return sum(penalties)


def gathers():
    return 0 if is_reference() else ParallelContext.current().world.stats.all_gather.calls


def train(net, loss_of):
    optimizer = sgd(net.parameters())
    for x, y, _ in batches():
        optimizer.zero_grad()
        penalties.clear()
        loss_of(x, y).backward()
        optimizer.step()
    return weights(net)


@on_every_transport
@pytest.mark.parametrize("task", [WithPenalties, OnlyPenalties])
def test_a_side_loss_in_a_list(task):
    def work():
        recomputing = {"activation_checkpointing_policy": {nn.LayerNorm}}
        return fit("fsdp", task), fabric_fit("fsdp", task, recomputing, accumulate=2)

    assert_like_one_process(2, work)


@everywhere
def test_a_bare_backward_pass_from_what_hooks_attributes_and_lists_have_kept():
    class Keeping(Block):
        def forward(self, x):
            self.hidden = self.up(x)
            return self.down(self.hidden)

    def work():
        hooked, keeping, kept = seeded(Net, 3), seeded(Net), []
        hooked.blocks[1].up.register_forward_hook(lambda layer, args, output: kept.append(output))
        keeping.blocks[0] = Keeping()
        shard(hooked), shard(keeping, auto_wrap_policy={Block})
        listing = shard(seeded(penalised_net))

        def of_two_passes(x, y):
            """The block's inputs need no gradient, and only its earlier output is used."""
            first, _ = (listing.blocks[0](inputs.repeat(1, 2)) for inputs in (x, -x))
            return first.square().mean() + penalties[1]

        def slope(x):
            listing(x.requires_grad_())
            return torch.autograd.grad(penalties[-1], x)

        return (
            train(listing, lambda x, y: (listing(x), sum(penalties))[1]),
            train(listing, of_two_passes),
            slope(ones(1, 4)),
            train(hooked, lambda x, y: (hooked(x), kept.pop().square().mean())[1]),
            train(keeping, lambda x, y: (keeping(x), keeping.blocks[0].hidden.square().mean())[1]),
        )

    assert_like_one_process(2, work, init=True)


@everywhere
@pytest.mark.parametrize("watcher", ["every rank", "rank 0", "profiler"])
def test_forward_hooks_change_no_gather(watcher):
    class Watched(Task):
        def __init__(self):
            super().__init__(Net(3))
            self.counts, self.seen = [], []
            if watcher == "every rank" or (watcher == "rank 0" and rank() == 0):
                for layer in self.net.modules():
                    layer.register_forward_hook(lambda layer, args, output: self.seen.append(output.mean()))

        def on_train_batch_end(self, *args):
            self.counts.append(gathers())

    def work():
        task = seeded(Watched)
        make_trainer("fsdp", profiler="pytorch" if watcher == "profiler" else None).fit(task, loader())
        assert is_reference() or torch.tensor(task.counts).diff().tolist() == [2 * 4 - 1] * 5
        return weights(task)

    assert_like_one_process(2, work)


@hugging_face
@on_cpu_and_native
def test_hidden_states_of_transformers_leave_the_blocks_sharded():
    import transformers

    def work():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 20}
        model = shard(transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=3, **sizes)))
        tokens, counts = torch.arange(6).view(1, 6), []
        for asks in (True, False):
            before = gathers()
            output = model(tokens, output_hidden_states=asks)
            (output.hidden_states[-2] if asks else output.last_hidden_state).sin().mean().backward()
            counts.append(gathers() - before)
        assert is_reference() or counts == [2 * 4 - 2, 2 * 4 - 1], counts
        sgd(model.parameters()).step()
        return weights(model)

    assert_like_one_process(2, work, init=True)


@everywhere
def test_an_output_that_is_also_used_inside_keeps_its_whole_gradient():
    class Featured(Net):
        def forward(self, x):
            features = self.blocks[1](self.blocks[0](self.stem(x)))
            return self.head(features), features, features[:, 0]

    def work():
        net = shard(seeded(Featured))

        def loss_of(x, y):
            output, features, column = net(x.requires_grad_())
            features.register_hook(torch.neg)
            return (output - y).square().mean() + column.sin().mean()

        output, features, _ = net(ones(1, 4).requires_grad_())
        (slope,) = torch.autograd.grad(output.sum() + features.square().sum(), features)
        unrelated = torch.func.grad(lambda tensor: tensor.sin().sum())(ones(2))
        return slope, unrelated, train(net, loss_of)

    assert_like_one_process(2, work, init=True)


@everywhere
def test_side_losses_leave_one_block_gathered_at_a_time():
    def work():
        net, gathered = shard(penalised_net()), []
        units = [unit_of(block) for block in net.blocks]
        loss = net(ones(1, 4)).sum() + sum(penalties)
        for penalty in penalties:
            penalty.register_hook(lambda _: gathered.append([unit.fsdp.is_gathered for unit in units]))
        loss.backward()
        return gathered

    assert run_ranks(2, work) == [[[False, False, True], [False, True, False], [True, False, False]]] * 2


@everywhere
def test_a_shared_block_under_reentrant_checkpoints():
    class Shared(Net):
        def forward(self, x):
            x = self.stem(x)
            for index in (0, 1, 0, 1):
                x = checkpoint(self.blocks[index], x, use_reentrant=True)
            return self.head(x)

    def work():
        net = shard(seeded(Shared))
        return train(net, lambda x, y: (net(x) - y).square().mean())

    assert_like_one_process(2, work, init=True)


@on_cpu_and_native
def test_a_backward_pass_that_a_compiler_traces_is_left_alone():
    def work():
        net, activation = shard(seeded(Net)), torch.compile(torch.sin, backend="aot_eager")
        return train(net, lambda x, y: (activation(net(x)) - y).square().mean())

    assert_like_one_process(2, work, init=True)


@everywhere
def test_a_plain_loop_never_steps_on_gradients_that_are_held_back():
    def work():
        net = shard(seeded(Net))
        optimizer = sgd(net.parameters())
        for x, y, _ in batches(18):
            optimizer.zero_grad()
            (net(x) - y).square().mean().backward(create_graph=True)
            optimizer.step()
        return weights(net)

    assert_like_one_process(2, work, init=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    value: torch.Tensor


@everywhere
def test_outputs_that_are_edited_in_place_or_are_views_of_weights():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(5, 8) / 10)

        def forward(self, row):
            return self.table[row]

    class Boxing(Block):
        def forward(self, x):
            return Result(super().forward(x).view(x.shape))

    class Odd(Net):
        def __init__(self):
            super().__init__()
            self.positions, self.boxing = Positions(), Boxing()
            self.blocks[0].register_forward_hook(lambda block, args, output: penalties.append(output))

        def forward(self, x):
            x = self.blocks[0](self.stem(x) + self.positions(1))
            x.relu_()  # the hook has kept this very tensor
            y = self.boxing(x).value
            y += x
            return self.head(y) + penalties[0].mean(1, keepdim=True)

    def work():
        net = shard(seeded(Odd), auto_wrap_policy={Block, Positions})
        trained = train(net, lambda x, y: (net(x) - y).square().mean())
        with torch.no_grad():
            return trained, net.positions(1) + 0

    assert_like_one_process(2, work, init=True)


@everywhere
def test_a_second_order_pass_keeps_units_gathered_only_until_the_step():
    def work():
        net, counts = shard(seeded(Net, 3)), []

        def loss_of(x, y):
            counts.append(gathers())
            if len(counts) != 2:
                return (net(x) - y).square().mean()
            (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
            return slope.square().mean() + (net(x.detach()) - y).square().mean()

        trained = train(net, loss_of)
        assert is_reference() or torch.tensor(counts).diff().tolist() == [2 * 4 - 1] * 5
        return trained

    assert_like_one_process(2, work, init=True)


# For each call of a block: which one, whether it is recomputed, and whether its output and its penalty are used.
calls = st.tuples(st.integers(0, 2), st.booleans(), st.booleans(), st.booleans())


@on("cpu", "native", "sim")
@settings(derandomize=True, max_examples=3, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(calls, min_size=1, max_size=5), min_size=15, max_size=15))
def test_any_mixture_of_outputs_and_side_losses(programs):
    class Programmed(Task):
        def __init__(self):
            super().__init__(penalised_net())

        def training_step(self, batch, batch_idx):
            x, loss = self.net.stem(batch[0]), 0
            for index, is_recomputed, uses_output, uses_penalty in programs[batch_idx]:
                block = self.net.blocks[index]
                output = checkpoint(block, x, use_reentrant=False) if is_recomputed else block(x)
                x = output.tanh() if uses_output else x
                loss = loss + (penalties[-1] / 4 if uses_penalty else 0)
            return loss + (self.net.head(x) - batch[1]).square().mean()

    def work():
        return fit("fsdp", Programmed, {"forward_prefetch": True}, 6 * len(programs))

    expected = in_process(work)
    for result in run_ranks(2, work, init=False):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


@everywhere
def test_what_users_ask_of_fsdp2_itself():
    """A list of modules as one unit, a method that counts as `forward`, an order to fetch in, and its own no-sync."""

    class Other(Net):
        def run(self, x):
            return Net.forward(self, x)

    def work():
        torch.manual_seed(0)
        net = Other(4)
        if not is_reference():
            mesh = init_device_mesh(device().type, (world_size(),))
            fully_shard([net.blocks[0], net.blocks[1]], mesh=mesh)
            shard(net)
            register_fsdp_forward_method(net, "run")
            net.blocks[3].set_modules_to_backward_prefetch([net.blocks[2], net.blocks[0]])
        optimizer = sgd(net.parameters())
        for index, (x, y, _) in enumerate(batches()):
            if not is_reference():
                net.set_requires_gradient_sync(index != 0)
            ((net.run if index == 3 else net)(x) - y).square().mean().backward()
            if index:
                optimizer.step()
                optimizer.zero_grad()
        assert is_reference() or len(net.blocks[3]._get_fsdp_state()._states_to_backward_prefetch) == 2
        return weights(net)

    assert_like_one_process(2, work, init=True)


def test_a_unit_that_calls_itself_casts_as_fsdp2_would():
    class Twice(Net):
        def forward(self, x, is_inner=False):
            if is_inner:
                return super().forward(x)
            inner = self(x.float(), is_inner=True)
            assert inner.dtype == torch.float64
            return inner

    def work():
        policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
        net = lockstep.shard(Twice(), auto_wrap_policy=set(), mixed_precision=policy)
        net(torch.ones(1, 4)).sum().backward()
        return net.head.bias.grad.tolist()

    assert run_ranks(2, work) == [[1, 1]] * 2

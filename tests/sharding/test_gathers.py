"""Gathers from secondary shards and in 8 bits, and gathers that are begun ahead."""

import copy

import lightning as L
import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from lightning_lockstep.sharding.running import gathering
from tests.support.platforms import everywhere, on, on_every_transport
from tests.support.ranks import rank, run_ranks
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
    seeded,
    sgd,
    shard,
    weights,
)

beside_compute = on("network", "sim", "cuda")


def note_secondary_gathers():
    """From now on, in this process."""
    taken, take = [], gathering._Secondary.take
    gathering._Secondary.take = lambda self: taken.append(self.edits) or take(self)
    return taken


def deep():
    return Task(Net(4))


@everywhere
def test_the_backward_pass_gathers_inside_the_node():
    def main():
        taken, options = note_secondary_gathers(), {"reshard_after_forward": "node"}
        nodes = {} if is_reference() else {"devices": 2, "num_nodes": 2}
        task = seeded(deep)
        data = torch.utils.data.DataLoader(loader().dataset, 12 if is_reference() else 3)
        recomputing = options | {"activation_checkpointing_policy": {Block}}
        make_trainer("fsdp", recomputing, accumulate_grad_batches=2, max_epochs=2, **nodes).fit(task, data)
        assert is_reference() or len(taken) == 6 * 4
        return weights(task)

    assert_like_one_process(4, main, nodes=2)


@pytest.mark.sample(3)
@pytest.mark.parametrize(("given", "gathers"), [(True, 9), (3, 9), (False, 5), (1, 5), ("node", 9), (" False", 5)])
def test_reshard_after_forward_takes_what_torch_takes(given, gathers):
    def main():
        fabric = L.Fabric(
            accelerator="cpu", strategy=lockstep.fabric.FSDPStrategy(reshard_after_forward=given), devices=3
        )
        fabric.launch()
        model = fabric.setup(Net(4))
        fabric.strategy.comm_stats.reset()
        fabric.backward(model(torch.ones(1, 4)).sum())
        return fabric.strategy.comm_stats.all_gather.calls

    assert run_ranks(3, main, init=False) == [gathers] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reshard_after_forward": "nodes"}, "Pass True, False, 'node'"),
        ({"reshard_after_forward": 0}, "Pass True, False, 'node'"),
        ({"reshard_after_forward": "node", "sharding_strategy": "SHARD_GRAD_OP"}, "keeps weights whole"),
        ({"weight_compression": "int4"}, "Choose 'int8'"),
        ({"weight_compression": "int8", "sharding_strategy": "NO_SHARD"}, "gathers no weights"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        lockstep.FSDPStrategy(**options)


@on("network", "sim")
def test_an_edit_between_the_passes_is_not_hidden_by_secondary_shards():
    def gradients(**options):
        net = shard(seeded(Net, 3), **options)
        loss = net(batches()[0][0].new_ones(2, 4)).sum()
        for block in net.blocks:
            block.down.weight.data.mul_(2)
        loss.backward()
        return [parameter.grad.full_tensor() for parameter in net.parameters()]

    def main():
        torch.testing.assert_close(gradients(reshard_after_forward=2), gradients(), atol=0, rtol=0)

    run_ranks(4, main)


@on_every_transport
def test_quantised_gathers_leave_the_master_weights_exact():
    def main():
        torch.manual_seed(0)
        plain = Net(3)
        plain.blocks[1].up.requires_grad_(False)
        net, (inputs, *_) = shard(copy.deepcopy(plain), weight_compression="int8"), batches()[0]
        output, exact = net(inputs), plain(inputs.cpu())
        output.sum().backward()
        assert 1e-5 < (output.cpu() - exact).abs().max() < 2e-2
        torch.testing.assert_close(weights(net), plain.state_dict(), atol=0, rtol=0)
        same_for_all = net(torch.ones_like(inputs[:1])).detach()
        torch.testing.assert_close(lockstep.unshard(net).cpu().state_dict(), plain.state_dict(), atol=0, rtol=0)
        return same_for_all

    first, *others = run_ranks(3, main)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_with_quantised_gathers_stays_near_one_process(precision):
    def main():
        options = {"weight_compression": "int8", "compression": "int8"}
        return [train("fsdp", deep, options, precision=precision) for train in (fit, fabric_fit)]

    assert_like_one_process(2, main, atol=1e-2)


def test_quantised_gathers_send_a_quarter():
    def sent(**options):
        fabric = L.Fabric(accelerator="cpu", strategy=lockstep.fabric.FSDPStrategy(**options), devices=2)
        fabric.launch()
        fabric.setup(nn.Linear(256, 256))(torch.ones(256))
        return fabric.strategy.comm_stats.all_gather.bytes

    assert 0.25 < run_ranks(2, lambda: sent(weight_compression="int8") / sent(), init=False)[0] < 0.26


class Counted(Task):
    """Its optimizer's hooks check that they see one whole step."""

    def __init__(self):
        super().__init__(Net(4))
        self.steps = 0

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
        optimizer.register_step_post_hook(self._count)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]

    def _count(self, optimizer, args, kwargs):
        self.steps += 1
        assert [int(optimizer.state[p]["step"]) for p in self.parameters()] == [self.steps] * 28


@beside_compute
def test_an_optimizers_hooks_see_the_real_parameters_and_one_step():
    assert_like_one_process(2, lambda: fit("fsdp", Counted, gradient_clip_val=0.5))


@beside_compute
def test_a_rank_can_run_the_model_alone_between_gathers_ahead_and_their_use():
    class Sampling(Task):
        def training_step(self, batch, batch_idx):
            if rank() == 0 and batch_idx in (8, 10):
                with torch.no_grad():
                    self(batch[0])
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if rank() == 0 and batch_idx == 11:
                with torch.no_grad():
                    self(batch[0])

    assert_like_one_process(2, fit, "fsdp", lambda: Sampling(Net(4)), {"forward_prefetch": True}, 84)


def _scale(task):
    with torch.no_grad():
        task.net.stem.weight.mul_(0.5)


def _through_data(task):
    task.net.blocks[0].up.weight.data.add_(0.1)


def _summon(task):
    with lockstep.summon_full_params(task):
        task.net.blocks[1].down.weight.data.zero_()


def _load(task):
    torch.manual_seed(5)
    task.net.load_state_dict(Net(4).state_dict())


def _own_rows_on_rank_0(task):
    weight = task.net.stem.weight
    if rank() == 0:
        (weight.data[:4] if is_reference() else weight.data.to_local()).zero_()


@pytest.mark.sample(1)
@beside_compute
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start", "on_train_epoch_start", "post_hook"])
def test_an_edit_after_the_step_leaves_no_stale_gather(hook):
    def train(edit):
        def at_some_steps(self, *_):
            if self.global_step in (2, 3):
                edit(self)

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            if hook == "post_hook":
                optimizer.register_step_post_hook(lambda *_: at_some_steps(self))
            return optimizer

        kind = type("Editing", (Task,), {hook: at_some_steps, "configure_optimizers": configure_optimizers})
        return fit("fsdp", lambda: kind(Net(4)), samples=18, max_epochs=2)

    assert_like_one_process(2, lambda: [train(e) for e in (_scale, _through_data, _summon, _load, _own_rows_on_rank_0)])

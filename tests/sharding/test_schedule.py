"""When units are gathered, whatever else runs the model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.platforms import on, on_every_transport
from tests.support.ranks import rank, run_ranks
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    fit,
    loader,
    make_trainer,
    ones,
    seeded,
    shard,
    weights,
)


class SamplesAlone(Task):
    """In each hook of one late batch, through the root in evaluation mode and through its parts."""

    def __init__(self):
        super().__init__(Net(blocks=3))
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return self.net(x + self.shift)

    @torch.no_grad()
    def sample(self, *args):
        if rank() == 0 and self.global_step in (2, 3):
            self.eval()(ones(1, 4))
            self.train().net.blocks[1](ones(1, 8))

    on_train_batch_start = on_train_batch_end = on_before_backward = on_before_optimizer_step = sample

    def training_step(self, batch, batch_idx):
        self.sample()  # the first blocks may have been fetched ahead by now
        return super().training_step(batch, batch_idx)


@on_every_transport
@pytest.mark.parametrize("options", [{}, {"forward_prefetch": True}, {"sharding_strategy": "SHARD_GRAD_OP"}], ids=str)
def test_one_rank_may_sample_in_any_hook(options):
    assert_like_one_process(2, fit, "fsdp", SamplesAlone, options)


class Counting(Task):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.strategy.comm_stats.reset()

    def on_train_batch_end(self, *args):
        stats = self.trainer.strategy.comm_stats
        assert (stats.all_gather.calls, stats.reduce_scatter.calls) == (self.gathers, 3)


@on_every_transport
def test_a_step_that_calls_the_root_gathers_it_once():
    def work():
        for mode, gathers in [("FULL_SHARD", 5), ("SHARD_GRAD_OP", 3)]:
            Counting.gathers = gathers
            fit("fsdp", Counting, {"sharding_strategy": mode}, 18)

    run_ranks(2, work, init=False)


class Recursive(Block):
    def forward(self, x, again=True):
        return super().forward(self(x, again=False) if again else x)


@on("cpu", "native", "sim", "cuda")
def test_a_unit_that_calls_itself():
    def work():
        net = shard(seeded(lambda: nn.Sequential(nn.Linear(4, 8), Recursive(), Recursive())))
        net(ones(1, 4)).sum().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
        return weights(net)

    assert_like_one_process(2, work, init=True)


@on("native", "sim", "cuda")
def test_units_under_a_reentrant_checkpoint_are_still_fetched_ahead():
    class Recomputed(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=True)
            return self.head(x)

    def work():
        net, fetched = shard(Recomputed()), []
        group = net.blocks[1]._get_fsdp_state()._fsdp_param_group
        net.head.register_full_backward_hook(lambda *_: fetched.append(group._all_gather_result is not None))
        net(ones(1, 4)).sum().backward()
        return fetched

    assert run_ranks(2, work) == [[True]] * 2


@on("cpu", "native", "sim", "cuda")
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.ASGD])
def test_a_step_makes_copies_stale_that_were_kept_gathered(optimizer):
    def work():
        net = shard(seeded(Net), sharding_strategy="SHARD_GRAD_OP")
        stepper = optimizer(net.parameters(), 0.1)
        net(ones(1, 4)).sum().backward()
        net(ones(1, 4))  # it gets no backward pass
        stepper.step()
        return net(ones(1, 4)).detach()

    assert_like_one_process(2, work, init=True)


@on("cpu", "native", "sim", "cuda")
def test_a_rank_may_serve_or_end_before_its_first_forward_pass():
    def work():
        fit("fsdp", max_epochs=0)
        return make_trainer("fsdp").validate(seeded(Task), loader(1), verbose=False)

    assert_like_one_process(2, work)

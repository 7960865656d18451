"""Ranks that go astray in a steady step, where no call is checked beforehand, or in a call that we do not see."""

import inspect
import re
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import lightning_lockstep as lockstep
from lightning_lockstep.control import watchdog
from tests.control.faults import across, acting
from tests.support.platforms import current, on
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Net, Task, batches, fit, make_fabric, ones, sgd, shard

STEADY = 5
MISMATCH = "The ranks are in different collective calls."


def at(function):
    return re.escape(f"at {__file__}:{inspect.getsourcelines(function)[1]}")


@on("native", "sim", "cuda")
def test_a_rank_that_skips_a_collective_in_a_steady_step_is_named_at_once_and_the_ranks_can_go_on():
    class Skipping(Task):
        def forward(self, x):
            if (rank(), self.global_step) != (1, STEADY):
                self.all_gather(x)
            return self.net(x)

    def work():
        with pytest.raises(lockstep.LockstepError, match=r"rank 0: all_gather.*\n  rank 1: "):
            fit("fsdp", Skipping, None, 48)
        fit("fsdp", samples=6)

    run_ranks(2, work, init=False)


@pytest.mark.sample(1)
@on("native", "sim")
@pytest.mark.parametrize("front_end", ["fabric", "shard"])
def test_backward_passes_that_differ_are_named_and_never_reach_the_weights(front_end, fault):
    steps = []

    def work():
        net = Net()
        net = shard(net) if front_end == "shard" else make_fabric("fsdp").setup(net).module
        optimizer = sgd(net.parameters())
        with pytest.raises(lockstep.LockstepError) as caught:
            for step, (x, _, _) in enumerate(batches(48)):
                hidden = net.blocks[0](net.stem(x))
                if (rank(), step) == (1, STEADY):
                    fault.happens()
                    hidden = hidden.detach().requires_grad_()
                net.head(net.blocks[1](hidden)).sum().backward()
                optimizer.step()
                steps.append(step)
        return steps[-1], str(caught.value)

    outcomes = launch(3, work, init=front_end == "shard")
    assert not (errors := [outcome.error for outcome in outcomes if outcome.error]), errors[0]
    for last_step, message in (outcome.value for outcome in outcomes):
        assert last_step == STEADY - 1
        assert re.search(rf"{MISMATCH}\n  ranks 0, 2: .*, at {__file__}:\d+\n  rank 1: .*, at {__file__}:\d+", message)
    assert all(fault.seconds_until(outcome) < 10 for outcome in outcomes)


@pytest.mark.sample(1)
@on("cpu", "native", "sim")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_direct_call_on_one_rank_is_named_with_its_line(kind, fault):
    call = lambda task: (fault.happens(), dist.all_reduce(ones(1)))  # noqa: E731
    outcomes = launch(3, fit, kind, acting(call), init=False)
    fault.assert_ended_in_time(outcomes)
    for outcome in outcomes:
        assert "ranks 0, 2: the end of a batch, at " in outcome.output
        # On a device the host has run ahead, to its next sync point.
        line = at(call) if current().device_type == "cpu" else "at "
        assert re.search(f"rank 1: torch.distributed's all_reduce, {line}", outcome.output)


@on("native", "sim")
def test_ranks_in_two_different_direct_calls_are_named(fault):
    def work():
        make_fabric("ddp")
        groups = [dist.new_group(), dist.new_group()]
        fault.happens()
        dist.broadcast(ones(1), 0, groups[1]) if rank() else dist.all_reduce(ones(1), group=groups[0])

    outcomes = launch(2, work, init=False)
    fault.assert_ended_in_time(outcomes)
    assert all(re.search("rank 0: .*all_reduce, at .*\n  rank 1: .*broadcast, at ", each.output) for each in outcomes)


@on("native", "sim")
def test_slow_ranks_and_collectives_of_other_ranks_or_threads_are_no_deadlock():
    def work():
        fabric, pause = make_fabric("ddp"), 3 * watchdog._STALL_SECONDS
        pair, aside = dist.new_group([0, 1]), dist.new_group()
        background = threading.Thread(target=lambda: (time.sleep(pause * (rank() == 2)), dist.barrier(aside)))
        background.start()
        time.sleep(pause * (rank() == 0))
        if rank() < 2:
            dist.barrier(pair)
        fabric.barrier()
        background.join()

    run_ranks(3, work, init=False)


@on("native", "sim")
def test_a_rank_that_waits_in_a_steady_gather_hears_of_an_exception_and_of_a_death(fault):
    for fail, news in [(lambda task: 1 / 0, "Rank 1 raised ZeroDivisionError"), (fault.kills, "Rank 1 died")]:

        class Failing(Task):
            def forward(self, x, fail=fail):
                if (rank(), self.global_step) == (1, STEADY):
                    fault.happens()
                    fail(self)
                return self.net(x)

        outcomes = launch(2, fit, "fsdp", Failing, None, 48, init=False)
        fault.assert_ended_in_time(outcomes)
        assert f"LockstepError: {news}" in outcomes[0].error


def test_a_host_that_vanishes_is_noticed_long_before_the_timeout(link, fault):
    options = {"timeout": timedelta(minutes=30), "safeguards": lockstep.Safeguards(vanished_after=2)}
    outcomes = across(link, acting(lambda _: (fault.happens(), link.cut())), options)
    fault.assert_ended_in_time(outcomes)
    assert all(re.search(r"Rank \d has vanished", outcome.error) for outcome in outcomes)


@pytest.mark.slow
def test_a_silence_that_the_user_has_allowed_for_is_borne(link):
    def outage(task):
        link.cut()
        time.sleep(25)
        for host in link.hosts:
            host.run(f"ip link set {host.interface} up")

    outcomes = across(link, acting(outage), {"safeguards": lockstep.Safeguards(vanished_after=120)})
    assert [outcome.error for outcome in outcomes] == [None] * 4

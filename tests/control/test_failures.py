"""Ranks that go astray, die or stall."""

import inspect
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from lightning_lockstep.control import watchdog
from tests.control.faults import across, acting
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Net, Task, batches, fit, make_fabric, make_trainer, ones

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


LONELY_CALLS = {
    "save_checkpoint": lambda task: task.trainer.save_checkpoint("lonely.ckpt"),
    "barrier": lambda task: task.trainer.strategy.barrier(),
    "broadcast from rank 0": lambda task: task.trainer.strategy.broadcast(1),
    "all_gather of a torch.float32 tensor of shape (2,)": lambda task: task.all_gather(torch.ones(2)),
}


@pytest.mark.sample(1)
@everywhere
@both
def test_a_call_on_only_some_ranks_is_shown_with_file_and_line(kind):
    def work():
        for (name, call), shared_memory in zip(LONELY_CALLS.items(), [True, False] * 2, strict=True):
            with pytest.raises(lockstep.LockstepError) as caught:
                fit(kind, acting(call, on_rank=0), {"shared_memory": shared_memory})
            assert f"rank 0: {name}, at {__file__}:{inspect.getsourcelines(call)[1]}" in str(caught.value)
            assert "ranks 1, 2: the end of a batch, at " in str(caught.value)

    run_ranks(3, work)


@everywhere
def test_a_synced_log_on_one_rank_and_a_lonely_barrier_in_fabric():
    class Lonely(Task):
        def on_train_epoch_end(self):
            if rank() == 0:
                self.log("score", 1.0, sync_dist=True)

    def work():
        with pytest.raises(lockstep.LockstepError, match=r"rank 0: self\.log.* of 'score', at .*test_failures\.py:\d+"):
            fit("ddp", Lonely)
        for kind in ("fsdp", "ddp"):  # torch's DDP leaves half a collective behind, so nothing can follow it
            fabric = make_fabric(kind)
            model = fabric.setup(Net())
            with pytest.raises(
                RuntimeError, match=r"rank 0: barrier, at .*\n  rank 1: (the start of the back|gathering)"
            ):
                fabric.backward(model(ones(1, 4)).sum()) if rank() else fabric.barrier()

    run_ranks(2, work)


@everywhere
@both
def test_different_models_are_refused_with_the_first_difference(kind):
    def build():
        task = Task()
        task.net.blocks[1].up = nn.Linear(8, 13 + (rank() == 2))
        return task

    def work():
        message = r"rank 0 has parameter net\.blocks\.1\.up\.weight of shape \(13, 8\).*rank 2 has .*\(14, 8\)"
        message += ".*same settings on every rank.*each rank's own data"
        with pytest.raises(lockstep.LockstepError, match=message):
            fit(kind, build)
        with pytest.raises(lockstep.LockstepError, match=message):
            make_fabric(kind).setup(build())

    run_ranks(3, work)


@pytest.mark.sample(2)
@everywhere
@both
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_name_a_rank_that_died(kind, victim, fault):
    outcomes = launch(3, fit, kind, acting(fault.kills, victim), init=False)
    fault.assert_ended_in_time(outcomes)
    assert all(f"Rank {victim} died" in outcome.error for outcome in outcomes if outcome is not outcomes[victim])


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_survivors_quote_an_exception_and_end_even_in_a_stuck_loader(front_end, fault):
    def data():
        for index, batch in enumerate(batches()):
            if (rank(), index) == (1, 2):
                fault.happens()
                raise ValueError("bad sample")
            if (rank(), index) == (2, 2):
                time.sleep(600)
            yield batch

    def work():
        if front_end == "trainer":
            make_trainer("fsdp").fit(Task(), data())
            return
        fabric = make_fabric("ddp")
        model = fabric.setup(Net())
        for batch in data():
            fabric.backward(model(batch[0]).sum())

    outcomes = launch(3, work, init=False)
    fault.assert_ended_in_time(outcomes)
    assert "Rank 1 raised ValueError: bad sample" in outcomes[0].error
    assert "Rank 1 raised ValueError: bad sample" in outcomes[2].output


@everywhere
def test_ranks_that_all_raise_keep_their_own_exception_and_can_go_on():
    class Pruned(Task):
        def on_train_batch_end(self, *args):
            raise KeyError("pruned")

    def work():
        for kind in ("ddp", "fsdp"):
            with pytest.raises(KeyError):
                fit(kind, Pruned)
            fit(kind)

    run_ranks(2, work)


@everywhere
def test_a_slow_rank_is_named_but_never_killed_early():
    options = {"safeguards": lockstep.Safeguards(warn_after=0.5)}
    outcomes = launch(3, fit, "ddp", acting(lambda _: time.sleep(watchdog._KILL_SECONDS + 0.7)), options)
    assert [outcome.exit_code for outcome in outcomes] == [0] * 3
    assert "s for rank 1 in the end of a batch" in outcomes[0].output
    assert "for rank 0" not in outcomes[2].output


@everywhere
def test_the_timeout_ends_the_wait_for_a_stopped_rank():
    def work():
        def stop(task):
            if os.fork() == 0:  # clears up once the other rank has given up
                while not os.path.exists("gave up"):
                    time.sleep(0.1)
                os.kill(os.getppid(), signal.SIGKILL)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)

        try:
            fit("fsdp", acting(stop), {"timeout": timedelta(seconds=2.5)})
        finally:
            os.mkdir("gave up")

    waiting, _ = launch(2, work)
    assert "s for rank 1 in the end of a batch" in waiting.output
    assert "timeout ran out while waiting for rank 1" in waiting.error


def test_a_death_on_another_host_is_named(link, fault):
    outcomes = across(link, acting(fault.kills, on_rank=3))
    fault.assert_ended_in_time(outcomes)
    assert all("Rank 3 died" in outcome.error for outcome in outcomes[:3])


@pytest.mark.slow
def test_a_cut_link_ends_the_job_at_the_timeout(link, fault):
    outcomes = across(link, acting(lambda _: (fault.happens(), link.cut())), {"timeout": timedelta(seconds=4)})
    fault.assert_ended_in_time(outcomes, seconds=4 + 10)
    assert "for ranks 2, 3 in" in outcomes[0].output
    assert all("timeout" in outcome.error for outcome in outcomes)

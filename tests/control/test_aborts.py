"""Failures on a device: its host runs ahead, an abort spoils the queued work, and its groups end only together."""

import atexit
import os
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import lightning_lockstep as lockstep
from lightning_lockstep.comm import aborts
from lightning_lockstep.comm.world import World
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import watchdog
from tests.control.faults import as_script, wait_for_file
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on, on_devices
from tests.support.ranks import launch, rank, run_ranks
from tests.support.simulator import communicator
from tests.support.training import Net, Task, batches, fit, loader, make_fabric, make_trainer, seeded, sgd, weights

STEADY = 5
SAVING = {"enable_checkpointing": True}
both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def train_by_hand(kind, before_step, options=None):
    """A Fabric loop that reads its loss before the backward pass, and so waits inside the device."""
    fabric = make_fabric(kind, options)
    net = seeded(Net)
    model, optimizer = fabric.setup(net, sgd(net.parameters()))
    for step, (x, _, _) in enumerate(batches(48)):
        if before_step(step) == "leave":
            break
        loss = model(x).sum()
        loss.item()
        fabric.backward(loss)
        optimizer.step()


def leave_early(kind, fault, destroys):
    def before_step(step):
        if (rank(), step) == (1, STEADY):
            fault.happens()
            return "leave"
        return None

    train_by_hand(kind, before_step)
    if destroys:
        dist.new_group([1], use_local_synchronization=True)
        dist.destroy_process_group()


def assert_early_exit_is_named(kind, fault, destroys=False, limit=90):
    outcomes = launch(3, as_script, leave_early, kind, fault, destroys, init=False, limit=limit)
    assert all(fault.seconds_until(outcome) < 10 for outcome in outcomes)
    assert all(each.exit_code and "Rank 1 has exited" in each.output for each in outcomes[::2])


@pytest.mark.sample(2)
@on("sim", "native", "cuda")
@pytest.mark.parametrize("destroys", [False, True])
@both
def test_a_rank_that_exits_early_is_named(kind, destroys, fault):
    assert_early_exit_is_named(kind, fault, destroys)


@on("sim", "native", "cuda")
def test_a_save_on_one_rank_after_the_others_have_exited(fault):
    def work():
        trainer = make_trainer("fsdp", {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)})
        trainer.fit(Task(), loader(16))
        fault.happens()
        if rank() == 0:
            trainer.save_checkpoint("lonely.ckpt")

    outcomes = launch(4, as_script, work, init=False)
    assert re.search(r"Rank \d has exited.* This rank was in save_checkpoint", outcomes[0].error)
    assert all(fault.seconds_until(outcome) < 10 for outcome in outcomes)


@on_devices
def test_a_last_collective_that_nobody_joins_does_not_pass_for_success(fault):
    def work():
        fabric = make_fabric("ddp")
        fault.happens()
        if rank() == 0:
            dist.all_reduce(torch.ones(1, device=fabric.device))

    lonely, _ = launch(2, as_script, work, init=False)
    fault.assert_ended_in_time([lonely])
    assert "Rank 1 has exited, but rank 0 waits for it in torch.distributed's all_reduce" in lonely.output


def failing_in_a_gradient(fail, waits_in_device):
    """Rank 2's device never makes a steady step's reduction. It fails once the others have queued their updates."""

    def stall(collective):
        wait_for_file("0 has stepped")
        wait_for_file("1 has stepped")
        time.sleep(0.1)
        fail(None)

    class Failing(Task):
        def on_before_backward(self, loss):
            if (rank(), self.global_step) == (2, STEADY):
                communicator._run = stall

        def optimizer_step(self, *args, **kwargs):
            is_broken = self.global_step == STEADY
            super().optimizer_step(*args, **kwargs)
            if is_broken:
                os.mkdir(f"{rank()} has stepped")
            if waits_in_device:
                self.net.head.weight.sum().item()

    return Failing


def train_until_a_gradient_fails(folder, fault, waits_in_device):
    saves = ModelCheckpoint(folder, "{step}", every_n_train_steps=STEADY, save_last="link", save_on_exception=True)
    callbacks = [saves, OnExceptionCheckpoint(folder)]
    fit("ddp", failing_in_a_gradient(fault.kills, waits_in_device), None, 72, callbacks=callbacks, **SAVING)


def assert_no_broken_step_is_saved(folder, fault, waits_in_device, limit=90):
    outcomes = launch(
        3, as_script, train_until_a_gradient_fails, folder, fault, waits_in_device, init=False, limit=limit
    )
    assert not (folder / "on_exception.ckpt").exists(), "a broken step was saved"
    assert sorted(os.listdir(folder)) == ["last.ckpt", f"step={STEADY}.ckpt"]
    saved = lockstep.load_checkpoint(folder / "last.ckpt")["state_dict"]
    torch.testing.assert_close(saved, oracle(fit_to, STEADY), atol=1e-5, rtol=0)
    fault.assert_ended_in_time(outcomes)
    assert all("Rank 2 died" in outcome.error for outcome in outcomes[:2])
    assert "A collective was cut short" in outcomes[0].output


def fit_to(steps):
    return fit("ddp", samples=72, max_steps=steps)


@on("sim")
@pytest.mark.parametrize("waits_in_device", [False, True])
def test_a_step_that_a_death_has_broken_is_not_saved(tmp_path, fault, waits_in_device):
    assert_no_broken_step_is_saved(tmp_path, fault, waits_in_device)


def let_another_ranks_abort_come_first(monkeypatch):
    monkeypatch.setattr(communicator, "ABORT_REACHES_PEERS", True)
    drains = aborts.Aborts._drains
    monkeypatch.setattr(aborts.Aborts, "_drains", lambda self, seconds: drains(self, seconds + (rank() == 0)))


@on("sim")
def test_a_step_that_another_ranks_abort_has_ended_is_not_saved(tmp_path, fault, monkeypatch):
    let_another_ranks_abort_come_first(monkeypatch)
    assert_no_broken_step_is_saved(tmp_path, fault, waits_in_device=False)


@on("sim")
def test_a_periodic_save_waits_for_the_step_to_end_on_all_ranks(tmp_path, fault):
    def work():
        saves = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_last=True)
        fit("ddp", failing_in_a_gradient(fault.kills, False), None, 72, callbacks=saves, **SAVING)

    fault.assert_ended_in_time(launch(3, as_script, work, init=False))
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", f"step={STEADY}.ckpt"]
    saved = lockstep.load_checkpoint(tmp_path / "last.ckpt")["state_dict"]
    torch.testing.assert_close(saved, oracle(fit_to, STEADY), atol=1e-5, rtol=0)


class RaisesBehindALonelyCollective(Task):
    is_failing = True

    def on_train_batch_end(self, *args):
        if self.is_failing and self.global_step == 3:
            if rank() == 0:
                dist.all_reduce(self.net.head.weight.detach())
            raise KeyError("the user's own")


@on_devices
def test_after_an_abort_no_rank_takes_itself_for_a_job_of_one_and_all_can_resume(tmp_path):
    def work():
        task = seeded(RaisesBehindALonelyCollective)
        trainer = make_trainer("ddp", callbacks=ModelCheckpoint(tmp_path, "good", every_n_train_steps=2), **SAVING)
        with pytest.raises(KeyError, match="the user's own"):
            trainer.fit(task, loader())
        assert (dist.get_rank(), dist.get_world_size()) == (rank(), 2)
        for call in (trainer.strategy.barrier, lambda: trainer.save_checkpoint(tmp_path / "good.ckpt")):
            with pytest.raises(lockstep.LockstepError):
                call()
        if rank() == 0:
            task.load_state_dict({"net.head.bias": torch.zeros(2)}, strict=False)
            for use in (task.state_dict, task.net.head.state_dict, lambda: task(torch.ones(1, 4))):
                with pytest.raises(lockstep.LockstepError, match="A collective was cut short"):
                    use()
        task.is_failing = False
        make_trainer("ddp").fit(task, loader(), ckpt_path=tmp_path / "good.ckpt")
        return weights(task)

    for result in run_ranks(2, as_script, work, init=False):
        torch.testing.assert_close(result, oracle(fit, "ddp"), atol=1e-5, rtol=0)


@everywhere
def test_a_failed_job_whose_groups_the_user_has_destroyed_saves_nothing():
    def work():
        fabric = make_fabric("ddp")
        model = fabric.setup(Net())
        with pytest.raises(lockstep.LockstepError, match="different collective calls"):
            fabric.barrier() if rank() else fabric.broadcast(1)
        ParallelContext.current().world.health.fail("The ranks are out of step.")
        dist.destroy_process_group()
        for call in (fabric.barrier, lambda: fabric.save("each.ckpt", {"model": model})):
            with pytest.raises(lockstep.LockstepError):
                call()
        return os.listdir()

    assert run_ranks(2, work, init=False) == [[], []]


def raise_beside_a_rank_that_never_ends(fault):
    """Nothing watches the ranks, so rank 0's abort waits for ever."""
    options = {"safeguards": lockstep.Safeguards(watch_ranks=False, match_calls=False, exact_evaluation=False)}
    fabric = make_fabric("ddp", options)
    if rank() == 1:
        os.mkfifo("rank 0 lives")
        with open("rank 0 lives") as pipe:
            fabric.barrier()
            pipe.read()
        os._exit(0)
    wait_for_file("rank 0 lives")
    os.open("rank 0 lives", os.O_WRONLY)
    fabric.barrier()
    dist.all_reduce(torch.ones(1, device=fabric.device))
    fault.happens()
    raise KeyError("the user's own")


def assert_a_blocked_abort_ends(fault, limit=90):
    failed, _ = launch(2, as_script, raise_beside_a_rank_that_never_ends, fault, init=False, limit=limit)
    fault.assert_ended_in_time([failed])
    assert "the user's own" in failed.output
    return failed.output


@on("sim")
def test_an_abort_that_waits_for_another_rank_cannot_keep_a_rank_alive(fault):
    assert_a_blocked_abort_ends(fault)


@on("sim")
def test_an_abort_that_frees_nothing_ends_the_process_with_the_traceback(fault, monkeypatch):
    monkeypatch.setattr(communicator.Communicator, "abort", lambda self: threading.Event().wait())
    output = assert_a_blocked_abort_ends(fault)
    assert "Traceback" in output and "An abort has not freed this rank's device" in output


@on_devices
def test_a_rank_that_knows_of_the_failure_is_freed_from_the_device_too(fault):
    def work():
        def before_step(step):
            if (rank(), step) == (1, STEADY):
                fault.kills(None)

        try:
            train_by_hand("ddp", before_step)
        except lockstep.LockstepError:
            time.sleep(0.5)
            total = torch.ones(1, device=ParallelContext.current().device)
            dist.all_reduce(total)
            total.item()
            raise

    fault.assert_ended_in_time(launch(2, as_script, work, init=False))


@on("sim")
def test_a_device_that_is_only_busy_is_left_to_finish_its_step():
    class Failing(Task):
        def on_before_backward(self, loss):
            if self.global_step == STEADY - 1:
                run, pauses = communicator._run, [2 * aborts._DRAIN_SECONDS]
                communicator._run = lambda collective: (time.sleep(pauses.pop() if pauses else 0), run(collective))

        def on_train_batch_end(self, *args):
            if self.global_step == STEADY:
                raise KeyError("the user's own")

    def work():
        task = seeded(Failing)
        with pytest.raises(KeyError):
            make_trainer("ddp").fit(task, loader(72))
        return task.state_dict()

    for result in run_ranks(2, as_script, work, init=False):
        torch.testing.assert_close(result, oracle(fit_to, STEADY), atol=1e-5, rtol=0)


@on("sim", "native", "cuda")
def test_the_ranks_may_begin_an_asynchronous_call_on_either_side_of_a_sync_point():
    def work():
        fabric = make_fabric("ddp")
        total = torch.ones(1, device=fabric.device)
        if rank() == 1:
            fabric.broadcast(None)
        pending = dist.all_reduce(total, async_op=True)
        if rank() == 0:
            fabric.broadcast(None)
        pending.wait()
        fabric.broadcast(None)
        return total.item()

    assert run_ranks(2, as_script, work, init=False) == [2, 2]


@everywhere
def test_an_exception_is_reported_through_a_finally_that_destroys_the_groups(fault):
    def work():
        make_fabric("ddp")
        try:
            if rank() == 1:
                fault.happens()
                raise KeyError("the user's own")
            time.sleep(600)
        finally:
            dist.destroy_process_group()

    outcomes = launch(2, as_script, work, init=False)
    fault.assert_ended_in_time(outcomes)
    assert "Rank 1 raised KeyError" in outcomes[0].output


@everywhere
def test_a_rank_that_destroys_its_groups_while_handling_an_exception_ends_no_other():
    def work():
        make_fabric("ddp")
        try:
            raise KeyError("as a way out of a loop")
        except KeyError:
            time.sleep((watchdog._KILL_SECONDS + 0.5) * (rank() == 0))
            dist.destroy_process_group()

    run_ranks(2, as_script, work, init=False)


def test_a_handler_for_the_exit_may_still_save(tmp_path):
    def work():
        trainer = make_trainer("fsdp")
        atexit.register(trainer.save_checkpoint, tmp_path / "at exit.ckpt")
        trainer.fit(Task(), loader(6))

    run_ranks(2, as_script, work, init=False)
    assert lockstep.load_checkpoint(tmp_path / "at exit.ckpt")["global_step"] == 1


@on("sim", "native", "cuda")
def test_a_late_rank_is_named_while_the_others_wait_inside_the_device():
    def work():
        options = {"safeguards": lockstep.Safeguards(warn_after=0.7)}
        train_by_hand("fsdp", lambda step: time.sleep(2 * ((rank(), step) == (1, STEADY))), options)

    outcomes = launch(3, as_script, work, init=False)
    assert [outcome.exit_code for outcome in outcomes] == [0] * 3
    assert all(re.search(r"has waited \d+ s for rank 1 in ", outcome.output) for outcome in outcomes[::2])


# Each takes one safeguard out, which only a device that behaves as nccl does can show.


@pytest.mark.slow
@on("sim")
def test_mutant_without_an_abort_a_blocked_stream_hangs(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(aborts.Aborts, "free_device", lambda self, reason: None)
    with pytest.raises(AssertionError, match="still ran after"):
        assert_no_broken_step_is_saved(tmp_path, fault, waits_in_device=False, limit=15)


@pytest.mark.slow
@on("sim")
def test_mutant_without_a_word_to_the_others_destroying_hangs(fault, monkeypatch):
    monkeypatch.setattr(World, "leave", lambda self: None)
    with pytest.raises(AssertionError, match="still ran after"):
        assert_early_exit_is_named("ddp", fault, limit=15)


@pytest.mark.slow
@on("sim")
def test_mutant_without_a_deadline_an_abort_hangs(fault, monkeypatch):
    monkeypatch.setattr(aborts, "_ABORT_SECONDS", 3600)
    with pytest.raises(AssertionError, match="still ran after"):
        assert_a_blocked_abort_ends(fault, limit=15)


@pytest.mark.slow
@on("sim")
@pytest.mark.parametrize("overlooked", ["its own abort", "another rank's abort"])
def test_mutant_that_trusts_the_weights_saves_a_broken_step(tmp_path, fault, monkeypatch, overlooked):
    if overlooked == "its own abort":
        monkeypatch.setattr(aborts.Aborts, "_spoil", lambda self, reason: None)
    else:
        let_another_ranks_abort_come_first(monkeypatch)
        monkeypatch.setattr(aborts.Aborts, "_may_have_met_an_abort", lambda self: False)
    with pytest.raises(AssertionError, match="a broken step was saved"):
        assert_no_broken_step_is_saved(tmp_path, fault, waits_in_device=False)
    broken = lockstep.load_checkpoint(tmp_path / "on_exception.ckpt")
    right = oracle(fit_to, broken["global_step"])
    assert not torch.allclose(broken["state_dict"]["net.head.bias"], right["net.head.bias"], atol=1e-4)

"""What one rank reads or saves of a sharded model is whole, or an error."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import grad_norm
from torch.distributed import barrier, broadcast_object_list

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import launch, rank, run_ranks, world_size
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


def assert_first_rank_like_one_process(size, work):
    torch.testing.assert_close(run_ranks(size, work, init=False)[0], oracle(work), atol=1e-5, rtol=0)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def statistics(tensor):
    """What experiment trackers take of a tensor."""
    flat = tensor.detach().cpu().float().reshape(-1)
    return {
        "norm": float(tensor.norm()),
        "mean size": tensor.abs().mean().item(),
        "spread": float(tensor.data.std()),
        "zeros": float((tensor == 0).sum()),
        "is finite": bool(torch.isfinite(tensor).all()),
        "array": torch.tensor(tensor.detach().cpu().numpy()),
        "histogram": flat.histc(4, -2, 2),
    }


@pytest.mark.sample(3)
@everywhere
@pytest.mark.parametrize(
    ("hook", "arguments"),
    [
        ("on_before_optimizer_step", {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
        ("on_before_optimizer_step", {"gradient_clip_val": 0.1}),
        ("on_before_optimizer_step", {"accumulate_grad_batches": 2}),
        ("on_after_backward", {"options": {"cpu_offload": True}}),
        ("on_train_batch_start", {}),
        ("on_train_batch_end", {}),
    ],
)
def test_the_first_rank_watches_weights_and_gradients_from_late_in_the_run(hook, arguments):
    def watch(task, *args):
        if rank() == 0 and task.trainer.fit_loop.batch_idx in (5, 7):
            weight = task.net.blocks[0].up.weight
            norms = {name: float(norm) for name, norm in grad_norm(task, 2).items()}
            gradients = [parameter.grad for parameter in task.parameters()]
            total = float(torch.nn.utils.get_total_norm(gradients))
            task.seen.append([norms, total, statistics(weight), statistics(weight.grad)])

    def work():
        task = seeded(type("Watched", (Task,), {hook: watch, "seen": []}))
        make_trainer("fsdp", **arguments).fit(task, loader(54))
        assert rank() or len(task.seen) == 2
        return task.seen, weights(task)

    assert_first_rank_like_one_process(2, work)


@everywhere
def test_the_first_rank_saves_copies_that_all_have_made():
    def work():
        fabric = make_fabric("fsdp")
        net = seeded(Net, 1)
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.01, eps=1e-3))
        average = copy.deepcopy(net)
        kept = {"remade": [parameter.detach() for parameter in net.parameters()]}
        for index, (inputs, targets, _) in enumerate(batches()):
            optimizer.zero_grad()
            fabric.backward((model(inputs) - targets).square().mean())
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(net.parameters()), 0.3)
                kept["remade"] = [0.7 * old + 0.3 * p for old, p in zip(kept["remade"], net.parameters(), strict=True)]
            if index == 2:
                kept["on the CPU"] = {name: value.detach().cpu().clone() for name, value in net.state_dict().items()}
                kept["in double precision"] = [parameter.detach().double() for parameter in net.parameters()]
                kept["deep copy"] = copy.deepcopy(net.state_dict())
                kept["earlier state"] = copy.deepcopy(optimizer.state_dict()["state"])
                kept["gradients"] = [parameter.grad.clone() for parameter in net.parameters()]
            if index == 4 and rank() == 0:
                kept["state in the run"] = through_a_file(optimizer.state_dict()["state"])
        kept |= {"average": average.state_dict(), "state": optimizer.state_dict()["state"]}
        saved = through_a_file(kept) if rank() == 0 else None
        fabric.barrier()
        received = fabric.broadcast(kept["deep copy"] if rank() == 0 else None)
        torch.testing.assert_close(received, fabric.broadcast(saved and saved["deep copy"]), check_device=False)
        fabric.barrier()  # rank 0 has compared its own sharded tensors
        return saved

    assert_first_rank_like_one_process(3, work)


class OwnAdam(torch.optim.Adam):
    """A subclass steps on the sharded tensors themselves."""


def muon_with_sgd(parameters):
    matrices, others = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
    return lockstep.CombinedOptimizer([torch.optim.Muon(matrices), sgd(others)])


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("options", [{}, {"state_dict_type": "sharded"}])
def test_the_first_rank_saves_any_optimizers_state_also_after_a_resume(options):
    def work():
        fabric = make_fabric("fsdp", options)
        saved = []
        for make in (OwnAdam, torch.optim.Adafactor, torch.optim.ASGD, muon_with_sgd):
            net = fabric.setup_module(seeded(Net, 1))
            optimizer = fabric.setup_optimizers(make(list(net.parameters())))
            for step in range(2):
                torch.manual_seed(step)
                for parameter in net.parameters():
                    parameter.grad = torch.randn(parameter.shape)
                optimizer.step()
            for resumes in (False, True):
                if resumes:
                    fabric.save(f"{len(saved)}.ckpt", {"net": net, "optimizer": optimizer})
                    fabric.load(f"{len(saved)}.ckpt", {"net": net, "optimizer": optimizer})
                saved.append(through_a_file(optimizer.state_dict()["state"]) if rank() == 0 else None)
                fabric.barrier()
        return saved

    assert_first_rank_like_one_process(2, work)


@on_cpu_and_native
def test_a_copy_that_only_one_rank_has_is_whole_at_once_and_an_error_later():
    def work():
        fabric = make_fabric("fsdp")
        net = seeded(Net, 1)
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        expected = weights(net)
        if rank() == 0:
            mine = {name: value.clone() for name, value in net.state_dict().items()}
            torch.testing.assert_close(pickle.loads(pickle.dumps(mine)), expected)
        fabric.backward(model(batches()[0][0]).sum())
        optimizer.step()
        if rank() == 0:
            with pytest.raises(RuntimeError, match=r"made from stem\.weight.*summon_full_params"):
                pickle.dumps(mine)
        fabric.barrier()

    run_ranks(2, work, init=False)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start", "on_before_optimizer_step"])
def test_the_first_rank_saves_between_edits_that_all_make(hook):
    class Averaging(Task):
        def on_train_start(self):
            self.saved = []
            if rank() == 0:
                self.initial = [parameter.detach().clone() for parameter in self.parameters()]
            self.average = [parameter.detach().clone() for parameter in self.parameters()]

        def save(self, value):
            if rank() == 0:
                self.saved.append(through_a_file(value))

        def swap(self):
            for average, parameter in zip(self.average, self.parameters(), strict=True):
                parameter.data, average.data = average.clone(), parameter.data.clone()

        @torch.no_grad()
        def visit(self, *args):
            if self.global_step == 8:
                self.save([self.state_dict(), self.average])
            for average, parameter in zip(self.average, self.parameters(), strict=True):
                average.lerp_(parameter, 0.3)
            if self.global_step == 7:
                self.swap()
                self.save(self.state_dict())
                self.swap()
            if self.global_step == 9:
                for parameter in self.parameters():
                    self.save(parameter.detach())
                    parameter.clamp_(-0.2, 0.2)

    setattr(Averaging, hook, Averaging.visit)

    def work():
        task, trainer = seeded(Averaging, Net(1)), make_trainer("fsdp")
        trainer.fit(task, loader(60))
        task.save(task.state_dict())
        task.load_state_dict(dict(zip(task.state_dict(), task.average, strict=True)))
        task.save(task.state_dict())
        task.half()
        return task.saved

    assert_first_rank_like_one_process(2, work)


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("by_fabric", [False, True])
def test_the_first_rank_reads_gradients_that_all_then_clip(by_fabric):
    def work():
        fabric, net, norms = make_fabric("fsdp"), seeded(Net, 1), []
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        for index, (inputs, targets, _) in enumerate(batches(48)):
            fabric.backward((model(inputs) - targets).square().mean())
            if rank() == 0 and index > 5:
                norms.append([parameter.grad.norm().item() for parameter in net.parameters()])
            if by_fabric:
                fabric.clip_gradients(model, optimizer, clip_val=0.01)
            else:
                torch.nn.utils.clip_grad_value_(net.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return norms, weights(net)

    assert_first_rank_like_one_process(2, work)


@on_cpu_and_native
def test_rows_that_do_not_belong_together_are_an_error():
    def refused(match, read):
        with pytest.raises(RuntimeError, match=match):
            read()

    def work():
        net = shard(seeded(Net, 1))
        optimizer = torch.optim.Adam(net.parameters())
        for step, (inputs, _, _) in enumerate(batches(12)):
            net(inputs).sum().backward()
            if (step, rank()) == (1, 0):  # without a strategy, the step does not wait
                refused(r"stem\.weight.*stepped it", lambda: through_a_file(net.state_dict()))
                refused("edited it at other steps", lambda: through_a_file(optimizer.state_dict()))
            if step == rank():
                best = copy.deepcopy(net.state_dict())
            optimizer.step()
        weights(net)
        refused("made or edited it at other steps", lambda: through_a_file(best))
        if rank() == 0:
            doubled = net.stem.weight.detach().clone().mul_(2)
            refused("have not made such a copy", lambda: through_a_file(doubled))
            with ThreadPoolExecutor() as writer:
                saving = writer.submit(through_a_file, net.stem.weight.detach().cpu().clone())
                refused("A thread of your own", saving.result)
                writer.submit(through_a_file, net.stem.weight.detach().full_tensor().cpu()).result()
            refused(r"stem\.weight.*half\(\)", lambda: through_a_file(net.half().state_dict()))
        ParallelContext.current().control.sync("the end")

    run_ranks(2, work)


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("in_place", [False, True])
def test_loading_copies_that_the_ranks_have_kept_at_different_steps_is_an_error(in_place):
    class Keeping(Task):
        def on_train_start(self):
            self.best = copy.deepcopy(self.state_dict())

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == rank() and in_place:
                for name, value in self.state_dict().items():
                    self.best[name].copy_(value)
            elif batch_idx == rank():
                self.best = copy.deepcopy(self.state_dict())

        def on_train_end(self):
            self.load_state_dict(self.best)

    for outcome in launch(2, fit, "fsdp", Keeping, None, 18, init=False):
        assert "have loaded different copies into sharded weights" in outcome.error


def test_a_checkpoint_refuses_copies_that_the_ranks_have_kept_at_different_steps():
    def work():
        fabric, copies = make_fabric("fsdp"), []
        net = fabric.setup_module(seeded(Net, 1))
        for _ in range(2):
            net.stem.weight.data.add_(1)
            copies.append(net.stem.weight.detach().clone())
        fabric.save("alike.ckpt", {"best": copies[0]})
        with pytest.raises(RuntimeError, match="checkpoint's best is a sharded copy"):
            fabric.save("mixed.ckpt", {"best": copies[rank()]})

    run_ranks(2, work, init=False)


def trained():
    """The state dict of an optimizer after `fit`, when the watchdog has stopped."""
    trainer = make_trainer("fsdp")
    trainer.fit(seeded(Task, Net(1)), loader(12))
    return trainer.optimizers[0].state_dict()["state"]


@everywhere
def test_after_fit_the_others_serve_a_save_from_inside_torchs_own_calls():
    def work():
        torch.manual_seed(0)
        state = trained()
        if is_reference():
            return [state] * 3
        mine = state if rank() == 1 else None
        saved = through_a_file(mine)
        (dist.barrier if rank() else barrier)()  # a library may have imported them by name
        (dist.broadcast_object_list if rank() else broadcast_object_list)(received := [state], src=1)
        dist.all_gather_object(states := [None, None], mine)
        dist.gather_object(saved, files := [None, None] if rank() == 0 else None)
        return [received[0], states[1], files[1]] if rank() == 0 else None

    assert_first_rank_like_one_process(2, work)


@on_cpu_and_native
def test_a_save_after_the_others_have_exited_is_an_error():
    def work():
        state = trained()
        if rank() == 0:
            through_a_file(state)

    first, second = launch(2, work, init=False)
    assert "Rank 1 has exited" in first.error and "wait in the strategy's barrier()" in first.error
    assert second.error is None


@on_cpu_and_native
def test_a_gradient_that_the_others_have_cleared_is_an_error():
    class Late(Task):
        def on_before_zero_grad(self, optimizer):
            if rank() == 0 and self.global_step == 4:
                self.net.stem.weight.grad.norm()

    for outcome in launch(2, fit, "fsdp", Late, init=False):
        assert "the gradient of net.stem.weight, which is sharded and has been cleared" in outcome.error


@on_cpu_and_native
def test_weights_that_one_rank_swaps_in_alone_are_an_error():
    class Sampling(Task):
        @torch.no_grad()
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if rank() == 0 and batch_idx == 4:
                self.net.head.weight.mul_(2)
                self(batch[0])
                self.net.head.weight.div_(2)

    for outcome in launch(2, fit, "fsdp", Sampling, init=False):
        assert "has edited sharded weights without the others" in outcome.error


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_penalty_that_one_rank_adds_reaches_the_shards_of_all(accumulation):
    class Penalised(Task):
        def training_step(self, batch, batch_idx):
            penalty = 0
            if batch_idx in (0, 6) and rank() == 0:
                penalty = sum(parameter.square().sum() for parameter in self.net.blocks[1].parameters())
            return self.loss(batch) + 0.1 * world_size() * penalty

    assert_like_one_process(2, lambda: fit("fsdp", Penalised, samples=48, accumulate_grad_batches=accumulation))

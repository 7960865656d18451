"""Several optimizers as one, against the same ones stepped by hand."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch.optim import LBFGS, SGD, AdamW
from torch.optim.lr_scheduler import StepLR

from lightning_lockstep import CombinedOptimizer
from tests.support.oracles import oracle
from tests.support.platforms import everywhere
from tests.support.ranks import in_process, run_ranks
from tests.support.training import Net, Task, batches, fabric_fit, fit, loader, make_trainer, seeded, weights


def two(module):
    parameters = list(module.parameters())
    groups = [{"params": parameters[4:6], "lr": 0.002}, {"params": parameters[6:]}]
    return [SGD(parameters[:4], 0.05, momentum=0.9), AdamW(groups, 0.01, eps=1e-3)]


class Combining(Task):
    def configure_optimizers(self):
        optimizer = CombinedOptimizer(two(self))
        return [optimizer], [{"scheduler": StepLR(optimizer, 2, 0.5), "interval": "step"}]


def by_hand():
    optimizers, data = two(task := seeded(Task)), batches() * 2
    schedulers = [StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    for first, second in zip(data[::2], data[1::2], strict=True):
        task.zero_grad()
        ((task.loss(first) + task.loss(second)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(task.parameters(), 0.5)
        for each in (*optimizers, *schedulers):
            each.step()
    return weights(task)


def with_a_resume(kind, **arguments):
    arguments |= {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    (first := make_trainer(kind, **arguments)).fit(seeded(Combining), loader())
    first.save_checkpoint("half.ckpt")
    make_trainer(kind, max_epochs=2, **arguments).fit(task := Combining(), loader(), ckpt_path="half.ckpt")
    return weights(task)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_clipping_accumulation_scheduler_and_checkpoint(kind):
    expected = oracle(by_hand)
    for result in (oracle(with_a_resume, kind), *run_ranks(2, with_a_resume, kind, init=False)):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_overflow_skips_all_optimizers_and_fabric_takes_it(kind):
    class Plain(Task):
        def configure_optimizers(self):
            return CombinedOptimizer(two(self))

    class Overflowing(Plain):
        def on_after_backward(self):
            self.net.head.bias.grad[0] = torch.inf

    def work():
        monitor = {"callbacks": L.pytorch.callbacks.LearningRateMonitor(log_momentum=True), "logger": True}
        skipped = fit(kind, Overflowing, precision="16-mixed", **monitor)
        return skipped, fabric_fit(kind, Plain, clip={"max_norm": 0.5})

    skipped, trained = run_ranks(2, work, init=False)[0]
    torch.testing.assert_close(skipped, seeded(Task).state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(trained, oracle(work)[1], atol=1e-5, rtol=0)


def test_its_state_is_that_of_its_parts():
    def work():
        combined = CombinedOptimizer(parts := two(net := Net()))
        calls = []
        assert combined.step(lambda: calls.append(net(torch.ones(4)).sum().backward()) or 7) == 7 and len(calls) == 1
        parts[1].state["steps"] = 3
        assert combined.state[net.head.bias] is parts[1].state[net.head.bias] and len(combined.state) == 17
        for other in (CombinedOptimizer(two(Net())), pickle.loads(pickle.dumps(combined)), copy.deepcopy(combined)):
            other.load_state_dict(combined.state_dict())
            other.param_groups[1]["lr"] = 5
            assert other.optimizers[1].param_groups[0]["lr"] == 5
            torch.testing.assert_close(other.optimizers[1].state_dict()["state"], parts[1].state_dict()["state"])
        with pytest.raises(ValueError, match="Build the optimizers as they were"):
            CombinedOptimizer(two(Net())[::-1]).load_state_dict(combined.state_dict())

    in_process(work)


def test_bad_input():
    net = Net()
    with pytest.raises(ValueError, match=r"shape \(2, 8\) is in optimizer 0 \(SGD\) and in optimizer 1 \(AdamW\)"):
        CombinedOptimizer([SGD(net.parameters()), AdamW(net.head.parameters())])
    with pytest.raises(ValueError, match="LBFGS"):
        CombinedOptimizer([LBFGS(net.parameters())])
    for bad in ([], net.parameters(), SGD(net.parameters())):
        with pytest.raises(TypeError, match="a list of optimizers"):
            CombinedOptimizer(bad)
    combined = CombinedOptimizer([SGD(net.stem.parameters()), AdamW(net.head.parameters())])
    with pytest.raises(TypeError, match="one of its `optimizers`"):
        combined.add_param_group({"params": net.blocks.parameters()})
    combined.optimizers[0].add_param_group({"params": net.head.bias})
    with pytest.raises(ValueError, match="updated twice"):
        combined.step()

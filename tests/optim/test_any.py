"""Each row of the manual's table of optimizers: one process's weights, across a resume at another world size."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim

import lightning_lockstep as lockstep
from tests.support.libraries import imports
from tests.support.oracles import oracle
from tests.support.platforms import on
from tests.support.ranks import device, run_ranks
from tests.support.training import Net, assert_like_one_process, batches, make_fabric, seeded, shard, weights

REFUSED = (optim.LBFGS, optim.SparseAdam)


def of_torch():
    found = {}
    for name in sorted(optim.__all__):
        if inspect.isclass(kind := getattr(optim, name)) and kind not in (optim.Optimizer, optim.Muon, *REFUSED):
            for setting in ("foreach", "fused"):
                if setting in inspect.signature(kind).parameters:
                    extra = {"momentum": 0.9} if kind is optim.SGD else {}
                    found |= {
                        f"{name}, {setting}={on}": partial(kind, lr=0.01, **extra, **{setting: on})
                        for on in (False, True)
                    }
    return {name: make for name, make in found.items() if "fused=False" not in name}


def training(optimizer):
    optimizer.train()
    return optimizer


def muon_with_adamw(parameters):
    parameters = list(parameters)
    matrices, others = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
    return lockstep.CombinedOptimizer([optim.Muon(matrices, 0.02), optim.AdamW(others, 0.01)])


class Layerwise(optim.Optimizer):
    """As multi-tensor LARS does, it computes on with lists of norms."""

    @torch.no_grad()
    def step(self, closure=None):
        gradients = [parameter.grad for parameter in self.param_groups[0]["params"]]
        torch._foreach_add_(norms := torch._foreach_norm(gradients), torch._foreach_max(gradients))
        torch._foreach_sub_(self.param_groups[0]["params"], torch._foreach_div(gradients, norms))


def with_max_norm(parameters):
    @torch.no_grad()
    def constrain(optimizer, *args):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.div_(parameter.norm().clamp(min=1))

    (optimizer := optim.AdamW(parameters)).register_step_post_hook(constrain)
    return optimizer


def of_others():
    import bitsandbytes
    import prodigyopt
    import schedulefree
    import transformers.optimization

    return {
        "lists of norms": lambda parameters: Layerwise(parameters, {}),
        "a hook after the step": with_max_norm,
        "Muon with AdamW": muon_with_adamw,
        "bitsandbytes AdamW8bit": partial(bitsandbytes.optim.AdamW8bit, lr=0.01, min_8bit_size=16),
        "bitsandbytes Lion": partial(bitsandbytes.optim.Lion, lr=0.01),
        "AdamWScheduleFree": lambda parameters: training(schedulefree.AdamWScheduleFree(parameters, lr=0.01)),
        "Prodigy": partial(prodigyopt.Prodigy, d0=0.001),
        "Transformers' Adafactor": transformers.optimization.Adafactor,
    }


def train(optimizers, folder, steps):
    """The gradients are one process's to the bit, so that even rounded state must be the same."""
    fabric, results = make_fabric("fsdp", {"state_dict_type": "sharded" if steps[0] == 2 else "full"}), {}
    for name, make in optimizers.items():
        net = fabric.setup_module(seeded(Net, 1))
        state = {"net": net, "optimizer": (optimizer := fabric.setup_optimizers(make(net.parameters())))}
        if steps[0]:
            fabric.load(folder / f"{name}{steps[0]}", state)
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            for parameter in net.parameters():
                parameter.grad = (torch.randn(parameter.shape, generator=generator) + 1).to(device())
            optimizer.step()
        fabric.save(folder / f"{name}{steps[-1] + 1}", state)
        results[name] = weights(net)
    return results


def check(optimizers, folder):
    expected = oracle(train, optimizers, folder / "alone", range(6))
    for size, steps in [(3, (0, 1)), (2, (2, 3)), (3, (4, 5))]:
        results = run_ranks(size, train, optimizers, folder, steps, init=False)
    torch.testing.assert_close(results[0], expected, atol=1e-5, rtol=0)


@on("cpu", "native", "sim", "cuda")
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, 7))])
def test_torchs_optimizers(tmp_path, part):
    check(dict(list(of_torch().items())[part::7]), tmp_path)


@imports("bitsandbytes", "transformers.optimization")
@on("native")
def test_other_libraries_optimizers(tmp_path):
    check(of_others(), tmp_path)


def test_the_refused_ones_are_named():
    def work():
        for kind in REFUSED:
            with pytest.raises(ValueError, match=f"{kind.__name__} cannot work on sharded parameters"):
                kind(shard(nn.Linear(2, 2)).parameters()).step(lambda: 0)

    run_ranks(2, work)


@imports("transformers.optimization")
@on("sim", "cuda")
def test_factored_state_stays_with_offloaded_shards():
    import transformers.optimization

    def work():
        results = []
        kinds = [partial(optim.Adafactor, foreach=on) for on in (False, True)]
        for make in [*kinds, transformers.optimization.Adafactor]:
            net = shard(seeded(Net, 1), cpu_offload=True)
            optimizer = make(net.parameters())
            for inputs, targets, _ in batches(18):
                optimizer.zero_grad()
                (net(inputs) - targets).square().mean().backward()
                optimizer.step()
            state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
            assert all(value.is_cpu for value in state)
            results.append(weights(net))
        return results

    assert_like_one_process(2, work, init=True)

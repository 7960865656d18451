"""`compile_units`. The backend here only counts graphs; the slow test uses the real compiler."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere
from tests.support.ranks import run_ranks
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    fabric_fit,
    fit,
    is_reference,
    loader,
    make_trainer,
    seeded,
    weights,
)


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return {"compile_units": {"backend": backend, "fullgraph": True}}


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("kind", "options"), [("ddp", {}), ("fsdp", {}), ("fsdp", {"activation_checkpointing_policy": {Block}})]
)
def test_equal_blocks_compile_once_and_train_as_one_process(kind, options):
    def main():
        results = []
        for train in (fit, fabric_fit):
            torch.compiler.reset()
            results.append(train(kind, lambda: Task(Net(10)), options | counting(graphs := [])))
            # The first block's input has another history, but needs no graph of its own.
            assert is_reference() or (len(graphs), dict(counters["graph_break"])) == (1, {})
        return results

    assert_like_one_process(2, main)


class Moody(nn.Module):
    """Equal in class and shapes, but not in what it computes."""

    def __init__(self, factor, activation):
        super().__init__()
        self.factor, self.layers = factor, nn.Sequential(nn.Linear(8, 8), activation)

    def forward(self, x):
        return x + self.layers(x) * self.factor * (1 if self.training else -1)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_blocks_that_differ_in_an_attribute_or_mode_do_not_share_a_graph(kind):
    def main():
        task = seeded(Task)
        task.net.blocks = nn.ModuleList([Moody(0.5, nn.Tanh()), Moody(0.25, nn.Tanh()), Moody(0.5, nn.Sigmoid())])
        trainer = make_trainer(kind, counting([]))
        trainer.fit(task, loader())
        return weights(task), trainer.validate(task, loader(), verbose=False)

    assert_like_one_process(2, main)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_names_and_copies_show_nothing_of_it(kind):
    def main():
        task = seeded(Task)
        trainer = make_trainer(kind, counting([]))
        trainer.fit(task, loader())
        trainer.save_checkpoint("a.ckpt")
        assert lockstep.load_checkpoint("a.ckpt")["state_dict"].keys() == Task().state_dict().keys()
        for twin in (copy.deepcopy(task.net), pickle.loads(pickle.dumps(task.net))):
            assert "forward" not in vars(twin.blocks[0])

    run_ranks(2, main, init=False)


@pytest.mark.parametrize("strategy", [lockstep.DDPStrategy, lockstep.fabric.FSDPStrategy])
@pytest.mark.parametrize(
    ("given", "message"), [("yes", "must be True"), ({"dinamic": True}, "'dynamic'"), ({"backend": "x"}, "refuses")]
)
def test_bad_arguments_are_refused_at_once(strategy, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        strategy(compile_units=given)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_default_compiler_gives_one_processs_numbers(kind):
    options = {"compile_units": True} | ({"activation_checkpointing_policy": {Block}} if kind == "fsdp" else {})
    assert_like_one_process(2, fit, kind, Task, options, limit=300)

"""`compile_units`. The backend here only counts graphs; the slow test uses the real compiler."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import lightning_lockstep as lockstep
from tests.support.libraries import hugging_face
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import device, run_ranks
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    fabric_fit,
    fit,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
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


class Interrupted(nn.Module):
    """It changes its own state in several ways, and then breaks the graph."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.register_buffer("edited", torch.ones(()))
        self.register_buffer("replaced", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.edited += 1
        self.replaced = self.replaced * 0.9
        x = self.layer(x) * self.edited.sqrt() * self.replaced / self.calls
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("by_user", [True, False])
def test_a_recomputed_block_with_a_graph_break_changes_its_state_once(by_user):
    def build():
        task = Task()
        task.net.blocks = nn.ModuleList([Interrupted(), Interrupted()])
        if by_user and not is_reference():
            task.net.compile(backend="aot_eager")
        return task

    options = {
        "activation_checkpointing_policy": {Interrupted},
        "compile_units": not by_user and {"backend": "aot_eager"},
    }
    assert_like_one_process(2, fit, "fsdp", build, options)


@hugging_face
@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("enables_late", [True, False])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_transformers_still_recomputes_its_layers(kind, enables_late):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"vocab_size": 36, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}

    def kept_bytes(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            output = model(torch.arange(6, device=device())[None]).last_hidden_state
        output.sin().mean().backward()
        return sum(kept)

    def work():
        fabric = make_fabric(kind, {"compile_units": {"backend": "eager"}})
        net = seeded(LlamaModel, LlamaConfig(**sizes, num_hidden_layers=2)).train()
        if not enables_late:
            net.gradient_checkpointing_enable()
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        if enables_late:
            net.gradient_checkpointing_enable()
        kept = kept_bytes(model)
        optimizer.step()
        return kept, weights(net)

    assert_like_one_process(2, work)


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

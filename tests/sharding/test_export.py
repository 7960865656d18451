"""One rank traces, scripts or exports a sharded model, and gets a program with whole weights."""

import lightning as L
import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from tests.support.libraries import imports
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import rank, run_ranks
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    dataset,
    loader,
    make_fabric,
    make_trainer,
    ones,
    seeded,
    shard,
    weights,
)

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")

# Each writes a module's program to a file.


def traced(task, path):
    task.to_torchscript(path, "trace", ones(3, 4))


def scripted(task, path):
    task.to_torchscript(path)


def traced_by_torch(task, path):
    torch.jit.trace(task.net, ones(3, 4)).save(path)


def traced_as_a_method(task, path):
    torch.jit.trace(task.net.forward, ones(3, 4)).save(path)


def traced_in_a_wrapper(task, path):
    torch.jit.trace(nn.Sequential(task.net.stem, task.net.blocks[1], task.net.head), ones(3, 4)).save(path)


def exported(task, path):
    torch.export.save(torch.export.export(task.net, (ones(3, 4),)), path)


def output_of(path):
    program = torch.export.load(path).module() if path.startswith("exported") else torch.jit.load(path)
    with torch.no_grad():
        return program(dataset(3).tensors[0])


TO_TORCHSCRIPT = [traced, scripted, traced_by_torch, traced_as_a_method, traced_in_a_wrapper] if HAS_TORCHSCRIPT else []
WAYS = {way: f"{way.__name__}.pt2" for way in (*TO_TORCHSCRIPT, exported)}


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ddp", {"compile_units": {"backend": "eager"}}),
        ("fsdp", {}),
        ("fsdp", {"sharding_strategy": "SHARD_GRAD_OP"}),
        ("fsdp", {"activation_checkpointing_policy": {Block}, "compile_units": {"backend": "eager"}}),
    ],
)
def test_rank_zero_exports_in_the_middle_of_training(kind, options):
    class Export(L.Callback):
        def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
            if trainer.is_global_zero and batch_idx == 4:
                for way, path in WAYS.items():
                    way(task, path)

    def work():
        task = seeded(Task)
        trainer = make_trainer(kind, options, callbacks=[Export()])
        trainer.fit(task, loader())
        trainer.strategy.barrier()
        return weights(task), {path: output_of(path) for path in WAYS.values()}

    assert_like_one_process(2, work)


@needs_torchscript
@everywhere
def test_a_trace_inside_a_step_keeps_the_weights_of_that_moment():
    programs = []

    class Tracing(Task):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 2:
                programs.append(torch.jit.trace(self.net, batch[0]))
                self.expected = self(ones(3, 4)).detach()
            return loss

    def work():
        task = seeded(Tracing)
        make_trainer("fsdp").fit(task, loader())
        return task.expected, programs[0](ones(3, 4)).detach()

    for expected, output in run_ranks(2, work, init=False):
        torch.testing.assert_close(output, expected)


@needs_torchscript
@on_cpu_and_native
def test_what_fabric_has_set_up_is_traced():
    def work():
        fabric = make_fabric("fsdp")
        model = fabric.setup(seeded(Net))
        if rank() == 0:
            torch.jit.trace(model.module, ones(3, 4)).save("traced")
        fabric.barrier()
        return output_of("traced")

    assert_like_one_process(2, work)


@on_cpu_and_native
@imports("torch.utils.tensorboard", "tensorboard.backend.event_processing.event_accumulator")
def test_the_graph_is_logged_to_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def work():
        task = seeded(Task)
        task.example_input_array = torch.ones(2, 4)
        logger = L.pytorch.loggers.TensorBoardLogger("logs", version=0, log_graph=True)
        trainer = make_trainer("fsdp", logger=logger)
        trainer.fit(task, loader())
        trainer.strategy.barrier()
        operators = [node.op for node in EventAccumulator("logs/lightning_logs/version_0").Reload().Graph().node]
        return weights(task), operators.count("aten::linear"), len(operators)

    assert_like_one_process(2, work)


@needs_torchscript
@on_cpu_and_native
def test_a_function_that_hides_the_model_is_refused_and_leaves_it_usable():
    def work():
        net = shard(seeded(Net))
        with pytest.raises(RuntimeError, match="Pass the module itself"):
            torch.jit.trace(lambda x: net(x), ones(3, 4))
        net(batches()[0][0]).sum().backward()
        with lockstep.summon_full_params(net, writeback=False):
            expected = net(ones(3, 4)).detach()
            torch.testing.assert_close(torch.jit.trace(net, ones(3, 4))(ones(3, 4)), expected)

    run_ranks(2, work)

"""A module that was written for Lightning's `ModelParallelStrategy`, and splits itself."""

import lightning as L
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import run_ranks, world_size
from tests.support.training import (
    QUIET,
    WIDTH,
    Net,
    Task,
    assert_like_one_process,
    dataset,
    is_reference,
    make_fabric,
    make_trainer,
    sgd,
    weights,
)


def split(net, mesh, shards):
    """The first block also divides its rows between the ranks while it normalises them."""
    parallelize_module(net.blocks[1], mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(net.blocks[0], mesh["tensor_parallel"], plan | {"norm": SequenceParallel(sequence_dim=0)})
    ends = {"stem": ColwiseParallel(output_layouts=Shard(0)), "head": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(net, mesh["tensor_parallel"], ends)
    net.blocks[0].register_forward_hook(
        lambda block, inputs, rows: torch.distributed.tensor.DTensor.from_local(
            rows, mesh["tensor_parallel"], [Shard(0)]
        ).full_tensor()
    )
    for module in (*net.blocks, net) if shards else ():
        fully_shard(module, mesh=mesh["data_parallel"])
    return net


def even_net():
    torch.manual_seed(0)
    net = Net()
    for block in net.blocks:
        block.up, block.down = torch.nn.Linear(WIDTH, 14), torch.nn.Linear(14, WIDTH)
    return net


class Split(Task):
    def __init__(self, shards=False, is_split=True):
        super().__init__(even_net())
        self.shards, self.is_split = shards, is_split

    def configure_model(self):
        if self.is_split and not is_reference():
            split(self.net, self.device_mesh, self.shards)
            self.is_split = False


def loader(size=2):
    return DataLoader(dataset(24), 8 // max(world_size() // size, 1))


@pytest.mark.sample(3)
@everywhere
@pytest.mark.parametrize(
    ("ranks", "size", "shards", "options"),
    [
        (4, 2, True, {}),
        (4, 2, False, {}),
        (2, 2, False, {}),
        (4, 2, False, {"sharding_strategy": "NO_SHARD"}),
        (4, 2, True, {"sharding_strategy": "NO_SHARD"}),
        (2, 2, True, {"keep_gradients_sharded": False}),
        (2, 1, False, {}),
        (2, 1, True, {}),
    ],
    ids=str,
)
def test_it_trains_and_evaluates_as_one_process(ranks, size, shards, options):
    def work():
        task = Split(shards)
        arguments = {"gradient_clip_val": 0.2, "accumulate_grad_batches": 2, "max_epochs": 4}
        trainer = make_trainer("fsdp", {"tensor_parallel_size": size, **options}, **arguments)
        trainer.fit(task, loader(size))
        return weights(task), trainer.test(task, loader(size), verbose=False)

    assert_like_one_process(ranks, work)


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_its_checkpoint_resumes_split_and_whole(form, tmp_path):
    def train(kind="fsdp", path=None, **arguments):
        task = Split(shards=True, is_split=kind == "fsdp")
        options = {"state_dict_type": form} | ({"tensor_parallel_size": 2} if kind == "fsdp" else {})
        data = loader(options.get("tensor_parallel_size", 1))
        make_trainer(kind, options, max_epochs=2, **arguments).fit(task, data, ckpt_path=path)
        return weights(task)

    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    run_ranks(4, lambda: train(callbacks=saver, enable_checkpointing=True), init=False)
    for kind in ("fsdp", "ddp"):
        torch.testing.assert_close(run_ranks(2, train, kind, tmp_path / "step=2.ckpt", init=False)[0], oracle(train))


def test_lightnings_own_class_can_be_replaced_and_the_model_built_on_the_meta_device():
    def work():
        lockstep.register(replace_classes=True)
        place = {"accelerator": "cpu", "devices": world_size()}
        strategy = "auto" if is_reference() else L.pytorch.strategies.ModelParallelStrategy()
        L.Trainer(strategy=strategy, max_epochs=1, **place, **QUIET).fit(task := Split(), loader())

        if not is_reference():
            assert isinstance(strategy, lockstep.FSDPStrategy)
            strategy = L.fabric.strategies.ModelParallelStrategy(lambda net, mesh: split(net, mesh, True))
        fabric = L.Fabric(strategy=strategy, **place)
        fabric.launch()
        with fabric.init_module(empty_init=not is_reference()):
            net = even_net()
        model = fabric.setup(net)
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        for inputs, targets, _ in fabric.setup_dataloaders(loader()):
            fabric.backward((model(inputs) - targets).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights(task), weights(net)

    assert_like_one_process(2, work)


class OnItsOwnMesh(Task):
    def __init__(self, shards):
        super().__init__(even_net())
        self.shards = shards

    def configure_model(self):
        split(
            self.net, init_device_mesh("cpu", (1, 2), mesh_dim_names=("data_parallel", "tensor_parallel")), self.shards
        )


@on_cpu_and_native
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_it_is_refused_where_its_ranks_would_get_different_batches(kind):
    refusal = r"net.stem.weight is split over 2 ranks .* FSDPStrategy\(tensor_parallel_size=2\)"

    def work():
        for shards in (False, True):
            for stage in ("fit", "validate", "predict"):
                with pytest.raises(ValueError, match=refusal):
                    getattr(make_trainer(kind), stage)(OnItsOwnMesh(shards), loader())
            fabric = make_fabric(kind)
            task = OnItsOwnMesh(shards)
            task.configure_model()
            with pytest.raises(ValueError, match=refusal):
                fabric.setup(task)
            with pytest.raises(ValueError, match=refusal):
                lockstep.shard(task)

    run_ranks(2, work, init=False)

"""A model that the user has split by tensor parallelism is refused, because its ranks would get different batches."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lightning_lockstep as lockstep
from tests.support.platforms import on_cpu_and_native
from tests.support.ranks import run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    weights,
)

REFUSAL = r"net.blocks.0.up.weight is split over 2 ranks by tensor parallelism"


class Split(Task):
    """`replicas` and `parts` are the sizes of the mesh's first and last axes. None leaves that axis out."""

    def __init__(self, parts, shards=False, replicas=None):
        torch.manual_seed(0)
        super().__init__()
        self.parts, self.shards, self.replicas = parts, shards, replicas

    def configure_model(self):
        if is_reference():
            return
        sizes = {"replicas": self.replicas, "shards": world_size() // self.parts // (self.replicas or 1)}
        sizes = {name: size for name, size in sizes.items() if size}
        mesh = init_device_mesh("cpu", (*sizes.values(), self.parts), mesh_dim_names=(*sizes, "parts"))
        for block in self.net.blocks:
            parallelize_module(block, mesh["parts"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            if self.shards:
                fully_shard(block, mesh=mesh[tuple(sizes)])


@on_cpu_and_native
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_every_way_in_refuses_it(kind):
    def work():
        for shards in (False, True):
            for stage in ("fit", "validate", "predict"):
                with pytest.raises(ValueError, match=REFUSAL):
                    getattr(make_trainer(kind), stage)(Split(2, shards), loader())
            fabric = make_fabric(kind)
            task = Split(2, shards)
            task.configure_model()
            with pytest.raises(ValueError, match=REFUSAL):
                fabric.setup(task)
            with pytest.raises(ValueError, match=REFUSAL):
                lockstep.shard(task)

    run_ranks(2, work, init=False)


@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("replicas", [None, 1, 2])
def test_it_is_found_behind_the_axes_of_fully_shard(replicas):
    def work():
        with pytest.raises(ValueError, match=REFUSAL):
            make_trainer("fsdp").fit(Split(2, True, replicas), loader())

    run_ranks(4, work, init=False)


@on_cpu_and_native
def test_a_split_over_one_rank_is_none():
    def work():
        task = Split(1, shards=True)
        make_trainer("fsdp").fit(task, loader())
        return weights(task)

    assert_like_one_process(2, work)

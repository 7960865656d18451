"""The groups of ranks by role, and the part of a tensor that each rank holds."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import DataLoader

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.subgroups import ProcessGroups
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import MeshShape, ParallelDims, Ranks, grid_of, partition_along
from lightning_lockstep.layout import TensorLayout, own_rows, padded_rows
from tests.support.ranks import in_process, rank, run_ranks, world_size
from tests.support.training import Task, assert_like_one_process, dataset, is_reference, make_trainer, seeded, weights

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
sizes = st.integers(1, 4)


@quick
@given(sizes, sizes, sizes, st.sets(st.integers(0, 2)))
def test_a_role_groups_the_ranks_that_differ_only_on_its_axes(replicate, shard, layer, axes):
    grid = grid_of(MeshShape(replicate, shard, layer))
    rows = partition_along(grid, sorted(axes))
    assert sorted(member for row in rows for member in row) == list(range(grid.numel()))
    others = [axis for axis in range(3) if axis not in axes]
    places = [{tuple((grid == member).nonzero()[0, others].tolist()) for member in row} for row in rows]
    assert all(len(place) == 1 for place in places) and len(set().union(*places)) == len(rows)

    ranks = Ranks(rows, rows[0], 0, None)
    values = [f"place {place}" for place in range(ranks.size)]
    dealt = ranks.deal(values)
    assert ranks.pick(dealt) == values and all([dealt[member] for member in row] == values for row in rows)


@quick
@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_dealt_out_as_torch_does(rows, ranks):
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(ranks)]
    chunks += [[]] * (ranks - len(chunks))
    assert [list(own_rows(rows, ranks, rank)) for rank in range(ranks)] == chunks
    assert padded_rows(rows, ranks) == len(chunks[0])


def test_a_layout_says_what_a_rank_holds_and_who_else_does():
    def work():
        context = ParallelContext.current().sharded_on(grid_of(MeshShape(2, 2)), {})
        dims, whole = context.dims, torch.arange(15.0).view(5, 3)
        assert dims.mesh.mesh_dim_names == ("replicate", "shard")
        cases = [
            (dims.shard_mesh, [Shard(0)]),
            (dims.mesh, [Replicate(), Shard(1)]),
            (dims.mesh, [Shard(1), Replicate()]),
            (dims.mesh, [Shard(0), Shard(0)]),
            (dims.mesh, [Replicate(), Replicate()]),
        ]
        for tensor in [whole, *(distribute_tensor(whole, *case) for case in cases)]:
            layout, part = TensorLayout.of(tensor), torch_compat.local_tensor(tensor)
            assert torch.equal(layout.own_part(whole), part) and torch.equal(layout.box.view(whole), part)
            everyones = context.control.sync("parts", part.tolist())
            same = tuple(other for other, theirs in enumerate(everyones) if theirs == everyones[rank()])
            assert layout.holders(dims).members == same, layout

    run_ranks(4, work)


@pytest.mark.parametrize("nodes", [2, 128])
def test_the_number_of_splits_does_not_grow_with_the_cluster(nodes, monkeypatch):
    """torch's fake backend stands in for the cluster, and is made to look like nccl on a known device."""

    def work():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=9, world_size=8 * nodes, store=FakeStore())
        splits = []

        def split_group(parent, rows, timeout):
            splits.append(rows)
            return dist.new_group(next(row for row in rows if 9 in row))

        monkeypatch.setattr(torch_compat, "is_split_for_subgroups", lambda group: True)
        monkeypatch.setattr(dist, "split_group", split_group)
        groups = ProcessGroups()
        for _ in range(2):  # as two runs would
            grid = grid_of(MeshShape(nodes, 8))
            dims = ParallelDims.build(grid, "cpu", 8, lambda rows: groups.split(rows, timedelta(1)), is_sharded=True)
        return len(splits), dims.shard.members, dims.replicate.rank

    assert in_process(work) == (2, tuple(range(8, 16)), 1)


def test_a_mesh_whose_rows_are_in_different_orders_gives_one_processs_weights():
    def work():
        mesh = None if is_reference() else DeviceMesh("cpu", [[0, 3], [2, 1]])
        task = seeded(Task)
        trainer = make_trainer("fsdp", {"sharding_strategy": "HYBRID_SHARD", "device_mesh": mesh})
        trainer.fit(task, DataLoader(dataset(16), 8 // world_size()))
        return weights(task)

    assert_like_one_process(4, work, init=True)

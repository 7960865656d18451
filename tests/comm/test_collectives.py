"""Each collective of each transport against torch's, on seeded random sizes and types."""

import random

import pytest
import torch
import torch.distributed as dist

from lightning_lockstep.comm import CommStats, Group
from lightning_lockstep.comm.cpu import host_link
from lightning_lockstep.comm.native import Native
from tests.support.ranks import open_world, rank, run_ranks, world_size

pytestmark = pytest.mark.all_cores
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TORCH_OPS = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
LAYOUTS = [
    ("SharedMemory", 2),
    ("SharedMemory", 3),
    ("SharedMemory", 5),
    ("Network", 2),
    ("Network", 3),
    ("Network", 5),
    ("TwoLevel", 4),
    ("TwoLevel", 6),
    ("Native", 3),
    ("Channel", 2),
    ("Channel", 5),
]


def open_group(transport):
    host_link.SEGMENT_BYTES = 2**14  # many rounds for little data
    if transport == "TwoLevel":
        address = host_link._address
        host_link._address = lambda key, peer: address(f"{key}{rank() // 2}", peer)
    world = open_world(shared_memory=transport != "Network")
    if transport == "Native":
        return Group(
            range(world.size),
            world.rank,
            Native(dist.group.WORLD, torch.device("cpu"), "gloo"),
            world.health,
            CommStats(),
        )
    group = world.channel if transport == "Channel" else world.group(torch.device("cpu"))
    assert type(group.transport).__name__ == transport
    return group


def cases():
    choices = random.Random(0)
    torch.manual_seed(rank())
    for length in [0, 1, 2, *(int(2 ** choices.uniform(1, 14)) for _ in range(25))]:
        yield length, choices.choice(FLOATS), choices.choice(list(TORCH_OPS)), choices.randrange(world_size())


def reduced_by_torch(tensor, op):
    exact = tensor.double().clone()
    dist.all_reduce(exact, TORCH_OPS[op])
    return exact / world_size() if op == "mean" else exact


def assert_rounded_from(result, exact):
    bound = 4 * world_size() * torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), exact, atol=bound, rtol=bound)


def compare_with_torch(transport):
    group, size = open_group(transport), world_size()
    reduced = []
    for length, dtype, op, source in cases():
        mine = torch.randn(length).to(dtype)
        everyones = [torch.empty_like(mine) for _ in range(size)]
        dist.all_gather(everyones, mine)

        cuts = [sorted(random.Random(length + r).choices(range(length + 1), k=size - 1)) for r in range(size)]
        pieces = [theirs.tensor_split(cut) for theirs, cut in zip(everyones, cuts, strict=True)]
        sends, wanted = list(map(len, pieces[rank()])), [of_sender[rank()] for of_sender in pieces]
        assert torch.equal(group.all_to_all(mine, sends, list(map(len, wanted))), torch.cat(wanted))

        result = mine.clone()
        group.all_reduce(result, op)
        assert_rounded_from(result, reduced_by_torch(mine, op))
        reduced.append(result.double().clone())

        gathered = torch.empty(size * length, dtype=dtype)
        group.all_gather(gathered, mine)
        assert torch.equal(gathered, torch.cat(everyones))

        whole = torch.randn(size, length).to(dtype)
        group.reduce_scatter(result, whole.clone(), op)
        assert_rounded_from(result, reduced_by_torch(whole, op)[rank()])

        group.broadcast(mine, source)
        assert torch.equal(mine, everyones[source])
    dist.barrier()
    return torch.cat(reduced)


@pytest.mark.sample(6)
@pytest.mark.parametrize(("transport", "size"), LAYOUTS)
def test_collectives_match_torch_and_give_all_ranks_the_same_bits(transport, size):
    first, *others = run_ranks(size, compare_with_torch, transport)
    assert all(torch.equal(first, other) for other in others)


def test_results_do_not_change_from_run_to_run_or_with_the_transport():
    runs = [run_ranks(3, compare_with_torch, name)[0] for name in ("SharedMemory", "SharedMemory", "Network")]
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])


@pytest.mark.parametrize(("transport", "size"), [("SharedMemory", 3), ("Network", 3), ("TwoLevel", 6)])
def test_a_sum_does_not_depend_on_its_place_in_the_buffer(transport, size):
    def work():
        group = open_group(transport)
        values = torch.randn(5000, generator=torch.Generator().manual_seed(rank()))
        few, backwards = values[:7].clone(), values.flip(0)
        for tensor in (values, few, backwards):
            group.all_reduce(tensor, "mean")
        assert torch.equal(values, backwards.flip(0))
        assert torch.equal(values[:7], few)
        dist.barrier()

    run_ranks(size, work)


@pytest.mark.parametrize(("transport", "size"), [("SharedMemory", 3), ("Network", 3), ("TwoLevel", 4)])
def test_objects_integers_and_a_half_precision_mean_near_the_limit(transport, size):
    def work():
        group = open_group(transport)
        assert group.gather_objects("x" * 9000 * rank()) == ["x" * 9000 * peer for peer in range(size)]
        counts = torch.tensor([2**60 + rank()])
        group.all_reduce(counts, "max")
        assert counts.item() == 2**60 + size - 1
        large = torch.full((3000,), 60000.0, dtype=torch.float16)
        group.all_reduce(large, "mean")
        assert large.eq(60000).all()
        dist.barrier()

    run_ranks(size, work)


def test_background_jobs_keep_their_order_among_blocking_calls():
    def work():
        group = open_group("Network")
        tensors = [torch.full((10_000 * index + 1,), float(index)) for index in range(6)]
        jobs = [group.start("all_reduce", lambda tensor=tensor: group.all_reduce(tensor)) for tensor in tensors[:5]]
        group.all_reduce(tensors[5])
        assert all(job.future.done() for job in jobs)
        assert [tensor.unique().item() for tensor in tensors] == [0, 2, 4, 6, 8, 10]
        dist.barrier()

    run_ranks(2, work)

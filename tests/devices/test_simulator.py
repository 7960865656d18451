"""The simulator itself: it refuses what a GPU refuses, finds missing waits, and finds none in torch's own code."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from lightning_lockstep import torch_compat
from tests.control.faults import wait_for_file
from tests.support import simulator
from tests.support.platforms import on
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.simulator import communicator
from tests.support.training import Net, assert_like_one_process, batches, fit, is_reference, ones, sgd

pytestmark = on("sim")


def test_placement_waits_and_autocast():
    def work():
        x = ones(4)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        for mistake, message in [
            (lambda: x + torch.ones(4), "same device"),
            (lambda: x + x.to("sim:7"), "same device"),
            (x.numpy, "convert sim"),
            (lambda: dist.all_reduce(torch.ones(1)), "No backend type associated with device type cpu"),
            (lambda: dist.all_reduce(x[::2]), "dense"),
        ]:
            with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
                mistake()
        simulator.take_host_waits()
        assert (x + torch.tensor(1.0)).sum().item() == 8
        assert simulator.take_host_waits().total() == 1
        late = x.to("cpu", non_blocking=True)
        assert late.isnan().all()
        torch.accelerator.synchronize()
        assert late.tolist() == [1] * 4
        with torch.autocast("sim", torch.bfloat16):
            assert (x[None] @ x[:, None]).dtype == torch.bfloat16

    run_ranks(2, work)


@pytest.mark.parametrize(("left_out", "hazard"), [(None, None), ("wait", "without a wait"), ("record", "freed to")])
def test_a_side_stream(left_out, hazard):
    def work():
        x, main, side = ones(4), torch.accelerator.current_stream(), torch.Stream()
        if left_out != "wait":
            side.wait_stream(main)
        with side:
            x.sum()
        if left_out != "record":
            x.record_stream(side)
        del x
        ones(4)

    [outcome] = launch(1, work, init=False)
    assert hazard in outcome.error if hazard else outcome.error is None


@pytest.fixture
def hosts_run_ahead(monkeypatch):
    monkeypatch.setattr(communicator, "PATIENCE_SECONDS", 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch splits only the groups of CUDA")
def test_the_backend_takes_nccls_branches():
    def work():
        torch.accelerator.set_device_index(device())
        dist.init_process_group("nccl", device_id=device())
        assert not isinstance(dist.group.WORLD._get_backend(device()), dist.ProcessGroupGloo)
        assert torch_compat.is_split_for_subgroups(dist.group.WORLD)
        total = ones(1)
        dist.all_reduce(total, group=dist.split_group(None, [[0, 2], [1]]))
        return total.item()

    assert run_ranks(3, work, init=False) == [2, 1, 2]


def test_a_collective_blocks_the_stream_and_not_the_host(hosts_run_ahead):
    def work():
        if rank() == 1:
            wait_for_file("ahead")
        total = ones(3)
        dist.all_reduce(total)
        result = (total * 3).add_(total)
        on_host = result.to("cpu", non_blocking=True)
        if rank() == 0:
            assert not torch.accelerator.current_stream().query()
            assert [operation for _, _, operation in torch_compat.unfinished_collectives()] == ["all_reduce"]
            os.mkdir("ahead")
        return result.tolist(), on_host.tolist(), torch_compat.unfinished_collectives()

    assert run_ranks(2, work) == [([8] * 3, [8] * 3, [])] * 2


@pytest.mark.parametrize("ending", ["shutdown", "abort"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_group_ends_only_with_the_other_ranks_of_its_node(ending, nodes):
    def work():
        if rank() == 1:
            time.sleep(0.3) if nodes == 1 else wait_for_file("ended")
            os.mkdir("came")
        getattr(dist.group.WORLD, ending)()
        has_waited = os.path.exists("came")
        os.makedirs("ended", exist_ok=True)
        wait_for_file("came")  # the store ends with rank 0
        return has_waited

    assert run_ranks(2, work, nodes=nodes)[0] == (nodes == 1)


def test_after_an_abort_the_queued_work_runs_on_data_that_was_not_reduced(hosts_run_ahead):
    def work():
        total = ones(1)
        if rank() == 0:
            dist.all_reduce(total)
        result = total * 3
        dist.group.WORLD.abort()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(total)
        return result.item()

    assert run_ranks(2, work) == [3, 3]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_hosts_that_run_ahead_train_as_one_process_does(hosts_run_ahead, kind):
    assert_like_one_process(3, fit, kind)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["ddp", "fully_shard", "offload", "hybrid"])
def test_torch_alone_trains_as_one_process_does(hosts_run_ahead, options):
    def parallel(net):
        if options == "ddp":
            return torch.nn.parallel.DistributedDataParallel(net)
        shape = (3, 2) if options == "hybrid" else (2,)
        mesh = init_device_mesh("sim", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for unit in (*net.blocks, net):
            fully_shard(unit, mesh=mesh, offload_policy=CPUOffloadPolicy() if options == "offload" else OffloadPolicy())
        return net

    def work():
        torch.manual_seed(0)
        net = Net().to(device())
        model = net if is_reference() else parallel(net)
        optimizer = sgd(net.parameters())
        for x, y, _ in batches(18):
            (model(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.to(device()).full_tensor() if isinstance(p, DTensor) else p for p in net.parameters()]

    assert_like_one_process(6 if options == "hybrid" else 2, work, init=True)

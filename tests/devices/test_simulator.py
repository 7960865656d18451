"""The simulator itself: it refuses what a GPU refuses, finds missing waits, and finds none in torch's own code."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from tests.support import simulator
from tests.support.platforms import on
from tests.support.ranks import device, launch, run_ranks
from tests.support.training import Net, assert_like_one_process, batches, is_reference, ones, sgd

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


@pytest.mark.slow
@pytest.mark.parametrize("options", ["ddp", "fully_shard", "offload", "hybrid"])
def test_torch_alone_trains_as_one_process_does(options):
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

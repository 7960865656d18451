"""What users are told about a run, and before it."""

import csv
import time
from collections import Counter

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_lockstep as lockstep
from lightning_lockstep.strategies.trainer.report import RankReport, advice
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Net, Task, fit, loader, make_fabric, make_trainer


def test_the_report_names_the_slow_rank_and_logs_its_figures():
    class Slow(Task):
        def training_step(self, batch, batch_idx):
            time.sleep(0.5 * rank())
            return self.loss(batch)

    def work():
        report = lockstep.TimeReport()
        trainer = make_trainer("ddp", callbacks=report, logger=CSVLogger("."), log_every_n_steps=1)
        trainer.fit(Slow(), loader(24))
        assert [theirs.sent["all_reduce"] for theirs in report.ranks] == [3 * 4 * 548] * 2
        if rank() == 0:
            with open(trainer.logger.experiment.metrics_file_path) as file:
                return list(csv.DictReader(file))
        return None

    first, second = launch(2, work)
    assert first.error is second.error is None, first.error
    assert "Slowest: rank 1" in first.output
    assert "Rank 1 holds the others up" in first.output
    assert [row["step"] for row in first.value] == ["1", "2", "3"]  # Lightning counts from 0, and the first is left out
    assert {"lockstep/compute_seconds", "lockstep/all_reduce_seconds", "lockstep/bytes_sent"} <= first.value[0].keys()


@pytest.mark.parametrize(
    ("seconds", "could_compress", "expected"),
    [
        ({"compute": 9, "all_reduce": 1}, True, ""),
        ({"compute": 5, "all_reduce": 5}, True, "50% of a step goes into moving tensors: try compression='bf16'"),
        ({"compute": 5, "all_gather": 5}, False, "50% of a step goes into moving tensors: try larger"),
        ({"compute": 7, "data": 3}, True, "30% of a step passes between batches"),
    ],
)
def test_advice_comes_only_where_the_numbers_support_it(seconds, could_compress, expected):
    lines = list(advice([RankReport(1, Counter(seconds), Counter(), 0)] * 2, could_compress))
    assert [line[: len(expected)] for line in lines] == [expected][: bool(expected)]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_collectives_appear_by_name_in_the_profiler(shared_memory):
    def work():
        with torch.profiler.profile() as profile:
            fit("fsdp", options={"shared_memory": shared_memory}, samples=6)
        return {event.name for event in profile.events() if event.name.startswith("lockstep::")}

    assert run_ranks(2, work)[0] >= {
        f"lockstep::{kind}" for kind in ("all_gather", "reduce_scatter", "broadcast", "agreement")
    }


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_the_estimate_agrees_with_a_run(precision):
    def build():
        net = Net()
        net.blocks[0].up.requires_grad_(False)
        return net

    def measure(mode):
        options = {"sharding_strategy": mode, "device_mesh": (2, 2) if mode == "HYBRID_SHARD" else None}
        fabric = make_fabric(*(["ddp"] if mode == "DDP" else ["fsdp", options]), precision=precision)
        net = build()
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
        stats = fabric.strategy.comm_stats
        stats.reset()
        fabric.backward(model(torch.ones(1, 4)).sum())
        optimizer.step()
        tensors = [*net.parameters(), *(p.grad for p in optimizer.state)]
        tensors += [state[moment] for state in optimizer.state.values() for moment in ("exp_avg", "exp_avg_sq")]
        held = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)
        return held, stats.bytes - stats.agreement.bytes

    with torch.device("meta"):
        estimate = lockstep.estimate(build(), 4, ranks_per_node=2, precision=precision)
    measured = run_ranks(4, lambda: {mode: measure(mode) for mode in estimate})[0]
    assert measured == {mode: (needs.state, needs.sent) for mode, needs in estimate.items()}
    assert len(str(estimate).splitlines()) == 6

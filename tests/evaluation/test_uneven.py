"""Evaluation code that relies on Lightning's padding still runs, and gets exact numbers wherever it can."""

import itertools
import re
import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric, MeanMetric

import lightning_lockstep as lockstep
from lightning_lockstep.evaluation.padding import Unpadded
from tests.support.platforms import everywhere
from tests.support.ranks import device, rank, run_ranks
from tests.support.training import Task, dataset, loader, make_trainer

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 60), st.integers(2, 5), st.integers(1, 7))
def test_ranks_have_equally_many_batches_and_none_smaller_than_lightnings(rows, ranks, size):
    counted = []
    for place in range(ranks):
        sampler = DistributedSampler(range(rows), ranks, place, shuffle=False)
        data = DataLoader(range(rows), size, sampler=sampler)
        stock = list(data.batch_sampler)
        share = Unpadded(data, sampler)
        batches = list(data.batch_sampler)
        assert len(batches) == len(stock) and max(map(len, batches)) <= size
        assert min(map(len, batches)) >= min(2, *map(len, stock))
        if share.padded_batch is not None:
            assert size < 3 or len(batches) == 1
            assert share.is_spare == (len(batches[-1]) == 1)
            batches[-1].pop()
        counted += itertools.chain(*batches)
    assert sorted(counted) == list(range(rows))


def validate(kind, task, rows, size, **arguments):
    """Returns the logged values, and our warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        [logged] = make_trainer(kind, **arguments).validate(task, DataLoader(dataset(rows), size), verbose=False)
    return logged, [str(each.message) for each in caught if "all_gather_uneven" in str(each.message)]


@everywhere
@both
def test_collected_outputs(kind):
    class Collecting(Task):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self(batch[0])
            self.outputs.append(batch[2])
            self.log("mean", batch[2].float().mean(), sync_dist=True)

        def on_validation_epoch_end(self):
            mine = torch.cat(self.outputs)
            self.exact, self.padded = lockstep.all_gather_uneven(mine), self.all_gather(mine)
            dist.all_gather(parts := [torch.empty_like(mine) for _ in range(3)], mine)
            assert torch.equal(torch.stack(parts), self.padded)

    def work():
        for rows in (1, 2, 13, 14):
            logged, said = validate(kind, task := Collecting(), rows, 4)
            assert sorted(task.exact.tolist()) == task.padded.cpu().unique().tolist() == list(range(rows))
            assert logged["mean"] == pytest.approx((rows - 1) / 2)
            assert len(said) == (rank() == 0), said

    run_ranks(3, work)


@everywhere
@both
def test_collectives_and_metrics_in_every_step(kind):
    class Outside(L.Callback):
        def on_validation_start(self, trainer, task):
            self.metric = CatMetric().to(device())

        def on_validation_batch_end(self, trainer, task, outputs, batch, batch_idx):
            self.metric.update(batch[2].float())

        def on_validation_end(self, trainer, task):
            self.rows = sorted(self.metric.compute().view(-1).tolist())

    class Gathering(Task):
        def __init__(self):
            super().__init__()
            self.metric, self.joined = MeanMetric(dist_sync_on_step=True), []

        def validation_step(self, batch, batch_idx):
            assert len(self.all_gather(self(batch[0]))) == 2
            dist.all_reduce(batch[1].sum())
            self.joined += lockstep.all_gather_uneven(batch[2]).tolist()
            self.metric(batch[2].float())
            self.log("mean", self.metric)

    def work():
        for rows, size in [(9, 4), (7, 4), (5, 1), (1, 3)]:
            logged, _ = validate(kind, task := Gathering(), rows, size, callbacks=(outside := Outside()))
            assert sorted(task.joined) == outside.rows == list(range(rows))
            assert logged["mean"] == pytest.approx((rows - 1) / 2)

    run_ranks(2, work)


def test_a_batch_of_two_keeps_its_padding_with_one_warning_and_training_goes_on():
    class Squeezing(Task):
        def validation_step(self, batch, batch_idx):
            assert len(self(batch[0])[:, :1].squeeze()) >= 2
            self.all_gather(batch[0])

    def work():
        assert validate("ddp", Squeezing(), 11, 3)[1][1:] == []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer("ddp", max_epochs=2).fit(Squeezing(), loader(12), DataLoader(dataset(7), 2))
        return sum(bool(re.search("of 7 rows does not divide.*at least 3", str(each.message))) for each in caught)

    assert run_ranks(2, work) == [1, 0]


@everywhere
def test_all_gather_uneven():
    def work():
        for dtype in (torch.float32, torch.bool, torch.bfloat16):
            parts = [torch.arange(rows * 6).view(3, rows, 2).to(dtype).transpose(0, 1) for rows in (2, 0, 5)]
            assert torch.equal(lockstep.all_gather_uneven(parts[rank()].to(device())).cpu(), torch.cat(parts))
        assert lockstep.all_gather_uneven(torch.ones(1, 2, device=device()) if rank() else torch.tensor([])).shape == (
            2,
            2,
        )
        assert len(lockstep.all_gather_uneven(torch.ones(0, 2, device=device()))) == 0
        for wrong in (torch.ones(()), torch.ones(2, 1 + rank())):
            with pytest.raises(lockstep.LockstepError, match="have a first dimension and differ in nothing else"):
                lockstep.all_gather_uneven(wrong)

    run_ranks(3, work)
    assert lockstep.all_gather_uneven(torch.ones(2)).tolist() == [1, 1]


def test_paired_loaders_and_a_reduction_of_rows_keep_lightnings_shapes():
    class Pairing(Task):
        def validation_step(self, batch, batch_idx):
            self.log("product", (batch[0][2] * batch[1][2]).float().mean(), batch_size=1)

    class Reducing(Task):
        def validation_step(self, batch, batch_idx):
            assert self.trainer.strategy.reduce(batch[2].float()).shape == batch[2].shape

    def work():
        paired = L.pytorch.utilities.CombinedLoader([DataLoader(dataset(rows), 4) for rows in (7, 8)], "min_size")
        [logged] = make_trainer("ddp").validate(Pairing(), paired, verbose=False)
        return logged["product"], len(validate("ddp", Reducing(), 7, 4)[1])

    assert run_ranks(2, work) == [(56 / 4, 1), (35 / 4, 0)]

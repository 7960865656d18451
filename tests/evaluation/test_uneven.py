"""Evaluation code that relies on Lightning's padding still runs, and gets exact numbers wherever it can."""

import io
import logging

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

import lightning_lockstep as lockstep
from tests.data.rows import notices
from tests.support.platforms import everywhere
from tests.support.ranks import device, rank, run_ranks
from tests.support.training import Task, dataset, loader, make_trainer

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def validate(kind, task, rows, size, **arguments):
    """Returns the logged values, and our notices."""
    with notices() as said:
        [logged] = make_trainer(kind, **arguments).validate(task, DataLoader(dataset(rows), size), verbose=False)
    return logged, said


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
            self.exact, self.gathered = lockstep.all_gather_uneven(mine), self.all_gather(mine)
            dist.all_gather(parts := [torch.empty_like(mine) for _ in range(3)], mine)
            dist.all_gather_into_tensor(whole := mine.new_empty(3 * len(mine)), mine)
            assert torch.cat(parts).tolist() == whole.tolist() == self.gathered.view(-1).tolist() == self.exact.tolist()

    def work():
        for rows in (1, 2, 5, 13, 14, 16):
            logged, said = validate(kind, task := Collecting(), rows, 4)
            assert sorted(task.exact.tolist()) == list(range(rows))
            assert logged["mean"] == pytest.approx((rows - 1) / 2)
            assert not said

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
            self.metric, self.joined, self.own = MeanMetric(dist_sync_on_step=True), [], []

        def validation_step(self, batch, batch_idx):
            joined = lockstep.all_gather_uneven(batch[2])
            dist.all_reduce(total := batch[2].sum())
            assert len(self.all_gather(self(batch[0])).view(-1, 2)) == len(joined) and total == joined.sum()
            self.joined += joined.tolist()
            self.own.append(batch[2])
            self.metric(batch[2].float())
            self.log("mean", self.metric)

        def on_validation_epoch_end(self):
            assert sorted(self.all_gather(torch.cat(self.own)).view(-1).tolist()) == sorted(self.joined)

    def work():
        for rows, size in [(9, 4), (7, 4), (5, 1), (1, 3)]:
            logged, _ = validate(kind, task := Gathering(), rows, size, callbacks=(outside := Outside()))
            assert sorted(task.joined) == outside.rows == list(range(rows))
            assert logged["mean"] == pytest.approx((rows - 1) / 2)

    run_ranks(2, work)


def test_batches_of_two_lose_their_padding_and_have_no_single_row():
    class Squeezing(Task):
        def validation_step(self, batch, batch_idx):
            assert len(self(batch[0])[:, :1].squeeze()) >= 2
            self.log("mean", self.all_gather(batch[2].float()).mean(), batch_size=len(batch[2]), sync_dist=True)

    def work():
        with notices() as said:
            trainer = make_trainer("ddp", max_epochs=2)
            trainer.fit(Squeezing(), loader(12), DataLoader(dataset(7), 2))
        return trainer.callback_metrics["mean"].item(), said

    assert run_ranks(2, work) == [(3, [])] * 2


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


def test_paired_loaders_that_may_need_one_size_keep_their_padding_with_a_notice():
    class Pairing(Task):
        def validation_step(self, batch, batch_idx):
            self.log("product", (batch[0][2] * batch[1][2]).float().mean(), batch_size=1, rank_zero_only=True)

    def work():
        paired = L.pytorch.utilities.CombinedLoader([DataLoader(dataset(rows), 4) for rows in (7, 8)], "min_size")
        with notices() as said:
            [logged] = make_trainer("ddp").validate(Pairing(), paired, verbose=False)
        return logged["product"], said

    assert run_ranks(2, work)[0] == (56 / 4, ["repeated_rows"])


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "call", [lambda task, x: task.trainer.strategy.reduce(x), lambda task, x: task.all_gather(x.T)]
)
def test_a_collective_that_would_need_padding_stops_the_run_unless_the_user_accepts_that(call):
    class Calling(Task):
        def validation_step(self, batch, batch_idx):
            call(self, batch[0])

    def work():
        validate("ddp", Calling(), 7, 4, options={"safeguards": lockstep.Safeguards(silence="repeated_rows")})
        with pytest.raises(lockstep.LockstepError, match=r"given tensors of the shapes .* would count rows twice"):
            validate("ddp", Calling(), 7, 4)

    run_ranks(2, work)


def test_a_sum_keeps_the_stand_in_with_a_notice_if_its_count_may_have_it():
    class Summing(Task):
        def on_validation_start(self):
            self.total, self.count = 0, 0

        def validation_step(self, batch, batch_idx):
            self.trainer.strategy.barrier()
            self.total += int(batch[2].sum()) + len(batch[2])
            self.count += counts_rows * len(batch[2])

    def work():
        _, said = validate("ddp", task := Summing(), 7, 3)
        return task.total, task.count, said

    counts_rows = False
    assert run_ranks(2, work) == [(16, 0, []), (12, 0, [])]
    counts_rows = True
    assert run_ranks(2, work) == [(16, 4, ["repeated_rows"]), (13, 4, [])]


def test_an_error_after_a_joined_gather_names_the_switch():
    class Reshaping(Task):
        def validation_step(self, batch, batch_idx):
            self.all_gather(batch[2]).view(2, -1)

    def work():
        logging.getLogger("lightning_lockstep").addHandler(logging.StreamHandler(log := io.StringIO()))
        with pytest.raises(RuntimeError, match="invalid for input") as caught:
            validate("ddp", Reshaping(), 7, 4)
        assert "exact_evaluation=False" in "".join(getattr(caught.value, "__notes__", [log.getvalue()]))

    run_ranks(2, work)

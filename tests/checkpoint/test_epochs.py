"""A resumed epoch has what its start had set, what it had summed up, and each rank's own place in the data."""

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, Sampler

from lightning_lockstep.checkpoint import CheckpointError
from tests.checkpoint.test_accumulation import Dropping, Saves, without_notice
from tests.checkpoint.test_exact import LOADERS, Noisy, SaveEverywhere, assert_identical, seed_all
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import QUIET, Task, dataset, loader, make_trainer, seeded, sgd, weights


class SumsUp(Dropping):
    """Everything that it sums up over an epoch steers the learning rate."""

    def __init__(self):
        super().__init__()
        self.outputs = {"train": []}
        self.mean = torchmetrics.MeanMetric()
        self.ends = []

    def on_train_epoch_start(self):
        self.net[0].p = 0.3 / (1 + self.current_epoch)
        self.total = 0.0
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.outputs["train"].append(loss.detach())
        self.total += loss.item()
        self.mean.update(loss.detach(), len(batch[0]))
        self.log("train", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.ends.append(self.current_epoch)
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 1 + self.summed_up() / 10

    def summed_up(self):
        total = torch.stack(self.outputs["train"]).mean() + self.total / 6
        self.outputs["train"].clear()
        return self.trainer.strategy.reduce(total).item()

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        plateaus = [
            {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": name}
            for name in ("train", "train_epoch", "mean")
        ]
        return [optimizer], plateaus

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.optimizer.param_groups[0]["lr"] /= 1 + metric.item() / 10


def _sums_up(kind, moments):
    def run(path, *callbacks):
        task = seeded(SumsUp)
        trainer = make_trainer(kind, max_epochs=3, callbacks=list(callbacks))
        trainer.fit(task, loader(), loader(12), ckpt_path=path)
        return weights(task), task.ends

    expected, _ = run(None, SaveEverywhere("."))
    with without_notice():
        run("batch 8", SaveEverywhere("again"))
        for moment in moments:
            found, ends = run(moment)
            torch.testing.assert_close(found, expected, atol=1e-6, rtol=0, msg=lambda text, m=moment: f"{m}: {text}")
            assert ends == ([2] if moment == "epoch start 12" else [1, 2]), moment


@pytest.mark.parametrize(
    ("kind", "moments"),
    [
        ("ddp", ["again/batch 10", "batch 12"]),
        pytest.param("fsdp", ["batch 12", "validation 12", "epoch end 12", "epoch start 12"], marks=pytest.mark.slow),
    ],
)
def test_an_epoch_ends_once_and_with_all_its_batches(kind, moments):
    run_ranks(2, _sums_up, kind, moments, init=False)


class NotesRestarting(L.Callback):
    def __init__(self):
        self.seen = {}

    def on_train_start(self, trainer, module):
        self.seen["start"] = trainer.fit_loop.restarting

    def on_train_batch_start(self, trainer, *arguments):
        self.seen["batch", trainer.current_epoch] = trainer.fit_loop.restarting

    def on_validation_start(self, trainer, module):
        self.seen["validation", trainer.current_epoch] = trainer.fit_loop.restarting

    def on_train_epoch_end(self, trainer, module):
        self.seen["end", trainer.current_epoch] = trainer.fit_loop.restarting


def _restarting(limits):
    def run(is_ours, path, *callbacks):
        arguments = {"max_epochs": 3, "callbacks": list(callbacks), "enable_checkpointing": path is None, **limits}
        trainer = make_trainer("ddp", **arguments) if is_ours else L.Trainer(accelerator="cpu", **QUIET | arguments)
        trainer.fit(Task(), loader(24), loader(6), ckpt_path=path)

    run(True, None, SaveEverywhere("."), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    for path in ("batch 2", "batch 4", "validation 4", "epoch end 4", "epoch=0.ckpt", "epoch start 4"):
        run(True, path, ours := NotesRestarting())
        run(False, path, stock := NotesRestarting())
        common = ours.seen.keys() & stock.seen.keys()  # Lightning leaves some hooks out
        assert {key: ours.seen[key] for key in common} == {key: stock.seen[key] for key in common}, path


@pytest.mark.sample(1)
@pytest.mark.parametrize("limits", [{}, {"max_steps": 12}])
def test_restarting_is_lightnings_in_every_hook(limits):
    run_ranks(1, _restarting, limits, init=False)


class Cycles(Noisy):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        return LOADERS[self.data]()

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def _one_cycle(data):
    def run(seed, path, *callbacks):
        seed_all(seed)
        splits = not data.startswith("own")
        trainer = make_trainer("ddp", max_epochs=2, max_steps=8, use_distributed_sampler=splits, callbacks=[*callbacks])
        trainer.fit(task := Cycles(data), ckpt_path=path)
        return weights(task)

    expected = run(0, None, SaveEverywhere("."))
    for moment in ("batch 1", "batch 4", "epoch end 4"):
        assert_identical(run(50, moment), expected, moment)


@pytest.mark.sample(1)
@pytest.mark.parametrize("data", LOADERS)
def test_a_scheduler_that_sets_the_loaders_up_before_the_loops_are_restored(data):
    run_ranks(2, _one_cycle, data, init=False)


class Rows:
    """The indices that this rank has yet to read in this pass."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or list(range(rank(), 24, world_size()))
        while self.left:
            yield self.left.pop(0)


class RowSampler(Rows, Sampler):
    def __len__(self):
        return 24 // world_size()


class RowStream(Rows, IterableDataset):
    def __iter__(self):
        return map(dataset(24).__getitem__, super().__iter__())


class SizedRowStream(RowStream):
    __len__ = RowSampler.__len__


class Data(L.LightningDataModule):
    def __init__(self, kind, keeps_position=True):
        super().__init__()
        self.kind, self.keeps_position, self.left = kind, keeps_position, []

    def train_dataloader(self):
        self.rows = self.kind()
        self.rows.left = self.left
        return DataLoader(dataset(24), 2, sampler=self.rows) if self.kind is RowSampler else DataLoader(self.rows, 2)

    def state_dict(self):
        return {"left": list(self.rows.left) if self.keeps_position else []}

    def load_state_dict(self, state):
        self.left = list(state["left"])


class Remembers(Task):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += batch[2].tolist()
        return self.loss(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = list(self.seen)
        ranks = self.all_gather(torch.tensor(rank())).reshape(-1).tolist()
        checkpoint["gathered"] = {"ranks": ranks if rank() == 0 else None}

    def on_load_checkpoint(self, checkpoint):
        self.seen = list(checkpoint["seen"])
        assert checkpoint["gathered"]["ranks"] is not None


def _read(kind, keeps_position, path, *callbacks):
    task = seeded(Remembers)
    trainer = make_trainer("ddp", max_epochs=2, use_distributed_sampler=False, callbacks=list(callbacks))
    trainer.fit(task, Data(kind, keeps_position), ckpt_path=path)
    return weights(task), task.seen


def _own_positions(kind, keeps_position, moments):
    expected = _read(kind, keeps_position, None, SaveEverywhere("."))
    with without_notice():
        _read(kind, keeps_position, "batch 2", SaveEverywhere("again"))
        for moment in moments:
            assert_identical(_read(kind, keeps_position, moment), expected, moment)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [RowStream, SizedRowStream, RowSampler])
@pytest.mark.parametrize("keeps_position", [True, False])
def test_each_rank_gets_its_own_place_in_the_data_back(kind, keeps_position):
    moments = ["again/batch 3", "batch 5", "batch 6", "batch start 4"]
    run_ranks(2, _own_positions, kind, keeps_position, moments, init=False)


def test_places_in_streams_cannot_be_dealt_out_to_another_number_of_ranks(tmp_path):
    def resume():
        with pytest.raises(CheckpointError, match="each of its 2 ranks had its own state of Data"):
            _read(RowStream, True, tmp_path / "batch 2")

    run_ranks(2, _read, RowStream, True, None, Saves(2, folder=tmp_path), init=False)
    run_ranks(1, resume, init=False)


def _sums_up_at(path, folder):
    class Steady(SumsUp):
        def on_train_epoch_start(self):
            self.net[0].p, self.total = 0.0, 0.0

        def summed_up(self):
            return 0 * super().summed_up()

    trainer = make_trainer("ddp", callbacks=Saves(2, 6, folder=folder) if folder else [])
    trainer.fit(seeded(Steady), loader(), ckpt_path=path)
    return {name: trainer.callback_metrics[name].cpu() for name in ("train_epoch", "mean")}


@pytest.mark.slow
@pytest.mark.parametrize(("size", "moment"), [(3, "batch 2"), (1, "batch 6"), (3, "batch 6"), (1, "batch 2")])
def test_an_epochs_means_are_whole_on_another_number_of_ranks(size, moment, tmp_path):
    expected, _ = run_ranks(2, _sums_up_at, None, tmp_path, init=False)
    for found in run_ranks(size, _sums_up_at, tmp_path / moment, None, init=False):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

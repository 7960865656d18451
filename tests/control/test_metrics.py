"""Evaluation counts each sample once, and logged values are matched by name."""

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import (
    Task,
    assert_like_one_process,
    batches,
    dataset,
    fit,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


class Scored(Task):
    def __init__(self):
        super().__init__()
        self.count, self.ranking = torchmetrics.SumMetric(), torchmetrics.SpearmanCorrCoef()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        output = self(batch[0])
        self.log("loss", (output - batch[1]).square().mean(), sync_dist=True)
        self.log("one", 1.0, sync_dist=True, on_step=True, on_epoch=True, batch_size=len(output))
        for reduction in ("sum", "max", "min"):
            self.log(reduction, getattr(batch[2].float(), reduction)(), sync_dist=True, reduce_fx=reduction)
        if dataloader_idx == 0:
            self.count.update(len(output))
            self.ranking.update(output[:, 0], batch[1][:, 0])
            self.log("count", self.count)

    def on_validation_epoch_end(self):
        self.log("ranking", self.ranking.compute(), sync_dist=True)
        self.ranking.reset()


@pytest.mark.sample(1)
@everywhere
@both
def test_each_sample_counts_once_even_with_fewer_samples_than_ranks(kind):
    def work():
        task, results = seeded(Scored), []
        for sizes in ([7], [2], [2, 13, 1]):
            loaders = [DataLoader(dataset(size), 2) for size in sizes]
            results.append(make_trainer(kind, inference_mode=False).validate(task, loaders, verbose=False))
        trainer = make_trainer(kind, max_epochs=2, callbacks=EarlyStopping("loss"))
        trainer.fit(task, loader(12), DataLoader(dataset(2), 1))
        return results, trainer.callback_metrics

    assert_like_one_process(3, work)


@everywhere
@both
def test_predictions_come_back_once_and_in_order(kind):
    class Predicting(Task):
        def predict_step(self, batch, batch_idx):
            return {"output": self(batch[0]), "about": (batch[2], batch[2].tolist())}

    def work():
        task = seeded(Predicting)
        return [
            lockstep.gather_predictions(make_trainer(kind).predict(task, DataLoader(dataset(n), 2))) for n in (13, 2)
        ]

    results = assert_like_one_process(3, work)
    assert [sample["about"][1] for sample in results[2][0]] == list(range(13))


@everywhere
def test_uneven_evaluation_in_fabric():
    def work():
        fabric = make_fabric("fsdp")
        model = fabric.setup(seeded(Task))
        with torch.no_grad():
            outputs = [model(torch.ones(1, 4)) for _ in range(1 + 2 * rank())]
        assert fabric.all_reduce(torch.tensor(len(outputs))).item() == fabric.world_size
        return outputs[-1]

    assert_like_one_process(3, work)


@everywhere
def test_keys_are_matched_by_name_whatever_their_order_and_whoever_logs_them():
    class Logging(Task):
        def log_in_own_order(self, place, **options):
            values = [("loss", 1.0 + rank()), ("accuracy", 100.0), (f"only{rank()}", 7.0 + rank())]
            for name, value in reversed(values) if rank() else values:
                self.log(f"{place}/{name}", value, sync_dist=True, **options)

        def training_step(self, batch, batch_idx):
            self.log_in_own_order("step", on_step=True, on_epoch=True)
            return self.loss(batch)

        def on_train_batch_end(self, *args):
            assert self.trainer.callback_metrics["step/loss"] == 1.5
            self.log_in_own_order("batch")

        def validation_step(self, batch, batch_idx):
            self.log_in_own_order("validation")

        def on_train_epoch_end(self):
            self.log_in_own_order("epoch")
            assert self.trainer.callback_metrics["epoch/loss"] == 1.5

    def work():
        trainer = make_trainer("ddp", max_epochs=2, enable_progress_bar=True)
        trainer.fit(Logging(), loader(12), loader(12))
        return {name: value.item() for name, value in trainer.callback_metrics.items()}

    expected = {"loss": 1.5, "accuracy": 100, "only0": 7, "only1": 8}
    for metrics in run_ranks(2, work):
        assert len(metrics) == 6 * len(expected)
        for name, value in metrics.items():
            assert value == expected[name.split("/")[1].split("_")[0]], name


@everywhere
def test_metrics_that_keep_a_list_entry_for_each_update():
    class Retrieving(Task):
        def __init__(self):
            super().__init__()
            self.rank_of_hit = torchmetrics.retrieval.RetrievalMRR()

        def validation_step(self, batch, batch_idx):
            self.rank_of_hit.update(self(batch[0])[:, 0], batch[2] % 4 == 0, batch[2] // 4)
            self.log("mrr", self.rank_of_hit)

    assert_like_one_process(2, lambda: make_trainer("ddp").validate(seeded(Retrieving), DataLoader(dataset(9), 2)))


@pytest.mark.parametrize("automatic", [True, False])
def test_callbacks_see_combined_values_at_the_end_of_a_batch(automatic):
    class Logging(Task):
        def training_step(self, batch, batch_idx):
            if automatic:
                return self.loss(batch)
            return self.manual_backward(self.loss(batch))

        def on_after_backward(self):
            self.log("rank", float(rank()), sync_dist=True)

        def on_train_batch_end(self, *args):
            self.seen = self.trainer.callback_metrics["rank"].item()

    def work():
        task = Logging()
        task.automatic_optimization = automatic
        make_trainer("ddp").fit(task, loader(6))
        return task.seen

    assert run_ranks(2, work) == [0.5, 0.5]


def test_one_key_with_two_reductions_is_an_error():
    class Logging(Task):
        def on_train_batch_end(self, *args):
            self.log("loss", 1.0, sync_dist=True, reduce_fx=["sum", "max"][rank()])

    assert all("'loss' with different reduce_fx" in outcome.error for outcome in launch(2, fit, "ddp", Logging))


@pytest.mark.sample(1)
@everywhere
@both
def test_evaluation_and_checkpoints_use_the_same_buffers(kind):
    class Normed(Task):
        def __init__(self):
            super().__init__()
            self.net.blocks[0].norm = nn.BatchNorm1d(8)

    def loss_of(path, key):
        plain = Normed().eval()
        plain.load_state_dict(torch.load(path)[key])
        return plain.loss(dataset()[:])

    def work():
        task, trainer = seeded(Normed), make_trainer(kind)
        trainer.fit(task, loader(), loader())
        trainer.save_checkpoint("trainer.ckpt")
        torch.testing.assert_close(trainer.callback_metrics["loss"].cpu(), loss_of("trainer.ckpt", "state_dict"))
        fabric = make_fabric(kind)
        model = fabric.setup(seeded(Normed))
        fabric.backward(model(batches()[0][0]).sum())
        with torch.no_grad():
            x, y, _ = dataset()[:]
            loss = (model.eval()(x).cpu() - y).square().mean()
        fabric.save("fabric.ckpt", {"model": model})
        torch.testing.assert_close(loss, loss_of("fabric.ckpt", "model"))
        return weights(task)

    torch.testing.assert_close(*run_ranks(2, work), atol=0, rtol=0)

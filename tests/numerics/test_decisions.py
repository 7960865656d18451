"""Schedulers, early stopping, checkpoints and assigned gradients go by the mean over the ranks."""

import lightning as L
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from tests.support.platforms import everywhere, on
from tests.support.ranks import rank, run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
    batches,
    dataset,
    fit,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def score(rows, epoch):
    """It rises on rank 0's rows. The mean falls until the fourth epoch."""
    return torch.where(rows % 2 == 0, epoch, 3.0 * abs(epoch - 3)).mean()


@on("cpu", "sim")
@pytest.mark.parametrize("where", ["training_step", "validation_step", "on_validation_epoch_end"])
def test_monitored_values_that_were_logged_without_sync_dist(where, tmp_path):
    class Scored(Task):
        def training_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx, "training_step")
            return self.loss(batch)

        def validation_step(self, batch, batch_idx, hook="validation_step"):
            self.rows = batch[2]
            if hook == where:
                self.log("score", score(self.rows, self.current_epoch))

        def on_validation_epoch_end(self):
            self.validation_step([None, None, self.rows], 0, "on_validation_epoch_end")

        def configure_optimizers(self):
            plateau = ReduceLROnPlateau(optimizer := sgd(self.parameters()), patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    def work():
        saver = L.pytorch.callbacks.ModelCheckpoint(".", monitor="score")
        callbacks = [saver, L.pytorch.callbacks.EarlyStopping("score", patience=2)]
        trainer = make_trainer("ddp", max_epochs=9, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(task := seeded(Scored), loader(6), loader(6))
        assert trainer.current_epoch == 6 and "epoch=3" in saver.best_model_path
        return weights(task), saver.best_model_score.cpu(), trainer.optimizers[0].param_groups[0]["lr"]

    assert_like_one_process(2, work)


def test_a_plateau_that_the_loop_steps_itself():
    def work():
        fabric = make_fabric("ddp")
        _, optimizer = fabric.setup(net := Net(), sgd(net.parameters()))
        plateau, rates = ReduceLROnPlateau(optimizer, patience=0), []
        for epoch in range(5):
            plateau.step(score(batches()[0][2], epoch))
            rates.append(optimizer.param_groups[0]["lr"])
        if rank() == 0:  # as under Lightning, one rank may also step it alone
            plateau.step(99)
        fabric.barrier()
        return rates

    assert assert_like_one_process(2, work, atol=1e-9)[0] == pytest.approx([0.05] * 4 + [0.005])


class Surgeon(Task):
    def __init__(self, how):
        super().__init__()
        self.automatic_optimization, self.how = False, how
        self.scale = torch.nn.Parameter(torch.tensor(1.0))  # it stays whole

    def training_step(self, batch, batch_idx):
        parameters, optimizer = list(self.parameters()), self.optimizers()
        extra = torch.autograd.grad(self.scale * self.loss([batch[0].flip(1), batch[1]]), parameters)
        if self.how == "added to a backward pass":
            self.manual_backward(self.scale * self.loss(batch))
        for parameter, gradient in zip(parameters, extra, strict=True):
            if self.how == "added to a backward pass":
                parameter.grad = parameter.grad + gradient
            elif self.how == "copied" and parameter.grad is not None:
                parameter.grad.copy_(gradient)
            else:
                parameter.grad = gradient
        self.clip_gradients(optimizer, 0.3)
        optimizer.step()
        optimizer.zero_grad(set_to_none=self.how != "copied")


@pytest.mark.sample(2)
@everywhere
@both
@pytest.mark.parametrize("how", ["assigned", "copied", "added to a backward pass"])
def test_assigned_gradients_are_averaged(kind, how):
    assert_like_one_process(2, fit, kind, lambda: Surgeon(how))


@both
def test_in_fabric_they_are_averaged_once_and_before_clipping(kind):
    def work():
        fabric = make_fabric(kind)
        model, optimizer = fabric.setup(net := seeded(Net), sgd(net.parameters()))
        for inputs, targets, _ in batches():
            gradients = torch.autograd.grad((model(inputs) - targets).square().mean(), list(net.parameters()))
            for parameter, gradient in zip(net.parameters(), gradients, strict=True):
                parameter.grad = gradient
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
        return weights(net)

    assert_like_one_process(3, work)


def test_gradients_that_are_equal_already_are_not_sent_again():
    class Halving(Task):
        def on_after_backward(self):
            for parameter in self.parameters():
                parameter.grad = parameter.grad / 2

    def sent(task):
        (trainer := make_trainer("ddp")).fit(task, DataLoader(dataset(), 3))
        return trainer.strategy.comm_stats.all_reduce.bytes

    assert run_ranks(2, lambda: sent(Halving()) - sent(Task())) == [0, 0]

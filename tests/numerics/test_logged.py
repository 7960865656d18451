"""A logged value is the whole batch's, with or without `sync_dist`."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.numerics.test_losses import BATCH, TERMS, dice_score, entropy, errors, mask, of_each_sample, on_device, rows
from tests.support import simulator
from tests.support.platforms import everywhere, on
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import Net, Task, assert_like_one_process, loader, make_trainer, seeded

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def in_place(out, labels):
    loss = entropy(out, labels)
    loss += 0.5 * out.square().mean()
    loss /= 2
    return loss


VALUES = {
    name: TERMS[name]
    for name in ("a mean", "cross-entropy", "label smoothing", "class weights", "batchmean", "a masked sum")
} | {
    "a clamped count": TERMS["a clamped count"],
    "selected rows": TERMS["selected rows"],
    "a sum over the rows": TERMS["a sum over the rows"],
    "a mean, then a sum": TERMS["a mean, then a sum"],
    "a bare sum": TERMS["a bare sum"],
    "a mean of each sample's": of_each_sample,
    "perplexity": lambda out, y: entropy(out, y).exp(),
    "as a float": lambda out, y: entropy(out, y).item(),
    "accuracy": lambda out, y: (out.argmax(-1) == y).sum() / mask(y).sum(),
    "by a Python count": lambda out, y: (out[:, 0].argmax(-1) == y[:, 0]).sum().item() / len(y),
    "a selection's sum": lambda out, y: errors(out, y)[mask(y)].sum() / mask(y).sum(),
    "Dice": lambda out, y: 1 - 2 * (out[..., 0].sigmoid() * (y > 0)).sum() / (out.sigmoid().sum() + (y > 0).sum()),
    "Dice of each sample": lambda out, y: dice_score(out, y, (1, 2)),
    "the largest": lambda out, y: out.max(),
    "in place": in_place,
    "a sum times the ranks": lambda out, y: out.square().sum() * world_size() / 100,
    "divided first": TERMS["divided first"],
    "a factor over the rows": TERMS["a factor over the rows"],
}


class Reporter(Task):
    def __init__(self, values=VALUES):
        super().__init__(Net(1))
        self.values = values
        self.curve = []

    def validation_step(self, batch, batch_idx):
        out = self(batch[0])
        for name, value in self.values.items():
            self.log(name, value(out, batch[1]), on_step=self.training, on_epoch=True)
        self.log("weights", self.net.head.weight.abs().sum())
        self.log("positive weights", (self.net.head.weight > 0).sum().float())
        return out

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := entropy(self.validation_step(batch, batch_idx), batch[1]), on_epoch=True)
        return loss

    def on_train_batch_end(self, *args):
        self.curve.append(metrics_of(self.trainer))


def metrics_of(trainer):
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def tokens(count):
    return DataLoader(rows(count), BATCH // world_size())


@pytest.mark.sample(1)
@everywhere
@both
@pytest.mark.parametrize("size", [2, 3])
def test_formulas_in_evaluation_and_in_training(kind, size):
    def work():
        trainer = make_trainer(kind)
        [scores] = trainer.validate(task := seeded(Reporter), tokens(2 * BATCH + 7), verbose=False)
        trainer.fit(task, tokens(5 * BATCH + 7))
        return scores, task.curve, metrics_of(trainer)

    assert_like_one_process(size, work, atol=2e-5)


@on("cpu", "sim")
def test_a_logged_cross_entropy_is_exact_after_the_recording_has_ended():
    modes = []

    class Watching(Reporter):
        def training_step(self, batch, batch_idx):
            modes.append(torch.overrides.has_torch_function([batch[0]]))
            return super().training_step(batch, batch_idx)

    def work():
        (trainer := make_trainer("ddp")).fit(task := seeded(Watching, {}), tokens(6 * BATCH))
        assert modes == [world_size() > 1] * 3 + [False] * 3
        return task.curve, metrics_of(trainer)

    assert_like_one_process(2, work)


@on("sim")
def test_recorded_steps_do_not_wait_for_the_device():
    waits = []

    def watch(out, labels):
        waits.append(simulator.take_host_waits())
        return entropy(out, labels).exp()

    def work():
        task = Reporter({"perplexity": watch, "accuracy": VALUES["accuracy"]})
        task.on_train_batch_end = lambda *args: None  # it reads the values
        make_trainer("ddp").fit(task, on_device())
        return waits[-2:]

    assert run_ranks(2, work) == [[{}, {}]] * 2


@both
def test_a_checkpoints_name_has_the_same_scores_on_all_ranks(kind):
    class Scoring(Task):
        def validation_step(self, batch, batch_idx):
            self.log("val", self.loss(batch), sync_dist=True)
            self.log("rows", batch[2].float().mean())
            self.seen = batch[2].float()

        def on_train_epoch_end(self):
            self.log("late", self.seen.mean())

    def work():
        saver = L.pytorch.callbacks.ModelCheckpoint(".", "{val:.2f}-{rows}-{late}", "val", save_on_train_epoch_end=True)
        trainer = make_trainer(kind, callbacks=saver, enable_checkpointing=True, enable_model_summary=False)
        trainer.fit(task := seeded(Scoring), loader(12), loader(5))
        assert "-rows=2.0-late=2.0" in saver.best_model_path
        return trainer.validate(task, loader(5), ckpt_path="best", verbose=False)

    assert_like_one_process(2, work)


def test_one_rank_may_log_alone_and_rank_zero_only_stays_its_own():
    class Lonely(Task):
        def training_step(self, batch, batch_idx):
            self.log("own", float(rank() + 1), rank_zero_only=True)
            if rank() == 0:
                self.log("in a step", 5.0)
            return self.loss(batch)

        def on_train_epoch_end(self):
            if rank() == 0:
                self.log("in a hook", 7.0)
            dist.barrier()

    def work():
        (trainer := make_trainer("ddp")).fit(Lonely(), loader())
        return metrics_of(trainer)

    assert run_ranks(2, work) == [{"own": own, "in a step": 5.0, "in a hook": 7.0} for own in (1.0, 2.0)]


def test_the_learning_rate_finder_sees_the_whole_batchs_loss():
    class Tuned(Reporter):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def work():
        tuner = L.pytorch.tuner.Tuner(make_trainer("ddp"))
        found = tuner.lr_find(task := seeded(Tuned, {}), tokens(20 * BATCH), min_lr=1e-4, max_lr=0.3, num_training=16)
        return torch.tensor(found.results["loss"]), task.lr

    assert_like_one_process(2, work)


def test_an_encoder_keeps_its_fast_path_while_it_is_recorded():
    class Encoding(Task):
        def __init__(self):
            super().__init__(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1))

        def validation_step(self, batch, batch_idx):
            padding = (torch.arange(batch[0].size(1)) >= 4).expand(len(batch[0]), -1)
            self.log("score", self.net(batch[0], src_key_padding_mask=padding).square().mean())

    assert_like_one_process(2, lambda: make_trainer("ddp").validate(seeded(Encoding), tokens(BATCH), verbose=False))


def test_compiled_code_runs_while_it_is_recorded():
    def work():
        task = seeded(Reporter, {"cross-entropy": entropy})
        task.net = torch.compile(task.net, backend="eager", fullgraph=True)
        trainer = make_trainer("ddp")
        trainer.fit(task, tokens(4 * BATCH), tokens(2 * BATCH))
        return metrics_of(trainer)["loss_epoch"], trainer.validate(task, tokens(2 * BATCH), verbose=False)

    assert_like_one_process(2, work, limit=200)

"""Four ranks as two pairs. The ranks of a pair get the same batches, and split the blocks' layers.

Whatever asks for the world's rank or size in place of a role then counts samples twice, or splits them in four.
"""

import warnings

import lightning as L
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics import CatMetric, SumMetric

import lightning_lockstep as lockstep
from tests.support.platforms import everywhere, on
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import (
    QUIET,
    Task,
    assert_like_one_process,
    dataset,
    is_reference,
    placement,
    seeded,
    strategy_for,
    weights,
)

PAIRS = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"up": "colwise", "down": "rowwise"}}


def in_pairs(front_end=lockstep, **options):
    return strategy_for("fsdp", front_end, **options, **(PAIRS if world_size() == 4 else {}))


def trainer_for(options=None, **arguments):
    arguments = placement(L.pytorch, **{"max_epochs": 1, **QUIET, **arguments})
    return L.Trainer(strategy=in_pairs(**options or {}), **arguments)


def loader(samples, **options):
    return DataLoader(dataset(samples), batch_size=8 if is_reference() else 4, **options)


def shuffled(samples):
    return loader(samples, shuffle=True, generator=torch.Generator().manual_seed(2))


def token_loss(model, batch):
    """The pairs have unequal numbers of targets."""
    inputs, targets, indices = batch
    return F.cross_entropy(model(inputs), (targets[:, 0] > 0).long().masked_fill(indices % 3 == 1, -100))


class Counting(Task):
    def __init__(self):
        super().__init__()
        self.total, self.seen = SumMetric(), CatMetric()
        self.logged, self.rows = [], []

    def training_step(self, batch, batch_idx):
        self.log("samples", float(len(batch[2])), reduce_fx="sum", sync_dist=True)
        self.log("loss", loss := token_loss(self, batch), sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.logged.append({name: self.trainer.callback_metrics[name].item() for name in ("samples", "loss")})
        self.logged.append(self.all_gather(batch[2]).flatten().sort().values.tolist())
        self.logged.append(self.trainer.strategy.reduce(batch[2].sum(), reduce_op="sum").item())

    def test_step(self, batch, batch_idx):
        self.log("error", self.loss(batch), sync_dist=True, batch_size=len(batch[2]))
        self.log("total", self.total)
        self.total.update(batch[2])
        self.seen.update(batch[2])
        self.rows.append(batch[2])

    def on_test_epoch_end(self):
        self.logged.append(self.seen.compute().sort().values.tolist())
        self.logged.append(lockstep.all_gather_uneven(torch.cat(self.rows)).sort().values.tolist())


@everywhere
@pytest.mark.parametrize("options", [{}, {"sharding_strategy": "NO_SHARD"}], ids=str)
def test_training_evaluation_and_prediction_give_one_processs_result(options):
    def work():
        warnings.filterwarnings("error", message=".*(numbers will differ|DIFFERENT MODELS)")
        task = seeded(Counting)
        trainer = trainer_for(options, max_epochs=2, gradient_clip_val=0.3)
        trainer.fit(task, shuffled(32))
        scores = trainer.test(task, loader(15), verbose=False)
        predictions = torch.stack(lockstep.gather_predictions(trainer.predict(task, loader(11))))
        return weights(task), task.logged, scores, predictions

    assert_like_one_process(4, work)


@pytest.mark.sample(1)
@everywhere
def test_fabric_weighs_accumulated_batches_and_resumes():
    def start():
        fabric = L.Fabric(strategy=in_pairs(lockstep.fabric), **placement(L.fabric))
        fabric.launch()
        task = seeded(Task)
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        return fabric, {"model": model, "optimizer": optimizer, "loader": fabric.setup_dataloaders(shuffled(48))}

    def train(fabric, state, stop_at=None):
        for number, batch in enumerate(state["loader"], 1):
            loss = token_loss(state["model"], batch)
            count = (batch[2] % 3 != 1).sum()
            if is_reference():  # a sum, which the step divides by the count of both batches
                state["count"] = state.get("count", 0) + count
            fabric.backward(loss * count if is_reference() else lockstep.weighted(loss, count))
            if number % 2 == 0:
                if is_reference():
                    torch._foreach_div_([p.grad for p in state["model"].parameters()], state.pop("count"))
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            if number == stop_at:
                return fabric.save("middle.ckpt", state)
        return weights(state["model"].module)

    def work():
        if is_reference():
            return train(*start())
        train(*start(), stop_at=2)
        fabric, state = start()
        fabric.load("middle.ckpt", state)
        return train(fabric, state)

    assert_like_one_process(4, work)


class Noisy(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4), torch.ones(2), index


class Dropping(Task):
    def __init__(self):
        super().__init__()
        self.drawn = []

    def loss(self, batch):
        noise = torch.rand(1, device=self.device)
        self.drawn.append((batch[0].sum().item(), noise.item()))
        return super().loss((batch[0] * noise, *batch[1:]))


@pytest.mark.sample(1)
@on("cpu", "sim", "cuda")
def test_a_pair_draws_the_same_random_numbers_and_the_other_pair_others():
    def work():
        drawn = []
        for seed, options in [(rank(), {}), (0, {"seed_per_rank": True})]:
            L.seed_everything(seed, workers=True, verbose=False)
            trainer_for(options).fit(task := Dropping(), DataLoader(Noisy(), 4, num_workers=1))
            drawn += [value for pair in task.drawn for value in pair]
        return drawn

    first, its_twin, second, other_twin = run_ranks(4, work, init=False)
    assert first == its_twin and second == other_twin
    assert len(first) == 8 and set(first).isdisjoint(second)


@on("cpu", "native")
def test_drift_within_a_pair_is_found():
    class Drifting(Task):
        def on_train_batch_end(self, *args):
            if rank() == 3:
                weight = self.net.blocks[0].norm.weight.detach()
                weight.to_local().neg_()

    def work():
        trainer = trainer_for({"safeguards": lockstep.Safeguards(raise_on_drift=True)})
        with pytest.raises(lockstep.LockstepError, match=r"norm.weight differs between ranks 2 and 3"):
            trainer.fit(Drifting(), loader(32))

    run_ranks(4, work, init=False)


@pytest.mark.sample(1)
@on("cpu", "native")
def test_a_run_resumes_with_pairs_and_without(tmp_path):
    """The ranks' random states and places in the data go by their batches, so two plain ranks can take them over."""

    def fit(path=None, **arguments):
        warnings.filterwarnings("error", message=".*new random numbers")
        torch.manual_seed(rank() if path is None else 50 + rank())
        task, trainer = Dropping(), trainer_for(max_epochs=2, **arguments)
        trainer.fit(task, loader(24, shuffle=True), ckpt_path=path)
        return weights(task)

    def in_one_go_and_resumed():
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        return fit(callbacks=saver, enable_checkpointing=True), fit(tmp_path / "step=2.ckpt")

    expected, resumed = run_ranks(4, in_one_go_and_resumed, init=False)[0]
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    torch.testing.assert_close(run_ranks(2, fit, tmp_path / "step=2.ckpt", init=False)[0], expected)

"""Ranks that share a batch count as one, in all that surrounds a step."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.layers.models import (
    SavingAtBatch,
    Tuner,
    assert_same_updates,
    assert_trains_like_one_process,
    initial,
    language_model,
    loader,
    samples,
    updates,
)
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer

LAYERS = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"mlp.0": "colwise", "mlp.2": "rowwise"}}
TOKENS = {"context_parallel_size": 2}
shared = pytest.mark.parametrize("options", [LAYERS, TOKENS], ids=["layers", "tokens"])


class Contrasting(Tuner):
    def training_step(self, batch):
        features = self.model(batch["input_ids"]).mean(1)
        everyones = self.all_gather(features, sync_grads=True).reshape(-1, features.shape[-1])
        return (features @ everyones.T).logsumexp(-1).mean()


@pytest.mark.sample(2)
@on("cpu", "native")
@shared
@pytest.mark.parametrize("size", [2, 4])
def test_gradients_flow_back_through_all_gather(platform, options, size):
    if platform.name == "native" and torch.__version__ < "2.13":
        pytest.skip("torch differentiates all_gather by an all-to-all, which its gloo lacks")

    def work():
        model = language_model("gpt")
        before = initial(model)
        make_trainer("fsdp", options).fit(Contrasting(model), loader(samples(), options))
        return {"": updates(model, before)}

    assert_trains_like_one_process(size, work)


class Predicting(Tuner):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.model(batch["input_ids"]).sum((1, 2))


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.by_batch = []

    def write_on_batch_end(self, trainer, task, prediction, indices, batch, batch_index, loader_index):
        self.by_batch += [(loader_index, index) for index in indices]

    def write_on_epoch_end(self, trainer, task, predictions, indices):
        self.rows = [len(predictions), [sum(map(len, batches)) for batches in indices]]
        self.everyones = trainer.strategy.broadcast(self.rows)  # every rank is here


@pytest.mark.sample(2)
@everywhere
@shared
@pytest.mark.parametrize("counts", [[5], [3, 4]], ids=str)
def test_a_prediction_writer_gets_each_sample_once(options, counts):
    def work():
        loaders = [DataLoader(samples(count=count), 2) for count in counts]
        make_trainer("fsdp", options, callbacks=(writer := Writer())).predict(
            Predicting(language_model("gpt")), loaders
        )
        return writer.by_batch, *writer.rows

    by_batch, lengths, rows = zip(*run_ranks(4, work, init=False), strict=True)
    expected = [(each, index) for each, count in enumerate(counts) for index in range(count)]
    assert sorted(itertools.chain(*by_batch)) == expected
    assert [sum(column) for column in zip(*rows, strict=True)] == counts
    assert lengths == ((2, 0, 1, 0) if len(counts) == 1 else (2, 2, 2, 2))


@pytest.mark.sample(2)
@pytest.mark.parametrize(("saver", "loader_options"), [(LAYERS, {}), ({}, LAYERS), (TOKENS, {})], ids=range(3))
def test_later_epochs_keep_their_order_when_the_number_of_batches_a_step_changes(saver, loader_options, tmp_path):
    """The loader has a generator of its own, and its samples do not divide between the ranks."""

    def train(options, path=None, **arguments):
        model = language_model("gpt")
        before = initial(model)
        trainer = make_trainer("fsdp", options, max_epochs=2, **arguments)
        trainer.fit(Tuner(model), loader(samples(count=7), options), ckpt_path=path)
        return updates(model, before)

    expected = oracle(lambda: train({}))
    run_ranks(2, lambda: train(saver, callbacks=SavingAtBatch(tmp_path / "a", 0)), init=False)
    assert_same_updates(run_ranks(2, train, loader_options, tmp_path / "a", init=False)[0], expected)


def test_the_residuals_of_compression_keep_their_sum_when_layers_are_split_another_way(tmp_path):
    def train(options, source, target):
        options = options | {"sharding_strategy": "NO_SHARD", "compression": lockstep.PowerSGD(1, warmup_steps=1)}
        trainer = make_trainer("fsdp", options)
        trainer.fit(Tuner(language_model("gpt")), loader(samples(), options), ckpt_path=source)
        trainer.save_checkpoint(target)

    def stacks(path):
        return lockstep.load_checkpoint(path)["lockstep_residuals"]["state_dict"]

    run_ranks(4, train, LAYERS, None, tmp_path / "a", init=False)
    run_ranks(4, train, {}, tmp_path / "a", tmp_path / "b", init=False)
    run_ranks(4, train, LAYERS, tmp_path / "b", tmp_path / "c", init=False)
    first, second, third = (stacks(tmp_path / name) for name in "abc")
    assert [{len(stack) for stack in each.values()} for each in (first, second, third)] == [{2}, {4}, {2}]
    for name, stack in first.items():
        assert stack.any()
        torch.testing.assert_close(second[name].sum(0), stack.sum(0), atol=1e-7, rtol=1e-5)
        torch.testing.assert_close(third[name].sum(0), stack.sum(0), atol=1e-7, rtol=1e-5)

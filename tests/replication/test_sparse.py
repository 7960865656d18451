"""Sparse gradients, of tables that only some ranks look anything up in."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_lockstep as lockstep
from tests.support.platforms import on_cpu_and_native
from tests.support.ranks import run_ranks
from tests.support.training import (
    GLOBAL_BATCH,
    QUIET,
    Task,
    assert_like_one_process,
    fabric_fit,
    fit,
    is_reference,
    loader,
    make_fabric,
    placement,
    seeded,
    weights,
)

# For each step, the places in the global batch that use the table. A rank gets every second or third place.
USERS = [[1], [0, 1, 2], [], [0], [5], [2, 4]]


@pytest.fixture(autouse=True)
def no_sparse_all_reduce(monkeypatch):
    """The backend refuses one, as nccl does."""
    all_reduce = dist.all_reduce

    def dense_only(tensor, *args, **kwargs):
        assert not tensor.is_sparse, "NCCL does not support all_reduce with sparse tensors"
        return all_reduce(tensor, *args, **kwargs)

    monkeypatch.setattr(dist, "all_reduce", dense_only)


class Lookup(Task):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(36, 2, sparse=True)
        self.bag = nn.EmbeddingBag(36, 2, sparse=True)

    def look_up(self, rows):
        return self.table(rows).square().sum() + self.bag(rows[:, None]).sin().sum()

    def loss(self, batch):
        rows = [row for row in batch[2].tolist() if row % GLOBAL_BATCH in USERS[row // GLOBAL_BATCH]]
        loss = super().loss(batch)
        return loss + self.look_up(torch.tensor(rows)) / len(batch[2]) if rows else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)  # zeros in place of None would show


@on_cpu_and_native
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [2, 3])
def test_a_table_that_some_ranks_skip(kind, size):
    def work():
        return (
            fit(kind, Lookup),
            fit(kind, Lookup, accumulate_grad_batches=4),
            fabric_fit(kind, Lookup, accumulate=2),
        )

    assert_like_one_process(size, work)


class Unfrozen(Lookup):
    """Under DDP the table is in no bucket, because it is frozen at set-up."""

    def __init__(self):
        super().__init__()
        self.table.requires_grad_(False)

    def on_train_start(self):
        self.table.requires_grad_(True)


class AlsoDense(Lookup):
    """Some samples use the table as a matrix, which makes the gradient dense on their rank."""

    def look_up(self, rows):
        loss = super().look_up(rows)
        return loss + self.table.weight.cos().sum() * (rows % 2 == 0).sum() if (rows % 2 == 0).any() else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@on_cpu_and_native
@pytest.mark.sample(2)
@pytest.mark.parametrize(("kind", "build"), [("ddp", Unfrozen), ("fsdp", Unfrozen), ("fsdp", AlsoDense)])
def test_a_table_outside_the_buckets(kind, build):
    assert_like_one_process(2, fit, kind, build)


class OnlyTables(Lookup):
    """SparseAdam moves each row that has an entry, so an entry of zeros would show."""

    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)

    def loss(self, batch):
        return self.look_up(batch[2] % 20) / len(batch[2])

    def configure_optimizers(self):
        return torch.optim.SparseAdam([self.table.weight, self.bag.weight], lr=0.1)


@on_cpu_and_native
@pytest.mark.sample(2)
@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": False}, {"compression": "fp16"}], ids=str)
def test_sparse_adam_moves_only_the_rows_that_were_looked_up(options):
    assert_like_one_process(3, fit, "ddp", OnlyTables, options)


@on_cpu_and_native
def test_a_gradient_that_is_averaged_again_and_again_does_not_multiply_its_entries():
    def work():
        fabric = make_fabric("ddp")
        table = fabric.setup(nn.Embedding(10, 2, sparse=True))
        for _ in range(12):
            fabric.backward(table(torch.tensor([3, 3, 4])).mean())
        assert table.weight.grad._nnz() <= 10
        return table.weight.grad.to_dense()[2:5, 0].tolist()

    assert run_ranks(2, work, init=False) == [pytest.approx([0, 4, 2])] * 2


class AlwaysLooksUp(Lookup):
    def loss(self, batch):
        return Task.loss(self, batch) + self.look_up(batch[2]) / len(batch[2])


@on_cpu_and_native
@pytest.mark.parametrize("options", [{}, {"compression": "fp16"}], ids=str)
def test_a_static_graph_whose_first_pass_has_several_buckets(options):
    options = options | {"static_graph": True}
    assert_like_one_process(2, fit, "ddp", AlwaysLooksUp, options, atol=1e-3 if "compression" in options else 1e-5)


def test_a_subclasss_own_wrapper_under_compression():
    class OwnWrapper(lockstep.DDPStrategy):
        def _setup_model(self, model):
            return nn.parallel.DistributedDataParallel(model, static_graph=True)

    def work():
        task = seeded(AlwaysLooksUp)
        strategy = "auto" if is_reference() else OwnWrapper(compression="fp16")
        L.Trainer(strategy=strategy, **placement(L.pytorch, max_epochs=1, **QUIET)).fit(task, loader())
        return weights(task)

    assert_like_one_process(2, work, atol=1e-3)

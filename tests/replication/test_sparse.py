"""Sparse gradients, of tables that only some ranks look anything up in."""

import pytest
import torch
from torch import nn

from tests.support.platforms import on_cpu_and_native
from tests.support.training import GLOBAL_BATCH, Task, assert_like_one_process, fabric_fit, fit

# For each step, the places in the global batch that use the table. A rank gets every second or third place.
USERS = [[1], [0, 1, 2], [], [0], [5], [2, 4]]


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

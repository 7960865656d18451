"""Reading ahead changes nothing that a loader gives afterwards."""

import queue

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_lockstep.planner import first_batch
from lightning_lockstep.planner.first_batch import largest_of_first_batches
from tests.support.ranks import in_process


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows()


def shuffled_in_place():
    order, generator = np.arange(12), np.random.default_rng(0)
    return DataLoader(Rows(lambda: generator.shuffle(order) or iter(order)), 2)


def noisy_collation():
    generator = torch.Generator().manual_seed(0)
    return DataLoader(range(12), 2, collate_fn=lambda rows: torch.tensor(rows) + torch.rand(2, generator=generator))


def running_generator():
    rows = (row for row in range(12))
    return DataLoader(Rows(lambda: rows), 2)


def started_workers():
    generator = np.random.default_rng(0)
    rows = Rows(lambda: iter(get_worker_info().id + generator.random(6)))
    loader = DataLoader(rows, 2, num_workers=2, persistent_workers=True)
    list(loader)
    return loader


@pytest.mark.parametrize("build", [shuffled_in_place, noisy_collation, running_generator, started_workers])
def test_the_loader_gives_what_an_untouched_one_gives(build):
    def main():
        assert largest_of_first_batches(loader := build()).shape == (2,)
        assert torch.equal(torch.cat(list(loader)), torch.cat(list(build())))

    in_process(main)


def test_it_takes_the_largest_of_four():
    assert in_process(lambda: len(largest_of_first_batches(torch.ones(n) for n in (1, 5, 2, 3, 9)))) == 5


def test_an_open_file_keeps_its_place(tmp_path):
    def main():
        (tmp_path / "rows").write_text("1\n2\n3\n")
        with (tmp_path / "rows").open() as file:
            loader = DataLoader(Rows(lambda: map(int, file)), 3)
            with pytest.raises(RuntimeError, match="in a process of its own it fails"):
                largest_of_first_batches(loader)
            return next(iter(loader)).tolist()

    assert in_process(main) == [1, 2, 3]


def test_a_loader_that_waits_for_a_thread_is_given_up():
    def main():
        first_batch._PATIENCE_SECONDS = 0.2
        with pytest.raises(RuntimeError, match="no batch"):
            largest_of_first_batches(iter(queue.Queue().get, None))

    in_process(main)

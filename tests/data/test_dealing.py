"""A loader without a sampler is dealt out if all ranks get the same batches from it."""

import copy
import pickle
import random
from itertools import chain
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.rows import (
    LOOPS,
    Counting,
    assert_one_processs_batches,
    fabric_trains,
    notices,
    together,
    trainer_trains,
)
from tests.support.platforms import everywhere
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    dataset,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


class Rows(data.IterableDataset):
    """It divides its rows among its workers, and knows nothing of ranks."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        worker, rows = data.get_worker_info(), dataset(64)
        mine = self.numbers if worker is None else self.numbers[worker.id :: worker.num_workers]
        return (rows[number] for number in mine)


class Sized(Rows):
    def __len__(self):
        return len(self.numbers)


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def stream(rows, kind=DataLoader, **options):
    return kind(rows, 6 // world_size(), **options)


STREAMS = {
    "plain": lambda: stream(Rows(range(13))),
    "one row": lambda: stream(Rows(range(1))),
    "with a length": lambda: stream(Sized(range(17))),
    "drop_last": lambda: stream(Sized(range(17)), drop_last=True),
    "that cannot begin again": lambda: stream(Rows(iter(range(16)))),
    "workers": lambda: stream(Rows(range(27)), num_workers=2, persistent_workers=True),
    "torchdata": lambda: stream(Rows(range(13)), StatefulDataLoader),
    "that splits itself": lambda: stream(Rows(range(rank(), 12, world_size()))),
    "that splits itself and cannot begin again": lambda: stream(Rows(iter(range(rank(), 12, world_size())))),
}


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("loop", LOOPS)
@both
@pytest.mark.parametrize("size", [2, 3])
def test_each_step_has_one_processs_rows(loop, kind, size):
    assert_one_processs_batches(size, loop, kind, STREAMS)


def whole_batches(numbers):
    return list(stream(Rows(numbers)))


def of_nodes(sampler):
    rows = dataset(len(sampler))
    batches = nodes.Batcher(nodes.SamplerWrapper(sampler), 6 // world_size(), drop_last=False)
    return nodes.Loader(nodes.Mapper(batches, lambda numbers: default_collate([rows[each] for each in numbers])))


def test_other_loaders_are_dealt_out_or_split_themselves():
    loaders = {
        "batches": lambda: Batches(whole_batches(range(13))),
        "generator": lambda: (batch for batch in whole_batches(range(13))),
        "nodes": lambda: of_nodes(range(13)),
        "own batches": lambda: Batches(whole_batches(range(rank(), 12, world_size()))),
        "own iterator": lambda: iter(whole_batches(range(rank(), 12, world_size()))),
        "own batches that end early": lambda: Batches(whole_batches(range(rank(), 13, world_size()))),
    }
    assert_one_processs_batches(2, trainer_trains, "ddp", loaders)


@pytest.mark.sample(1)
@everywhere
@both
def test_the_weights_are_one_processs(kind):
    def work():
        trained = []
        for numbers in (range(13), range(17), range(rank(), 13, world_size())):
            make_trainer(kind, max_epochs=2).fit(task := seeded(Task), stream(Rows(numbers)))
            trained.append(weights(task))
        return trained

    assert_like_one_process(3, work)


class Shuffling(Rows):
    def __iter__(self):
        rows, left = dataset(64), list(self.numbers)
        while left:
            yield rows[left.pop(random.randrange(len(left)))]


class SizedShuffling(Shuffling, Sized):
    pass


@pytest.mark.parametrize("loop", [trainer_trains, pytest.param(fabric_trains, marks=pytest.mark.slow)])
def test_a_stream_that_shuffles_in_seeded_workers_is_dealt_out(loop):
    def shuffling(kind, **options):
        L.seed_everything(0, workers=True, verbose=False)
        return stream(kind(range(15)), num_workers=1, **options)

    loaders = {
        "plain": lambda: shuffling(Shuffling),
        "persistent": lambda: shuffling(Shuffling, persistent_workers=True),
        "with a length": lambda: shuffling(SizedShuffling),
    }
    assert_one_processs_batches(2, loop, "ddp", loaders)


def test_an_unseeded_stream_gets_a_notice_only_without_any_sign_of_a_split():
    class Calling(data.IterableDataset):
        def __init__(self, numbers):
            self.numbers = numbers

        def __iter__(self):
            return iter(Shuffling(self.numbers()))

    class AsksInAMethod(Shuffling):
        def __iter__(self):
            return iter(Shuffling(self.mine()))

        def mine(self):
            return self.numbers[torch.distributed.get_rank() :: 2]

    class OfFiles(Shuffling):
        def __init__(self, files):
            self.files = files

        def __iter__(self):
            return iter(Shuffling([int(file.parent.name) for file in self.files]))

    def said_of(rows):
        with notices() as said:
            trainer_trains("ddp", lambda: random.seed(rank()) or stream(rows), max_epochs=1)
        return said

    def work():
        mine = range(rank(), 12, 2)
        splitting = [
            Shuffling(list(mine)),
            Calling(lambda: mine),
            AsksInAMethod(range(12)),
            OfFiles([Path(str(number), "rows") for number in mine]),
        ]
        return said_of(Shuffling(range(12))), [said_of(rows) for rows in splitting]

    assert run_ranks(2, work)[0] == (["unsplit_loader"], [[]] * 4)


def test_a_stream_shuffles_alike_on_all_ranks_whatever_their_steps_draw():
    class Drawing(Counting):
        def on_train_batch_end(self, *args):
            random.sample(range(9), rank())

    def work():
        L.seed_everything(0, verbose=False)
        make_trainer("ddp", max_epochs=2).fit(task := Drawing(), stream(Shuffling(range(30))))
        return dict(task.steps)

    steps = list(together(run_ranks(2, work)).values())
    assert sorted(chain(*steps[:5])) == sorted(chain(*steps[5:])) == list(range(30)) and steps[:5] != steps[5:]


def test_what_is_not_dealt_out_and_who_hears_of_it():
    def train(batches, **arguments):
        with notices() as said:
            steps = trainer_trains("ddp", lambda: batches, max_epochs=1, **arguments)
        return len(steps), said

    def work():
        return [
            train(stream(Rows([0] * 36))),
            train(of_nodes(data.RandomSampler(range(12)))),
            train(
                nodes.Loader(
                    nodes.Mapper(
                        nodes.SamplerWrapper(data.DistributedSampler(range(12))), lambda i: dataset()[i : i + 1]
                    )
                )
            ),
            train(loader(12), use_distributed_sampler=False),
        ]

    assert run_ranks(2, work)[0] == [(12, []), (4, ["unsplit_loader"]), (6, []), (4, ["same_batches"])]


def test_a_dealt_loader_passes_for_the_users_own():
    class Looking(Task):
        def on_train_start(self):
            given = self.trainer.train_dataloader
            assert isinstance(given, DataLoader) and given.batch_size == 3 and type(given.dataset) is Sized
            assert len(given) == self.trainer.estimated_stepping_batches * 2 == 4
            assert b"lockstep" not in pickle.dumps(given) and type(copy.deepcopy(given)) is DataLoader

    def work():
        make_trainer("ddp", limit_train_batches=0.5).fit(Looking(), stream(Sized(range(24))))
        assert len(make_fabric("ddp").setup_dataloaders(stream(Sized(range(24))))) == 4

    run_ranks(2, work)

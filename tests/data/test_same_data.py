"""Ranks that split a data set have the same one."""

import itertools
import random

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import lightning_lockstep as lockstep
from tests.data.rows import Counting
from tests.support.ranks import launch, rank, run_ranks, world_size
from tests.support.training import Task, assert_like_one_process, dataset, make_fabric, make_trainer, seeded, weights


class Wrapper(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def rows_of(batches):
    return [number for batch in batches for number in batch[2].tolist()]


def test_rank_0s_split_holds_for_all():
    def split(seed):
        return data.random_split(dataset(40), [24, 8, 8], torch.Generator().manual_seed(seed))

    def work():
        fabric, seen = make_fabric("ddp"), []
        for wrap in (
            Wrapper,
            lambda part: data.ConcatDataset([part]),
            lambda part: data.Subset(part, range(len(part))),
        ):
            first, second, third = map(wrap, split(rank()))
            loaders = DataLoader(first, 3, shuffle=True), DataLoader(second, 3)
            loaders += (DataLoader(third, 3, sampler=data.DistributedSampler(third)),)
            seen += map(rows_of, fabric.setup_dataloaders(*loaders))
        for part in split(rank()):
            make_trainer("ddp").validate(task := Counting(), DataLoader(part, 3), verbose=False)
            seen.append(list(itertools.chain(*task.steps.values())))
        return seen

    seen = [sorted(first + second) for first, second in zip(*run_ranks(2, work), strict=True)]
    assert seen == [sorted(part.indices) for part in split(0)] * 4


def test_other_data_sets_that_differ_stop_the_run_unless_the_user_accepts_them():
    def differing():
        shuffled = random.Random(rank()).sample([(x + 5, y, number) for x, y, number in dataset()], 36)
        return [dataset(24 - 12 * rank()), data.Subset(dataset(), range(rank(), 36, 2)), shuffled]

    def work():
        fabric = make_fabric("ddp")
        for rows in differing():
            with pytest.raises(lockstep.LockstepError, match=r"different data sets.*use_distributed_sampler=False"):
                fabric.setup_dataloaders(DataLoader(rows, 3))
        for rows in differing():
            make_trainer("ddp", use_distributed_sampler=False).fit(Task(), DataLoader(rows, 3))
            accepting = {"safeguards": lockstep.Safeguards(silence="other_data")}
            make_trainer("ddp", accepting).fit(Task(), DataLoader(rows, 3, shuffle=True))

    run_ranks(2, work)
    outcomes = launch(2, lambda: make_trainer("ddp").fit(Task(), DataLoader(differing()[0], 3)))
    assert all("of 24 and of 12 rows" in outcome.error for outcome in outcomes)


def test_harmless_differences_stop_nothing():
    class Keeping(Wrapper):
        def __init__(self):
            super().__init__(dataset(12))
            self.loaded = [index % 2 == rank() for index in range(12)]
            self.paths = [f"/node{rank()}/{index}.png" for index in range(12)]

        def __getitem__(self, index):
            inputs, targets, number = self.inner[index]
            return inputs + torch.randn(4), targets, number

    def work():
        torch.manual_seed(rank())
        return rows_of(make_fabric("ddp").setup_dataloaders(DataLoader(Keeping(), 3)))

    assert sorted(itertools.chain(*run_ranks(2, work))) == list(range(12))


def test_unseeded_synthetic_data_is_rank_0s():
    def work():
        task = seeded(Task)
        noise = TensorDataset(torch.randn(12, 4), torch.rand(12, 2))
        make_trainer("ddp").fit(task, DataLoader(noise, 6 // world_size()))
        return weights(task)

    assert_like_one_process(2, work)

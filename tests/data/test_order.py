"""The ranks' batches make up one process's batch, whatever the sampler."""

import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_lockstep as lockstep
from lightning_lockstep.comm import bulletin
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data import order
from tests.support.oracles import oracle
from tests.support.platforms import on
from tests.support.ranks import launch, rank, run_ranks, world_size
from tests.support.training import Task, dataset, make_fabric, make_trainer

ROWS = 24


class Recording(Task):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch[2].tolist())


class Shuffling(data.Sampler):
    """Its state moves on in its last line, and it uses Python's and NumPy's generators."""

    def __init__(self):
        self.indices, self.shift = random.sample(range(ROWS), ROWS), 0

    def __iter__(self):
        yield from ((self.indices[place] + self.shift) % ROWS for place in np.random.permutation(ROWS))
        self.shift += 1

    def __len__(self):
        return ROWS


class ByEpoch(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(range(ROWS), self.epoch).tolist())

    def __len__(self):
        return ROWS


class Endless:
    drawn = 0

    def __iter__(self):
        for self.drawn in itertools.count():
            yield self.drawn * 7 % ROWS


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def loaders():
    rows, size = dataset(ROWS), 6 // world_size()
    own_generator = torch.Generator().manual_seed(5 + rank())
    return {
        "shuffle": DataLoader(rows, size, shuffle=True),
        "generator": DataLoader(rows, size, shuffle=True, generator=own_generator),
        "with replacement": DataLoader(rows, size, sampler=data.RandomSampler(rows, True, 12)),
        "subset": DataLoader(rows, size, sampler=data.SubsetRandomSampler(range(3, 21))),
        "weighted": DataLoader(rows, size, sampler=data.WeightedRandomSampler(torch.arange(ROWS) + 1.0, 30)),
        "list": DataLoader(rows, size, sampler=list(range(ROWS))[::-2]),
        "custom": DataLoader(rows, size, sampler=Shuffling()),
        "by epoch": DataLoader(rows, size, sampler=ByEpoch()),
        "endless": DataLoader(rows, size, sampler=Endless()),
        "drop_last": DataLoader(dataset(23), size, shuffle=True, drop_last=True),
        "drop_last in order": DataLoader(dataset(23), size, drop_last=True),
        "batch sampler": DataLoader(rows, batch_sampler=BatchSampler(data.RandomSampler(rows), size, False)),
        "own batch sampler": DataLoader(rows, batch_sampler=Backwards(data.RandomSampler(rows), size, False)),
        "list of batches": DataLoader(rows, batch_sampler=torch.arange(ROWS).flip(0).view(-1, size).tolist()),
        "torchdata": StatefulDataLoader(rows, size, shuffle=True),
    }


def in_trainer(loader, task=None, **arguments):
    task = task or Recording()
    make_trainer("ddp", **{"max_epochs": 2, "max_steps": 10, **arguments}).fit(task, loader)
    return task.seen


def in_fabric(loader):
    loader = (fabric := make_fabric("ddp")).setup_dataloaders(loader)
    steps = [batch[2].tolist() for _ in range(2) for batch in itertools.islice(loader, 5)]
    fabric.barrier()
    return steps


def joined(steps_of_ranks):
    return [sorted(itertools.chain(*step)) for step in zip(*steps_of_ranks, strict=True)]


@pytest.mark.sample(2)
@on("cpu", "sim")
@pytest.mark.parametrize(("run", "size"), [(in_trainer, 2), (in_fabric, 3)])
def test_every_kind_of_sampler_gives_one_processs_batches(run, size):
    def work():
        steps = {}
        for name in loaders():
            L.seed_everything(rank(), verbose=False)
            steps[name] = run(loaders()[name])
        return steps

    expected, results = oracle(work), run_ranks(size, work)
    for name, steps in expected.items():
        assert joined([result[name] for result in results]) == joined([steps]), name


def test_a_sampler_that_splits_by_rank_is_left_alone():
    class Asking(data.Sampler):
        def __iter__(self):
            return iter(range(dist.get_rank(), ROWS, dist.get_world_size()))

        def __len__(self):
            return ROWS // dist.get_world_size()

    class Telling(Endless):
        def __init__(self):
            self.rank, self.num_replicas = rank(), 2

        def __iter__(self):
            return itertools.cycle(range(self.rank, ROWS, 2))

    def work():
        rows, mine = dataset(ROWS), list(range(rank(), ROWS, 2))
        samplers = [Asking(), Telling(), mine, data.DistributedSampler(rows, shuffle=False)]
        for sampler in samplers:
            whole_batches = Backwards(mine[::-1], 1, False) if sampler is mine else BatchSampler(sampler, 3, False)
            for loader in (DataLoader(rows, 3, sampler=sampler), DataLoader(rows, batch_sampler=whole_batches)):
                assert list(itertools.chain(*in_trainer(loader, max_steps=12)))[:12] == mine

    run_ranks(2, work)


def test_an_order_travels_in_chunks_and_leaves_nothing_in_the_store(monkeypatch):
    monkeypatch.setattr(order, "_ROWS", 4)
    monkeypatch.setattr(bulletin, "_PART_BYTES", 7)

    def work():
        fabric, endless = make_fabric("ddp"), Endless()
        batches = itertools.islice(fabric.setup_dataloaders(DataLoader(dataset(), 2, sampler=endless)), 20)
        assert torch.cat([batch[2] for batch in batches]).tolist() == [i * 7 % ROWS for i in range(rank(), 80, 2)]
        assert endless.drawn < 80 + 2 * 8
        loader, keys = fabric.setup_dataloaders(DataLoader(dataset(ROWS), 2, shuffle=True)), set()
        for _ in range(4):
            next(iter(loader))
            fabric.barrier()
            fabric.barrier()  # the other rank fetches its unread chunks as it leaves the first
            keys.add(ParallelContext.current().world.bulletin.store.num_keys())
            fabric.barrier()
        assert len(keys) == 1

    run_ranks(2, work)


def test_rank_0_can_look_into_a_loader_alone():
    class Peeking(Recording):
        def on_train_epoch_start(self):
            if self.global_rank == 0:
                next(iter(self.trainer.train_dataloader))

    results = run_ranks(2, lambda: in_trainer(loaders()["shuffle"], Peeking()))
    steps = joined(results)
    assert [sorted(itertools.chain(*epoch)) for epoch in (steps[:4], steps[4:])] == [list(range(ROWS))] * 2


def test_another_rank_alone_says_what_it_waits_for():
    def work():
        fabric = make_fabric("ddp", {"timeout": 2, "safeguards": lockstep.Safeguards(warn_after=0.2)})
        loader = fabric.setup_dataloaders(loaders()["shuffle"])
        if rank() == 1:
            next(iter(loader))
        fabric.barrier()

    first, second = launch(2, work)
    assert "The timeout" in first.error and "for rank 0 to draw the order of a data loader" in second.output


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("workers", "sampler"), [(0, None), (0, data.RandomSampler), pytest.param(2, None, marks=pytest.mark.slow)]
)
def test_a_stateful_loader_that_shuffles_resumes_in_mid_epoch(workers, sampler):
    def run(seed, path=None):
        torch.manual_seed(seed + rank())
        task, rows = Recording(), dataset(ROWS)
        loader = StatefulDataLoader(rows, 3, sampler is None, sampler and sampler(rows), num_workers=workers)
        saver = L.pytorch.callbacks.ModelCheckpoint(str(seed), "{step}", save_top_k=-1, every_n_train_steps=1)
        make_trainer("ddp", max_epochs=3, callbacks=saver, enable_checkpointing=True).fit(task, loader, ckpt_path=path)
        return task.seen

    def work():
        whole = run(0)
        for step in (1, 4, 6):
            assert run(10 * step, f"0/step={step}.ckpt") == whole[step:], step

    run_ranks(2, work)


def test_the_order_goes_on_at_another_world_size(tmp_path):
    def work(path):
        torch.manual_seed(rank() + 10 * bool(path))
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
        task, saving = Recording(), {} if path else {"callbacks": saver, "enable_checkpointing": True}
        make_trainer("ddp", max_epochs=2, **saving).fit(task, loaders()["shuffle"], ckpt_path=path)
        return task.seen

    whole = joined(run_ranks(2, work, None))
    assert joined(run_ranks(3, work, tmp_path / "step=2.ckpt")) == whole[2:]


def test_a_split_in_setup_is_the_same_in_every_run():
    class Splitting(Task):
        def setup(self, stage):
            splits.append(data.random_split(range(40), [32, 8])[1].indices)

    def work():
        L.seed_everything(0, verbose=False)
        task = Splitting()
        for _ in range(2):
            make_trainer("ddp").fit(task, loaders()["shuffle"])
        make_trainer("ddp").test(task, loaders()["shuffle"], verbose=False)
        assert splits == splits[:1] * 3

    splits = []
    run_ranks(2, work)


def test_loaders_that_differ_between_the_ranks_are_split_as_in_lightning():
    class Prefetching(DataLoader):
        def __iter__(self):
            with ThreadPoolExecutor(1) as thread:
                yield from thread.submit(list, super().__iter__()).result()

    class Restless(BatchSampler):
        def __iter__(self):
            return super().__iter__()

        def __len__(self):
            return super().__len__() + next(counts) % 2

    def work():
        rows = dataset(ROWS)
        own_rows = data.WeightedRandomSampler((torch.arange(ROWS) % 2 == rank()).float(), ROWS)
        assert {row % 2 for step in in_trainer(DataLoader(rows, 3, sampler=own_rows)) for row in step} == {rank()}
        differing = [
            DataLoader(rows, 3, shuffle=True, num_workers=rank()),
            Prefetching(rows, 3, shuffle=True),
            DataLoader(rows, batch_sampler=Restless(data.RandomSampler(rows), 3, False)),
        ]
        return [in_trainer(loader, max_epochs=1) for loader in differing]

    counts = itertools.count()
    for steps in zip(*run_ranks(2, work), strict=True):
        assert sorted(itertools.chain(*joined(steps))) == list(range(ROWS))


def test_a_batch_sampler_keeps_its_methods_and_may_reuse_its_list():
    class Reusing(data.Sampler):
        shift = 0

        def __iter__(self):
            batch = []
            for start in range(0, ROWS, 3):
                batch[:] = [(row + self.shift) % ROWS for row in range(start, start + 3)]
                yield batch

        def __len__(self):
            return ROWS // 3

        def set_epoch(self, epoch):
            self.shift = epoch

    class Steering(Recording):
        def on_train_epoch_end(self):
            loader = self.trainer.train_dataloader
            loader.batch_sampler.set_epoch(loader.batch_sampler.shift + 1)
            assert b"lockstep" not in pickle.dumps(DataLoader(range(1), sampler=self.trainer.val_dataloaders.sampler))

    def work():
        task = Steering()
        trainer = make_trainer("ddp", max_epochs=2)
        trainer.fit(task, DataLoader(dataset(ROWS), batch_sampler=Reusing()), loaders()["subset"])
        return [step[0] for step in task.seen]

    assert run_ranks(2, work) == [[0, 6, 12, 18, 1, 7, 13, 19], [3, 9, 15, 21, 4, 10, 16, 22]]


def test_buckets_in_another_order_on_each_rank_are_no_split_by_rank(monkeypatch):
    monkeypatch.setattr("lightning_lockstep.data.splitting._PROBED_ITEMS", 12)

    def work():
        buckets = torch.arange(ROWS).roll(12 * rank()).view(-1, 3).tolist()
        return in_trainer(DataLoader(dataset(ROWS), batch_sampler=buckets), max_epochs=1)

    assert sorted(itertools.chain(*joined(run_ranks(2, work)))) == list(range(ROWS))


def test_drop_last_leaves_the_batches_that_the_trainers_arguments_need():
    def work():
        loader = DataLoader(dataset(39), 4, shuffle=True, drop_last=True)
        return [len(in_trainer(loader, max_epochs=1, **each)) for each in ({}, {"limit_train_batches": 0.2})]

    assert run_ranks(2, work) == [[4, 1]] * 2


def test_a_shuffled_loader_after_an_uneven_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(list(zip(*dataset(5 - 2 * rank()).tensors, strict=True)))

    class Counting(Recording):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.seen += batch[2].tolist() * dataloader_idx

    def work():
        make_trainer("ddp").validate(task := Counting(), [DataLoader(Stream()), loaders()["shuffle"]], verbose=False)
        return task.seen

    assert sorted(itertools.chain(*run_ranks(2, work))) == list(range(ROWS))

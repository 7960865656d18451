"""No row is repeated to fill a last batch."""

import itertools

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import all_gather
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric

import lightning_lockstep as lockstep
from lightning_lockstep.data.padding import Unpadded
from tests.data.rows import (
    LOOPS,
    Counting,
    assert_one_processs_batches,
    counted,
    fabric_evaluates,
    notices,
    together,
    trainer_trains,
)
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, rank, run_ranks, world_size
from tests.support.training import (
    Task,
    assert_like_one_process,
    dataset,
    fit,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 60), st.integers(2, 5), st.integers(1, 7), st.booleans())
def test_the_ranks_batches_are_one_processs_and_none_is_needlessly_a_single_row(rows, ranks, size, may_exceed):
    steps = [[] for _ in range(0, rows, ranks * size)]
    single_rows = 0
    for place in range(ranks):
        sampler = DistributedSampler(range(rows), ranks, place, shuffle=False)
        batches = DataLoader(range(rows), size, sampler=sampler)
        stock = list(batches.batch_sampler)
        if rows % ranks == 0:
            return
        share = Unpadded(batches, sampler, may_exceed)
        for index, (step, batch, padded) in enumerate(zip(steps, batches.batch_sampler, stock, strict=True)):
            part = share.part_at(index)
            step += [] if part and part.is_spare else batch
            assert len(batch) <= max(size, 3 * may_exceed)
            assert part is None or part.padded(None).tolist() == padded
            single_rows += len(batch) == 1 < len(padded)
    assert list(itertools.chain(*map(sorted, steps))) == list(range(rows))
    assert all(len(step) == ranks * size for step in steps[:-1])
    assert single_rows <= (size == 2 and not may_exceed)


class WithoutLength:
    def __iter__(self):
        return reversed(range(17))


def size():
    return 6 // world_size()


def with_own_sampler(rows, **options):
    sampler = DistributedSampler(dataset(rows), world_size(), rank(), shuffle=False)
    return DataLoader(dataset(rows), size(), sampler=sampler, **options)


def shuffled(rows, kind=DataLoader):
    torch.manual_seed(rank())
    return kind(dataset(rows), size(), shuffle=True)


LOADERS = {
    "one row is left": lambda: loader(7),
    "five are left": lambda: shuffled(11),
    "too few for two on each rank": lambda: shuffled(9),
    "too few for two on each of three": lambda: shuffled(10),
    "fewer rows than ranks": lambda: loader(1),
    "no length": lambda: DataLoader(dataset(17), size(), sampler=WithoutLength()),
    "own sampler": lambda: with_own_sampler(7),
    "own sampler and drop_last": lambda: with_own_sampler(11, drop_last=True),
    "torchdata": lambda: shuffled(11, StatefulDataLoader),
    "batch sampler": lambda: DataLoader(dataset(13), batch_sampler=data.BatchSampler(range(13), size(), False)),
    "whole batches": lambda: DataLoader(
        dataset(7), batch_sampler=[each.tolist() for each in torch.arange(7).split(size())]
    ),
    "workers": lambda: DataLoader(dataset(7), size(), num_workers=1),
}


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("loop", LOOPS)
@both
@pytest.mark.parametrize("size", [2, 3])
def test_each_step_has_one_processs_rows(loop, kind, size):
    def in_any_step(kind, make_loader):
        steps = loop(kind, make_loader)
        return {"all": list(itertools.chain(*steps.values()))}

    assert_one_processs_batches(size, in_any_step if loop is fabric_evaluates else loop, kind, LOADERS)


@pytest.mark.sample(1)
@everywhere
@both
@pytest.mark.parametrize("size", [2, 3])
def test_the_weights_are_one_processs(kind, size):
    def in_fabric(rows):
        fabric, task = make_fabric(kind), seeded(Task)
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        for batch in fabric.setup_dataloaders(loader(rows)):
            fabric.backward(model.training_step(batch, 0))
            optimizer.step()
            optimizer.zero_grad()
        return weights(task)

    def work():
        trained = [fit(kind, samples=rows, max_epochs=2) for rows in (1, 9, 11)]
        return trained, fit(kind, samples=19, accumulate_grad_batches=2), in_fabric(7), in_fabric(11)

    assert_like_one_process(size, work)


def test_a_stand_in_leaves_no_trace_in_metrics_or_in_what_the_module_collects():
    class Collecting(Task):
        def on_train_start(self):
            self.metric, self.outputs = CatMetric(), []

        def training_step(self, batch, batch_idx):
            self.metric.update(batch[2].float())
            self.outputs.append(batch[2])
            return self.loss(batch)

        def on_train_epoch_end(self):
            gathered = self.all_gather(torch.cat(self.outputs)).view(-1)
            assert sorted(gathered.tolist()) == sorted(self.metric.compute().tolist()) == list(range(7))

    run_ranks(2, fit, "ddp", Collecting, None, 7)


def test_without_exact_training_the_last_batch_is_padded():
    options = {"safeguards": lockstep.Safeguards(exact_training=False)}
    steps = run_ranks(2, lambda: dict(trainer_trains("ddp", lambda: loader(7), options=options, max_epochs=1)))
    assert together(steps)[0, 1] == [0, 6]


def by_the_module(task, features):
    return task.all_gather(features, sync_grads=True).flatten(0, 1)


def by_an_imported_name(task, features):
    all_gather(parts := [torch.empty_like(features) for _ in range(2)], features.detach())
    return torch.stack(parts).flatten(0, 1)


def into_a_tensor(task, features):
    dist.all_gather_into_tensor(whole := features.new_empty(2 * len(features), 2), features.detach())
    return whole


@pytest.mark.sample(1)
@everywhere
@both
def test_a_step_that_gathers_rows_keeps_the_padding_with_one_notice(kind):
    def run(gather, rows, workers):
        class Contrastive(Counting):
            def loss(self, batch):
                features = self(batch[0])
                own = rank() * len(features) + torch.arange(len(features), device=self.device)
                keys = gather(self, features)
                assert torch.equal(keys[own], features)
                return F.cross_entropy(features @ keys.T, own)

        task = Contrastive()
        with notices() as said:
            make_trainer(kind, num_sanity_val_steps=0).fit(
                task, DataLoader(dataset(rows), 3, num_workers=workers), loader(11)
            )
        assert said == ["repeated_rows"] * (rank() == 0)

    def work():
        run(by_the_module, 7, 1)
        run(by_an_imported_name, 11, 0)
        run(by_an_imported_name, 5, 0)
        run(into_a_tensor, 9, 0)

    run_ranks(2, work)


def test_paired_loaders():
    class Pairing(Counting):
        def on_train_batch_start(self, batch, batch_idx):
            self.steps.update({(name, batch_idx): counted(each) for name, each in batch.items()})

        def loss(self, batch):
            return sum(map(super().loss, batch.values()))

    def in_trainer(first, second):
        make_trainer("ddp").fit(task := Pairing(), {"a": first, "b": second})
        return task.steps

    def in_fabric(first, second):
        fabric, task = make_fabric("ddp"), Pairing()
        model = fabric.setup(task)
        for index, batches in enumerate(zip(*fabric.setup_dataloaders(first, second), strict=True)):
            task.on_train_batch_start(batch := dict(zip("ab", batches, strict=True)), index)
            fabric.backward(model.training_step(batch, index))
        return task.steps

    def work():
        results = []
        for loop, sizes in itertools.product((in_trainer, in_fabric), [(9, 9), (13, 16), (9, 16)]):
            with notices() as said:
                results.append(dict(loop(*(DataLoader(dataset(rows), 4) for rows in sizes))))
            assert said == ["repeated_rows"] * (sizes == (9, 16) and rank() == 0)
        return results

    last = [together(steps)["a", 1] for steps in zip(*run_ranks(2, work), strict=True)]
    assert last == [[8], [8, 9, 10, 11, 12], [0, 8]] * 2


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_resumed_epoch_ends_in_the_same_rows(kind):
    def run(path=None):
        torch.manual_seed(rank() + 10 * bool(path))
        task, saver = (
            Counting(),
            L.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1),
        )
        saving = {} if path else {"callbacks": saver, "enable_checkpointing": True}
        make_trainer("ddp", max_epochs=2, **saving).fit(task, kind(dataset(15), 3, shuffle=True), ckpt_path=path)
        return list(task.steps.items())

    def work():
        whole = run()
        for step in (2, 3):
            assert run(f"step={step}.ckpt") == whole[step:], step

    run_ranks(2, work)


@pytest.mark.sample(1)
@everywhere
@both
def test_fabrics_evaluation_gives_one_processs_sums_and_metrics(kind):
    def evaluate(fabric, model, rows, reduces_each_batch=False, breaks=False):
        metric, sums, outputs = MeanMetric().to(device()), 0, []
        batches = fabric.setup_dataloaders(loader(rows))
        with torch.no_grad():
            for index, (inputs, _, numbers) in enumerate(batches):
                metric.update(numbers)
                mine = torch.stack([model(inputs).sum(), numbers.numel() * torch.ones((), device=device())])
                sums = sums + (fabric.all_reduce(mine, reduce_op="sum") if reduces_each_batch else mine)
                outputs.append(numbers)
                if breaks and index == len(batches) - 1:
                    break
        if reduces_each_batch:
            return metric.compute(), sums
        gathered = fabric.all_gather(torch.cat(outputs)).view(-1).sort().values
        return metric.compute(), fabric.all_reduce(sums, reduce_op="sum"), gathered

    def work():
        fabric = make_fabric(kind)
        model = fabric.setup(seeded(Task))
        results = [evaluate(fabric, model, rows) for rows in (1, 7, 10, 11)]
        return results, evaluate(fabric, model, 7, reduces_each_batch=True), evaluate(fabric, model, 7, breaks=True)

    assert_like_one_process(3, work)


@on("native")
def test_in_fabric_rank_0_can_go_through_a_loader_alone():
    def work():
        fabric = make_fabric("ddp")
        batches = fabric.setup_dataloaders(loader(7))
        assert rank() == 1 or len(list(batches)) == 2
        fabric.barrier()

    run_ranks(2, work)


def test_in_fabric_a_rank_stays_spare_over_an_evaluation_at_the_top_of_its_step():
    def work():
        fabric, seen = make_fabric("ddp"), []
        model = fabric.setup(Task())
        training, validation = fabric.setup_dataloaders(loader(7), loader(13))
        for index, batch in enumerate(training):
            with torch.no_grad():
                rows = sum(len(model(each[0])) for each in validation)
            assert fabric.all_reduce(torch.tensor(rows), reduce_op="max") == 7
            seen.append(counted(batch))
            fabric.backward(model.training_step(batch, index))
        return seen

    assert run_ranks(2, work) == [[[0, 2, 4], [6]], [[1, 3, 5], []]]


def test_a_stand_in_is_left_out_of_a_sum_and_a_weight_is_not():
    class Summing(Task):
        def training_step(self, batch, batch_idx):
            dist.all_reduce(rows := torch.tensor(len(batch[2])))
            before = self.net.head.bias.detach().clone()
            dist.all_reduce(self.net.head.bias.data)
            assert rows == (6, 1)[batch_idx] and torch.equal(self.net.head.bias.data.div_(2), before)
            return self.loss(batch)

    def work():
        (trainer := make_trainer("ddp")).fit(task := Summing(), loader(7))
        assert len(make_trainer("ddp").predict(task, trainer.train_dataloader)) == 2

    run_ranks(2, work)


def test_a_spare_rank_keeps_what_later_training_steps_read():
    class Remembering(Task):
        def on_train_start(self):
            self.num_updates, self.losses, self.memory = 0, [], []

        def training_step(self, batch, batch_idx):
            assert self.num_updates == len(self.losses) == len(self.memory) == self.global_step
            loss = self.loss(batch)
            self.num_updates += 1
            self.losses.append(loss.item())
            self.memory.append(batch[0])
            return loss

        def on_train_epoch_end(self):
            assert self.num_updates == len(self.losses) == self.global_step

    run_ranks(2, lambda: make_trainer("ddp", max_epochs=2).fit(Remembering(), loader(7)))


@on("native")
def test_a_fabric_loop_that_reads_ahead_loses_no_full_batch():
    def ahead(batches):
        return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))

    def train(order, asks_before_backward=False):
        fabric, seen = make_fabric("ddp"), []
        model = fabric.setup(Task())
        batches = iter(order(fabric.setup_dataloaders(loader(19))))
        with notices() as said:
            batch = next(batches)
            while batch is not None:
                loss = model(batch[0]).mean()
                following = next(batches, None) if asks_before_backward else None
                fabric.backward(loss)
                seen.append(len(counted(batch)))
                batch = following if asks_before_backward else next(batches, None)
        return seen, said

    def work():
        once = ["repeated_rows"] * (rank() == 0)
        assert train(ahead) == train(list) == train(iter, asks_before_backward=True) == ([3, 3, 3, 1], once)
        assert train(lambda batches: itertools.islice(batches, 2, None)) == ([3, 1 - rank()], [])

    run_ranks(2, work)


@on("native")
def test_every_rank_has_real_rows_in_each_batch_of_a_fabric_evaluation():
    def work():
        fabric = make_fabric("ddp")
        model = fabric.setup(Task())
        for rows in (13, 14, 16, 25):
            batches, seen = fabric.setup_dataloaders(DataLoader(dataset(rows), 4)), []
            with torch.no_grad():
                for batch in batches:
                    model(batch[0])
                    seen.append(batch[2])
            assert len(seen) == len(batches) and min(map(len, seen)) >= 1 + (rows == 16)
            assert sorted(fabric.all_gather(torch.cat(seen)).view(-1).tolist()) == list(range(rows))

    run_ranks(3, work)


@on("native")
def test_a_fabric_evaluation_that_reads_ahead_loses_no_full_batch():
    def work():
        fabric, sums = make_fabric("ddp"), []
        model = fabric.setup(Task())
        batches = fabric.setup_dataloaders(DataLoader(dataset(7), 1))
        with torch.no_grad(), notices() as said:
            for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
                model(batch[0])
                sums.append(fabric.all_reduce(batch[2].sum(), reduce_op="sum").item())
        return sums, said

    assert run_ranks(2, work)[0] == ([1, 5, 9, 6], ["repeated_rows"])

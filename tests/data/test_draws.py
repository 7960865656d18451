"""Noise differs between the ranks' samples, and a single draw is one for the whole batch."""

import pickle
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from tests.strategies.test_shared_batches import trainer_for
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, rank, run_ranks, world_size
from tests.support.training import Task, dataset, loader, make_fabric, make_trainer, weights

both_front_ends = pytest.mark.parametrize("front_end", ["trainer", "fabric"])


def seed_all(seed=0):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


def single_draws(place="cpu"):
    draws = [
        torch.rand([], device=place),
        torch.rand(1, device=place),
        torch.randn(1),
        torch.randint(1000, (1,)),
        torch.empty(1).uniform_(),
        torch.empty(1).bernoulli_(0.5),
        torch.multinomial(torch.ones(1000), 1),
        distributions.Categorical(torch.ones(1000)).sample(),
        distributions.Beta(0.4, 0.4).sample(),
        random.random(),
        random.choice(range(1000)),
        np.random.uniform(),
        np.random.beta(0.4, 0.4),
        np.random.rand(1)[0],
    ]
    return [float(draw) for draw in draws]


def noise_for(x):
    """Some numbers for each sample."""
    rows = len(x)
    arrays = [
        torch.randn_like(x)[:, 0],
        torch.rand(rows, device=x.device),
        torch.randint(2**40, (rows,)),
        F.dropout(torch.arange(1.0, 4000, device=x.device).sqrt().expand(rows, -1)).sum(1),
        np.random.randn(*x.shape)[:, 0],
        np.random.uniform(size=rows),
    ]
    return [value for array in arrays for value in array.tolist()]


class Drawing(Task):
    def __init__(self):
        super().__init__()
        self.noise, self.singles = [], []

    def loss(self, batch):
        self.draw(batch[0])
        return super().loss(batch)

    def draw(self, x):
        self.noise += noise_for(x)
        self.singles += single_draws(x.device)


def train(front_end, task, batches, kind="ddp", options=None, epochs=2):
    """The Fabric loop calls the hooks that the tests use."""
    if front_end == "trainer":
        make_trainer(kind, options, max_epochs=epochs).fit(task, batches)
        return task
    fabric = make_fabric(kind, options)
    model, optimizer = fabric.setup(task, task.configure_optimizers())
    batches = fabric.setup_dataloaders(batches)
    for _ in range(epochs):
        for index, batch in enumerate(batches):
            task.on_train_batch_start(task.on_after_batch_transfer(batch, 0), index)
            fabric.backward(model.training_step(batch, index))
            optimizer.step()
            optimizer.zero_grad()
            task.on_train_batch_end(None, batch, index)
    fabric.barrier()
    return task


def assert_distinct(lists):
    values = [value for each in lists for value in each]
    assert values and len(set(values)) == len(values)


def assert_sorted_rightly(results):
    noise, singles = zip(*results, strict=True)
    assert_distinct(noise)
    assert all(each == singles[0] for each in singles)
    assert len(set(singles[0])) > len(singles[0]) * 0.75


@pytest.mark.sample(3)
@everywhere
@both_front_ends
@pytest.mark.parametrize(("kind", "size"), [("ddp", 3), ("fsdp", 2)])
@pytest.mark.parametrize("seeding", ["everything", "torch alone", "by rank"])
def test_noise_differs_and_single_draws_agree_whatever_the_shapes(front_end, kind, size, seeding):
    class Uneven(Drawing):
        def on_train_batch_start(self, batch, batch_idx):
            self.draw(batch[0])

        def draw(self, x):
            for _ in range(rank() + 1):
                self.noise += noise_for(x.repeat(1, rank() + 1))
            super().draw(x)

    def work():
        seed_all(rank() + 1)
        if seeding == "everything":
            L.seed_everything(0, verbose=False)
        elif seeding == "torch alone":
            torch.manual_seed(0)
        task = train(front_end, Uneven(), loader(12), kind)
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(size, work, init=False))


@pytest.mark.sample(1)
@both_front_ends
def test_single_draws_and_the_order_are_one_processs(front_end):
    class Steering(Drawing):
        def on_train_batch_start(self, batch, batch_idx):
            self.singles += single_draws()
            self.noise.append(batch[2].tolist())

        def draw(self, x):
            self.singles += single_draws()

    def work():
        L.seed_everything(0, verbose=False)
        task = train(front_end, Steering(), DataLoader(dataset(12), 6 // world_size(), shuffle=True), epochs=3)
        return task.noise, task.singles

    order, singles = oracle(work)
    (first, first_singles), (second, second_singles) = run_ranks(2, work, init=False)
    assert first_singles == second_singles == singles
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == list(map(sorted, order))


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [(1, 1), (2, 1)])
def test_a_draw_for_each_sample_is_no_single_draw_on_a_rank_with_one_sample(rows):
    class Few(Drawing):
        def draw(self, x):
            ParallelContext.current().current_batch.rows = rows[rank()]
            super().draw(x[: rows[rank()]])

    def work():
        seed_all()
        task = train("trainer", Few(), loader(12))
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("front_end", "hook"),
    [
        ("trainer", "on_train_batch_start"),
        ("trainer", "on_train_epoch_end"),
        ("trainer", "on_train_batch_end"),
        ("fabric", "on_train_batch_end"),
    ],
)
def test_a_hook_may_draw_on_rank_0_alone(front_end, hook):
    def draw_alone(self, *_):
        if rank() == 0:
            single_draws()
            torch.randn(5, 5)

    def work():
        seed_all()
        task = train(front_end, type("Alone", (Drawing,), {hook: draw_alone})(), loader(12))
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


def test_evaluation_and_a_second_fit_have_noise_of_their_own():
    class Evaluating(Drawing):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.draw(batch[0])
            return batch

        def predict_step(self, batch, batch_idx):
            self.draw(batch[0])

    def work():
        seed_all()
        task, batches = Evaluating(), [dataset(6)[rank() :: 2]]
        for _ in range(2):
            make_trainer("ddp", num_sanity_val_steps=0).fit(task, iter(batches), loader(6))
        make_trainer("ddp").predict(task, loader(6))
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        drawn = [torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()]
        return torch.ones(4) * index, torch.ones(2), torch.tensor(drawn, dtype=torch.float64)


class Noting(Drawing):
    def on_train_batch_start(self, batch, batch_idx):
        self.noise += batch[2].flatten().tolist()


@pytest.mark.sample(2)
@both_front_ends
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True, "worker_init_fn": seed_all}, {"num_workers": 2}]
)
@pytest.mark.parametrize("alike", [True, False])
def test_augmentations_differ(front_end, options, alike):
    def work():
        L.seed_everything(0, verbose=False) if alike else seed_all(rank())
        task = train(front_end, Noting(), DataLoader(Augmented(), 3, shuffle=True, **options))
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


@pytest.mark.sample(1)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_shuffles_before_it_splits_loses_no_sample(workers):
    class Stream(IterableDataset):
        def __iter__(self):
            return (dataset(12)[index] for index in torch.randperm(12)[rank() :: 2])

    class Counting(Task):
        def on_train_batch_start(self, batch, batch_idx):
            seen.extend(batch[2].tolist())

    def work():
        seed_all()
        train("trainer", Counting(), DataLoader(Stream(), 3, num_workers=workers))
        return seen

    seen = []
    first, second = run_ranks(2, work, init=False)
    assert sorted(first + second) == sorted([*range(12)] * 2)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.add_(torch.randn(weight.numel(), device=weight.device).view_as(weight), alpha=0.01)
        return loss


@pytest.mark.sample(2)
@on("cpu", "sim", "cuda")
@pytest.mark.parametrize("front_end", ["trainer", "manual", "fabric"])
def test_random_weights_and_splits_stay_equal(front_end):
    class Shaking(Drawing):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            for weight in self.parameters():
                weight.grad += torch.randn_like(weight.grad)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.draw(batch[0])
            return None

        def on_train_batch_start(self, batch, batch_idx):
            ParallelContext.current().current_batch.rows = 2  # as many as the head has
            head = self.net.head
            head.reset_parameters()
            head.bias.data.normal_()
            head.weight.data += torch.randn_like(head.weight.data)
            self.net.stem.weight.data += torch.randn(self.net.stem.weight.shape, device=device()) / 100
            self.singles += nn.Linear(3, 5).bias.tolist()

        def configure_optimizers(self):
            return Langevin(self.parameters(), 0.01)

    def work():
        seed_all()
        task = Shaking()
        task.automatic_optimization = front_end != "manual"
        train(front_end.replace("manual", "trainer"), task, loader(12))
        return (task.noise, task.singles), weights(task), random_split(range(40), [20, 20])[0].indices

    draws, found, splits = zip(*run_ranks(3, work, init=False), strict=True)
    assert_sorted_rightly(draws)
    torch.testing.assert_close(found[1:], found[:-1], atol=0, rtol=0)
    assert splits[0] == splits[1]


@pytest.mark.sample(2)
@on("cpu", "sim", "cuda")
@both_front_ends
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_numbers_again(front_end, reentrant):
    class Recomputing(Task):
        def forward(self, x):
            def block(x):
                x = F.dropout(x * torch.rand([], device=x.device), 0.3)
                return self.net.blocks[0](x * torch.rand(1).item()).tanh()

            x = self.net.stem(x)
            x = checkpoint(block, x, use_reentrant=reentrant) if self.recomputes else block(x)
            return self.net.head(self.net.blocks[1](x) * torch.rand([]))

    def fit(recomputes):
        if device().type == "sim":  # or torch does not save the device's state
            torch.sim._initialized = True
        seed_all()
        task = Recomputing()
        task.recomputes = recomputes
        return weights(train(front_end, task, loader(12)))

    run_ranks(2, lambda: torch.testing.assert_close(fit(True), fit(False)), init=False)


def test_noise_is_new_in_each_step_of_a_loop_that_draws_nothing_else():
    class Noisy(Drawing):
        def draw(self, x):
            self.noise += noise_for(x)

        def on_train_batch_end(self, output, batch, batch_idx):
            self.draw(batch[0])

    def work():
        seed_all()
        return train("fabric", Noisy(), loader(18)).noise

    assert_distinct(run_ranks(2, work, init=False))


def test_a_seed_inside_a_step_gives_its_own_numbers_and_fork_rng_undoes_it():
    class Seeding(Drawing):
        def draw(self, x):
            with torch.random.fork_rng([]):
                torch.manual_seed(7)
                assert torch.equal(torch.rand(5), torch.rand(5, generator=torch.Generator().manual_seed(7)))
            super().draw(x)

    def work():
        seed_all()
        task = train("trainer", Seeding(), loader(12))
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


def test_a_fabric_loop_without_a_loader():
    def work():
        seed_all()
        fabric, task = make_fabric("ddp"), Drawing()
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        for index in range(2):
            whole = torch.randn(6, 4)
            task.singles += whole.flatten().tolist()
            x = whole[rank() :: 2]
            task.noise += torch.randn_like(x).flatten().tolist()
            fabric.backward(model.training_step((x, x[:, :2]), index))
            optimizer.step()
        return task.noise, task.singles

    assert_sorted_rightly(run_ranks(2, work, init=False))


@pytest.mark.sample(1)
@on("cpu", "sim", "cuda")
@pytest.mark.parametrize("stride", [0, 1])
def test_a_fabric_loop_resumes_both_streams(stride):
    def run(seed, path=None):
        seed_all(seed + stride * rank())
        fabric, task = make_fabric("ddp"), Noting()
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        batches = fabric.setup_dataloaders(DataLoader(Augmented(), 2, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "loader": batches, "step": 0}
        if path:
            fabric.load(path, state)
        steps = []
        while state["step"] < 6:
            for batch in batches:
                fabric.backward(model.training_step(batch, 0))
                optimizer.step()
                steps.append((batch[2].tolist(), noise_for(batch[0]), single_draws(device())))
                state["step"] += 1
                if not path:
                    fabric.save(f"{state['step']}.pt", state)
        fabric.strategy.teardown()
        return steps

    def work():
        whole = run(0)
        for step in (1, 3, 4):
            assert run(50, f"{step}.pt") == whole[step:], step

    run_ranks(2, work, init=False)


def test_compiled_code_has_no_graph_break():
    def draw(x):
        return F.dropout(x) + torch.randn_like(x) + torch.as_tensor(np.random.rand(4)), torch.rand([])

    class Compiled(Drawing):
        def draw(self, x):
            noise, single = compiled(x)
            self.noise += noise.flatten().tolist()
            self.singles.append(single.item())

    def work():
        seed_all()
        task = train("trainer", Compiled(), loader(12))
        return task.noise, task.singles

    compiled = torch.compile(draw, backend="aot_eager", fullgraph=True)
    assert_sorted_rightly(run_ranks(2, work, init=False))


def test_the_settings_give_all_numbers_to_each_rank_or_none():
    def work():
        drawn = []
        silence = lockstep.Safeguards(silence=["same_random_numbers"])
        for options in ({"seed_per_rank": True}, {"seed_per_rank": False}, {"safeguards": silence}):
            seed_all()
            task = train("trainer", Drawing(), loader(6), options=options, epochs=1)
            drawn.append(task.noise + task.singles[:3])
        return drawn

    first, second = run_ranks(2, work, init=False)
    assert_distinct([first[0], second[0]])
    assert first[1:] == second[1:]


def test_nothing_outlives_a_run_that_fails_in_a_step():
    class Failing(Task):
        def training_step(self, batch, batch_idx):
            self.pickled = pickle.dumps(np.random.rand)
            raise KeyError

    def present():
        return np.random.rand, np.random.get_bit_generator(), torch.initial_seed(), type(iter(loader())).__init__

    def work():
        seed_all(rank())
        before = present()
        with pytest.raises(KeyError):
            train("trainer", task := Failing(), loader(6))
        assert present() == before and b"lockstep" not in task.pickled
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", "BackendSelect")

    run_ranks(2, work, init=False)


@pytest.mark.slow
def test_ranks_that_share_a_batch_share_its_noise():
    def work():
        seed_all(rank())
        trainer_for("ddp").fit(task := Noting(), DataLoader(Augmented(), 3))
        return task.noise, task.singles

    first, its_twin, second, other_twin = run_ranks(4, work, init=False)
    assert first == its_twin and second == other_twin
    assert_sorted_rightly([first, second])

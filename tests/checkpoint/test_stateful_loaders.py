"""A run with one of torchdata's loaders resumes bit for bit, whether its stream is dealt out or it has a sampler."""

import lightning as L
import pytest
from torch import nn
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.checkpoint.test_exact import assert_identical
from tests.support.ranks import rank, run_ranks, world_size
from tests.support.training import Net, Task, dataset, make_fabric, make_trainer, weights


class Rows(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        rows = dataset(16)
        return (rows[number] for number in self.numbers)


class Sized(Rows):
    def __len__(self):
        return len(self.numbers)


class KeepsItsPlace(Rows):
    place = 0

    def __iter__(self):
        while self.place < len(self.numbers):
            self.place += 1
            yield dataset(16)[self.numbers[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stateful(rows, sampler=None, **options):
    return StatefulDataLoader(rows, 2, sampler=sampler and sampler(rows), **options)


# Each has three steps an epoch on two ranks.
LOADERS = {
    "even stream": lambda: stateful(Rows(range(12))),
    "stream with a spare rank": lambda: stateful(KeepsItsPlace(range(10))),
    "shuffled": lambda: stateful(dataset(11), shuffle=True),
    "stream with a short batch": lambda: stateful(Rows(range(11))),
    "stream with a length": lambda: stateful(Sized(range(9))),
    "stream that splits itself": lambda: stateful(Rows(range(rank(), 12, world_size()))),
    "stream in a worker": lambda: stateful(KeepsItsPlace(range(10)), num_workers=1),
    "torch's sampler": lambda: stateful(dataset(12), RandomSampler),
    "own sampler": lambda: stateful(dataset(12), DistributedSampler),
}
every_loader = pytest.mark.parametrize(
    "data", [name if index < 3 else pytest.param(name, marks=pytest.mark.slow) for index, name in enumerate(LOADERS)]
)


def with_dropout():
    L.seed_everything(0, verbose=False)
    return Task(nn.Sequential(nn.Dropout(0.3), Net(blocks=1)))


@every_loader
def test_the_trainer_resumes_at_any_step(data):
    def run(path=None):
        saver = L.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
        saving = {} if path else {"callbacks": saver, "enable_checkpointing": True}
        make_trainer("ddp", max_epochs=2, **saving).fit(task := with_dropout(), LOADERS[data](), ckpt_path=path)
        return weights(task)

    def work():
        whole = run()
        for step in (1, 2, 3, 4):
            assert_identical(run(f"step={step}.ckpt"), whole, step)

    run_ranks(2, work)


@every_loader
def test_fabric_resumes_at_any_step_and_between_epochs(data):
    def run(fabric, path=None):
        task = with_dropout()
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        loader = fabric.setup_dataloaders(LOADERS[data]())
        state = {"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0, "step": 0}
        if path:
            fabric.load(path, state)
        while state["epoch"] < 3:
            for batch in loader:
                fabric.backward(model.training_step(batch, 0))
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                if not path:
                    fabric.save(f"step {state['step']}", state)
            state["epoch"] += 1
            if not path:
                fabric.save(f"epoch {state['epoch']}", state)
        return weights(task), state["step"]

    def work():
        fabric = make_fabric("ddp")
        whole = run(fabric)
        for path in ("step 2", "step 3", "epoch 1", "step 4", "step 6"):
            assert_identical(run(fabric, path), whole, path)

    run_ranks(2, work)

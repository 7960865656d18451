"""Loops that record which rows count in each step, on one process and on N ranks."""

import contextlib
import itertools
import re
import warnings

import torch

from lightning_lockstep.context import ParallelContext
from tests.support.oracles import oracle
from tests.support.ranks import run_ranks
from tests.support.training import Task, is_reference, make_fabric, make_trainer, seeded


def counted(batch):
    """The numbers of a batch's rows, unless it is a stand-in."""
    is_spare = not is_reference() and ParallelContext.current().current_batch.is_spare
    return [] if is_spare else batch[2].tolist()


class Counting(Task):
    def __init__(self):
        super().__init__()
        self.steps = Steps()

    def on_train_batch_start(self, batch, batch_idx):
        self.steps[self.current_epoch, batch_idx] = counted(batch)

    def on_validation_batch_start(self, batch, batch_idx):
        self.steps[0, batch_idx] = counted(batch)


class Steps(dict):
    """The rows that count, by epoch and index of the batch."""


def trainer_trains(kind, make_loader, **arguments):
    task = seeded(Counting)
    make_trainer(kind, **{"max_epochs": 2, **arguments}).fit(task, make_loader())
    return task.steps


def trainer_evaluates(kind, make_loader):
    task = seeded(Counting)
    make_trainer(kind).validate(task, make_loader(), verbose=False)
    return task.steps


def fabric_trains(kind, make_loader):
    fabric, task, steps = make_fabric(kind), seeded(Task), Steps()
    model, optimizer = fabric.setup(task, task.configure_optimizers())
    loader = fabric.setup_dataloaders(make_loader())
    for epoch in range(2):
        for index, batch in enumerate(loader):
            steps[epoch, index] = counted(batch)
            fabric.backward(model.training_step(batch, index))
            optimizer.step()
            optimizer.zero_grad()
    return steps


def fabric_evaluates(kind, make_loader):
    fabric, steps = make_fabric(kind), Steps()
    model = fabric.setup(seeded(Task))
    for index, batch in enumerate(fabric.setup_dataloaders(make_loader())):
        with torch.no_grad():
            model(batch[0])
        steps[0, index] = counted(batch)
    fabric.barrier()
    return steps


LOOPS = [trainer_trains, trainer_evaluates, fabric_trains, fabric_evaluates]


def together(steps_of_ranks):
    keys = sorted(set(itertools.chain(*steps_of_ranks)))
    return {key: sorted(itertools.chain(*(steps.get(key, []) for steps in steps_of_ranks))) for key in keys}


def assert_one_processs_batches(size, loop, kind, loaders):
    """Each of the `loaders` is a function that makes one. None may lead to a notice about the data."""

    def work():
        with notices() as said:
            steps = {name: dict(loop(kind, make_loader)) for name, make_loader in loaders.items()}
        assert not said
        return steps

    expected, results = oracle(work), run_ranks(size, work)
    for name, steps in expected.items():
        assert together([result[name] for result in results]) == together([steps]), name


@contextlib.contextmanager
def notices():
    """Gives a list that has the findings about the data once the block has ended."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += re.findall(r"\['(repeated_rows|unsplit_loader|same_batches)'\]", " ".join(str(w.message) for w in caught))

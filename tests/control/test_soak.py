"""A long, untidy run must raise no false alarm and leak nothing."""

import gc
import os
import random
import threading
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.support.ranks import launch, rank
from tests.support.training import Net, Task, dataset, make_trainer, weights

STEPS = 2000


class Untidy(Task):
    def __init__(self):
        super().__init__(Net(blocks=1))
        self.dice, self.usage = random.Random(rank()), []

    def training_step(self, batch, batch_idx):
        if self.dice.random() < 0.01:
            time.sleep(self.dice.random() / 50)
        loss = self.loss(batch)
        self.log(self.dice.choice("ab"), loss, sync_dist=True)
        return None if self.dice.random() < 0.02 else loss

    def on_train_epoch_start(self):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        threads = threading.active_count(), len(os.listdir("/proc/self/task"))
        self.usage.append((threads, len(os.listdir("/proc/self/fd")), len(gc.get_objects()), pages * 4096))

    def train_dataloader(self):
        return (dataset(6)[:] for _ in range(self.dice.randrange(200, 260)))

    def val_dataloader(self):
        return DataLoader(dataset(6 * self.dice.randrange(1, 4)), 6)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_soak(kind):
    def work():
        task = Untidy()
        trainer = make_trainer(
            kind, max_epochs=-1, max_steps=STEPS, use_distributed_sampler=False, reload_dataloaders_every_n_epochs=1
        )
        trainer.fit(task)
        return trainer.global_step, task.usage, weights(task)["net.head.bias"].tolist()

    outcomes = launch(4, work, limit=400)
    for outcome in outcomes:
        assert outcome.error is None, outcome.error
        assert "has waited" not in outcome.output
        steps, usage, bias = outcome.value
        assert (steps, bias) == (STEPS, outcomes[0].value[2])
        (threads, files, objects, memory), (last_threads, last_files, last_objects, last_memory) = usage[2], usage[-1]
        assert (last_threads, last_files) == (threads, files)
        assert last_objects - objects < 200
        assert last_memory - memory < 2 * 2**20

"""A user's script, for the tests that start real launchers: job.py FRONT_END STRATEGY NODES RESULT [ACTION]."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch

import lightning_lockstep as lockstep
from tests.support.training import QUIET, Task, dataset, weights


class Job(Task):
    action = None

    def on_train_batch_end(self, *args):
        if self.action == "raise":
            raise KeyError("the user's own")
        if self.action == f"terminate rank {self.global_rank}":
            os.kill(os.getpid(), signal.SIGTERM)
        if self.action == "kill rank 0":
            with open(f"{self.global_rank}.pid", "w") as file:
                file.write(str(os.getpid()))
            self.trainer.strategy.barrier()
            if self.global_rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)


def loader(ranks):
    return torch.utils.data.DataLoader(dataset(), 6 // ranks)


def train(strategy, devices=2, nodes=1, action=None):
    torch.manual_seed(0)
    task = Job()
    task.action = action
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=devices, num_nodes=nodes, max_epochs=1, **QUIET)
    trainer.fit(task, loader(devices * nodes))
    return task, trainer


def train_with_fabric(fabric):
    torch.manual_seed(0)
    task = Job()
    model, optimizer = fabric.setup(task, task.configure_optimizers())
    for batch in fabric.setup_dataloaders(loader(fabric.world_size)):
        optimizer.zero_grad()
        fabric.backward(model.training_step(batch, 0))
        optimizer.step()
    return weights(task)


def die_at_start_up():
    """Rank 0 does, once rank 1 is about to connect."""
    connect = torch.distributed.init_process_group

    def init(*args, rank, **kwargs):
        if rank == 1:
            Path("starting").write_text(str(os.getpid()))
            os.rename("starting", "1.pid")
            connect(*args, rank=rank, **kwargs)
        while not os.path.exists("1.pid"):
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    torch.distributed.init_process_group = init


def main(front_end, strategy, nodes, result, action=None):
    if not strategy.startswith("stock "):
        lockstep.register()
    strategy = strategy.removeprefix("stock ")
    if action == "own threads":
        torch.set_num_threads(3)
    if action == "die at start-up":
        die_at_start_up()
    if front_end == "fabric":
        fabric = L.Fabric()
        state, rank, used = train_with_fabric(fabric), fabric.global_rank, fabric.strategy
    else:
        task, trainer = train(strategy, 2 // int(nodes), int(nodes), action)
        state, rank, used = weights(task), trainer.global_rank, trainer.strategy
    if rank == 0:
        torch.save({"weights": state, "threads": torch.get_num_threads(), "strategy": repr(used)}, result)
    elif action == "fail late":
        sys.exit(3)


if __name__ == "__main__":
    main(*sys.argv[1:])

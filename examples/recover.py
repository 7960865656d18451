"""A job that survives the loss of a rank, and resumes on as many ranks as it is given.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/recover.py runs/demo --crash-at 25

torchrun starts all ranks again when one dies. Each attempt resumes from the last checkpoint, mid-epoch, and the job
ends with the weights that an uninterrupted one would have.
"""

import argparse
import os
import signal

import lightning as L
import torch
from gpt import VOCABULARY, LanguageModel
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_lockstep as lockstep

GLOBAL_BATCH = 12


class Crash(L.Callback):
    """Stands in for a machine that fails, on the first attempt only."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if is_first_attempt and trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the checkpoints go: a folder, or a URL such as s3://bucket/run")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--crash-at", type=int, help="kill the last rank at this step")
    arguments = parser.parse_args()

    L.seed_everything(0)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    text = torch.randint(VOCABULARY, (15 * GLOBAL_BATCH, 17))
    loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), GLOBAL_BATCH // ranks, shuffle=True)
    saver = ModelCheckpoint(arguments.folder, "latest", every_n_train_steps=10, enable_version_counter=False)
    trainer = L.Trainer(
        strategy=lockstep.FSDPStrategy(),
        accelerator="cpu",
        devices=ranks,
        max_steps=arguments.steps,
        callbacks=[saver, Crash(arguments.crash_at)],
        logger=False,
    )
    latest = f"{arguments.folder.rstrip('/')}/latest.ckpt"
    resumes = get_filesystem(latest).exists(latest)
    trainer.fit(LanguageModel(width=32, context=16), loader, ckpt_path=latest if resumes else None)


if __name__ == "__main__":
    main()

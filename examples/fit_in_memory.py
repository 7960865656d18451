"""A GPT that is too large for DDP, trained with `sharding_strategy="auto"` and no other setting. It needs Linux.

    python examples/fit_in_memory.py --strategy ddp     # runs out of memory, and points to the planner
    python examples/fit_in_memory.py

Each CPU rank caps its own memory, as a container or a GPU would. The planner finds the cap by itself.
"""

import argparse
import resource

import lightning as L
import psutil
from gpt import Corpus, LanguageModel, read_text
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep


class Cap(L.Callback):
    """Once the ranks are connected, each may allocate only so many more bytes."""

    def __init__(self, nbytes):
        self.nbytes = nbytes

    def setup(self, trainer, module, stage):
        weights = sum(parameter.nbytes for parameter in module.parameters())
        limit = psutil.Process().memory_info().data - weights + self.nbytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", choices=["auto", "ddp"], default="auto")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=640, help="the cap for each rank")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    L.seed_everything(0)
    lockstep.register()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=options.devices,
        strategy="ddp" if options.strategy == "ddp" else lockstep.FSDPStrategy(sharding_strategy="auto"),
        callbacks=Cap(options.megabytes * 10**6),
        max_steps=options.steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    model = LanguageModel(blocks=8, width=512, heads=8, learning_rate=3e-4)
    trainer.fit(model, DataLoader(Corpus.from_text(read_text()).train, batch_size=24, shuffle=True))
    trainer.print(f"Training loss: {trainer.callback_metrics['train_loss']:.3f}")


if __name__ == "__main__":
    main()

"""Extra memory and blocked time of saving and loading, beside Lightning's. Run `python -m benchmarks.checkpoints`.

Each contestant gets fresh ranks, takes one AdamW step, and saves through the Trainer. Memory is the rise of a rank's
peak resident set over what it holds anyway, mapped files included. Linux only, as it reads /proc.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import gc
import re
import statistics
import tempfile
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from lightning_lockstep.checkpoint.saving import finish_saving
from tests.support.ranks import run_ranks

RANKS = 2
CONTESTANTS = {
    "lightning-fsdp-full": lambda: ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=False),
    "lightning-fsdp-sharded": lambda: ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=True),
    "lightning-ddp-full": DDPStrategy,
    **{
        f"lockstep-{kind}-{form}": lambda strategy=strategy, form=form: strategy(state_dict_type=form, async_save=True)
        for kind, strategy in (("fsdp", lockstep.FSDPStrategy), ("ddp", lockstep.DDPStrategy))
        for form in ("full", "sharded")
    },
}


class Model(L.LightningModule):
    def __init__(self, blocks, width):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(blocks)))

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for module in (*self.blocks, self.blocks):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def settle():
    """What the process really holds. Memory that the allocator kept would hide a later rise."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS")


@contextlib.contextmanager
def measured(results, name, strategy):
    before = settle()
    Path("/proc/self/clear_refs").write_text("5")
    strategy.barrier()
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    if name in ("async", "fresh"):
        strategy.wait_for_saves()
    peak = resident("VmHWM")
    held = max(before, settle()) if name == "load" else before  # a load is meant to leave state behind
    results.setdefault(name, []).append((seconds, peak - held))


class Measure(L.Callback):
    def __init__(self, path, laps):
        self.path, self.laps, self.results = path, laps, {}

    def on_train_end(self, trainer, module):
        strategy = trainer.strategy
        is_ours = hasattr(strategy, "wait_for_saves")
        module.zero_grad()
        if is_ours:
            strategy.wait_for_saves()  # and for the snapshot's memory, which a real run gets while it trains
        for _ in range(self.laps):
            for mode in ("save", "async") if is_ours else ("save",):
                if is_ours:  # one pair of processes, so that the two take turns
                    strategy._run.options = dataclasses.replace(strategy._run.options, async_save=mode == "async")
                with measured(self.results, mode, strategy):
                    trainer.save_checkpoint(self.path)
        if is_ours:  # only a snapshot that is not there yet shows as a rise
            finish_saving()
            with measured(self.results, "fresh", strategy):
                trainer.save_checkpoint(self.path)
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # as in a new run
        with measured(self.results, "load", strategy):
            trainer._checkpoint_connector.restore(self.path)


def measure(name, path, arguments):
    model, callback = Model(arguments.blocks, arguments.width), Measure(path, arguments.laps)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=CONTESTANTS[name](),
        max_steps=1,
        callbacks=callback,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.randn(RANKS, 4, arguments.width)))
    return weights, callback.results


def cells(ranks, mode):
    """On the worst rank: the median time after the first lap, the most memory, and the first lap's time."""
    if mode not in ranks[0][1]:
        return None
    seconds = max(statistics.median(lap[0] for lap in results[mode][1:] or results[mode]) for _, results in ranks)
    memory = max(lap[1] for _, results in ranks for lap in results[mode]) / ranks[0][0]
    return seconds, memory, max(results[mode][0][0] for _, results in ranks)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CONTESTANTS)}")
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--laps", type=int, default=2)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.contestants) - CONTESTANTS.keys():
        parser.error(f"unknown contestant {unknown.pop()}")
    torch.set_num_threads(1)
    print("| | Save | Its memory | Load | Its memory | Async blocks for | Of a save | The first | Its memory |")
    print("| --- " * 9 + "|")
    for name in arguments.contestants or CONTESTANTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            path = Path(folder).resolve() / "last.ckpt"
            ranks = run_ranks(RANKS, measure, name, path, arguments, init=False, limit=900)
        save, load, background, fresh = (cells(ranks, mode) for mode in ("save", "load", "async", "fresh"))
        row = [name, f"{save[0]:.2f} s", f"{save[1]:.2f}", f"{load[0]:.2f} s", f"{load[1]:.2f}"]
        if background:
            (seconds, _, first), memory = background, fresh[1]
            row += [f"{seconds:.2f} s", f"{seconds / save[0]:.2f}", f"{first / save[0]:.2f}", f"{memory:.2f}"]
        row += [""] * (9 - len(row))
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nMemory is the extra on the worst rank, in multiples of the weights ({ranks[0][0] / 2**20:.0f} MiB).")


if __name__ == "__main__":
    main()

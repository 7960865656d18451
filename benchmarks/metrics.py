"""What a metric's `compute` costs after many batches, against stock torchmetrics under Lightning's DDP."""

import gc
import statistics
import time

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

import lightning_lockstep as lockstep
from benchmarks.figures import Reading, interval_of
from tests.support import platforms
from tests.support.ranks import rank, run_ranks
from tests.support.training import QUIET

_RANKS = 2
_ROWS = 32
_LIMIT = 1.5
_PLATFORMS = {"cpu": "our CPU transports", "native": "the native path"}


class _Scoring(L.LightningModule):
    """It has had its updates before the run, so that a lap takes little more than the `compute`."""

    def __init__(self, batches):
        super().__init__()
        generator = torch.Generator().manual_seed(rank())
        self.auroc = BinaryAUROC(compute_with_cache=False)
        for _ in range(batches):
            self.auroc.update(torch.rand(_ROWS, generator=generator), torch.randint(2, (_ROWS,), generator=generator))

    def validation_step(self, batch):
        pass

    def on_validation_epoch_end(self):
        self.auroc.compute()  # the run's connections are made on first use
        gc.collect()
        self.trainer.strategy.barrier()
        start = time.perf_counter()
        self.score = self.auroc.compute().item()
        self.seconds = time.perf_counter() - start


def _laps(batches, laps):
    """For each lap, our seconds and Lightning's. The two take turns in the same processes."""
    platform = platforms.current()
    module = _Scoring(batches)

    def turn(strategy):
        trainer = L.Trainer(accelerator="cpu", devices=_RANKS, strategy=strategy, **QUIET)
        trainer.validate(module, DataLoader(range(_RANKS)), verbose=False)
        return module.seconds, module.score

    seconds = []
    for _ in range(laps):
        ours, our_score = turn(lockstep.DDPStrategy(**platform.strategy_options()))
        stock, stock_score = turn(DDPStrategy(process_group_backend=platform.backend))
        assert our_score == stock_score
        seconds.append((ours, stock))
    return seconds


def readings(batches=5000, laps=9):
    found = []
    for name, place in _PLATFORMS.items():
        with platforms.using(name):
            by_rank = run_ranks(_RANKS, _laps, batches, laps, init=False, limit=900)
        ours, stock = torch.tensor(by_rank).amax(0).T.tolist()  # of the slower rank
        ratios = [own / theirs for own, theirs in zip(ours, stock, strict=True)]
        label = f"ddp / lightning-ddp, compute() on {place}"
        found.append(Reading.of(label, statistics.median(ratios), _LIMIT, interval_of(ratios)))
        found.append(Reading.of(f"lightning-ddp, seconds of compute() on {place}", statistics.median(stock)))
    return found

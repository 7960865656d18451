"""A callback that says where a run's time went."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_lockstep.comm import CommStats
from lightning_lockstep.context import ParallelContext

_MOVING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_WORTH_ADVICE = 0.2


@dataclass
class RankReport:
    """Seconds by activity and bytes sent by kind of collective, over `steps` training batches."""

    steps: int
    seconds: Any  # a Counter of floats
    sent: Counter[str]
    peak_memory: int

    @property
    def own_seconds(self) -> float:
        return float(self.seconds["compute"] + self.seconds["data"])


class Reporting:
    """Logs each step's time by activity, and prints a table at the end of `fit`. The first step is left out.

    `data` is the time between batches, less validation and the end of an epoch. After `fit`, `ranks` holds the figures.
    """

    def __init__(self) -> None:
        self.ranks: list[RankReport] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(getattr(trainer.strategy, "comm_stats", None), CommStats):
            raise ValueError("TimeReport needs one of our strategies, such as strategy='lockstep_ddp'.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._total = RankReport(-1, Counter(), Counter(), 0)
        self._step = RankReport(1, Counter(), Counter(), 0)
        self._last = _reading(trainer.strategy.comm_stats)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._last = _reading(trainer.strategy.comm_stats)

    on_validation_end = on_train_epoch_start

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step = RankReport(1, Counter(), Counter(), 0)
        self._global_step = trainer.global_step
        self._book(trainer, "data")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._book(trainer, "compute")
        self._total.steps += 1
        stepped = trainer.global_step != self._global_step
        if self._total.steps == 0:
            return
        self._total.seconds.update(self._step.seconds)
        self._total.sent.update(self._step.sent)
        if stepped and trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            metrics = {f"lockstep/{name}_seconds": seconds for name, seconds in self._step.seconds.items()}
            metrics["lockstep/bytes_sent"] = self._step.sent.total()
            metrics["lockstep/peak_memory_bytes"] = _peak_memory(trainer.strategy.root_device)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)  # as Lightning numbers it

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        strategy = trainer.strategy
        self._total.peak_memory = _peak_memory(strategy.root_device)
        context = ParallelContext.current()
        self.ranks = context.control.sync("TimeReport", self._total)
        if trainer.is_global_zero and self._total.steps > 0:
            on_cpu = strategy.root_device.type == "cpu"
            could_compress = (
                not context.group(context.dims.model).shares_memory and strategy.comm_stats.compression_ratio == 1
            )
            lines = [*table(self.ranks), *advice(self.ranks, could_compress)]
            if not on_cpu:
                lines.append("These are the host's times. The device's waits show in torch.profiler.")
            print("\n".join(lines))

    def _book(self, trainer: Any, activity: str) -> None:
        (then, waited, sent), self._last = self._last, _reading(trainer.strategy.comm_stats)
        waits = {kind: seconds - waited[kind] for kind, seconds in self._last[1].items()}
        self._step.seconds.update({activity: self._last[0] - then - sum(waits.values()), **waits})
        self._step.sent.update({kind: count - sent[kind] for kind, count in self._last[2].items()})


def _reading(stats: CommStats) -> tuple[float, dict[str, float], dict[str, int]]:
    counters = stats.by_kind.items()
    return time.monotonic(), {kind: c.seconds for kind, c in counters}, {kind: c.bytes for kind, c in counters}


def table(ranks: list[RankReport]) -> Iterator[str]:
    steps = ranks[0].steps * len(ranks)
    total = sum(rank.seconds.total() for rank in ranks)
    yield f"A training step, as the mean of {ranks[0].steps} steps on {len(ranks)} ranks:"
    yield f"  {'':16}{'ms':>10}{'share':>8}{'MB sent':>10}"
    for name in ("compute", "data", *_MOVING, "agreement"):
        seconds, sent = sum(rank.seconds[name] for rank in ranks), sum(rank.sent[name] for rank in ranks)
        if seconds or sent:
            megabytes = f"{sent / steps / 1e6:10.3f}" if sent else ""
            yield f"  {name:16}{1000 * seconds / steps:10.1f}{seconds / total:8.0%}{megabytes}"
    slowest, fullest = _slowest(ranks), max(range(len(ranks)), key=lambda rank: ranks[rank].peak_memory)
    yield f"Slowest: rank {slowest}, with {1000 * ranks[slowest].own_seconds / ranks[0].steps:.1f} ms of its own work."
    yield f"Peak memory: {ranks[fullest].peak_memory / 2**20:,.0f} MiB, on rank {fullest}."


def advice(ranks: list[RankReport], could_compress: bool) -> Iterator[str]:
    step = max(rank.seconds.total() for rank in ranks)
    slowest = _slowest(ranks)
    lead = (ranks[slowest].own_seconds - min(rank.own_seconds for rank in ranks)) / step
    loading = max(rank.seconds["data"] for rank in ranks) / step
    moving = min(sum(rank.seconds[kind] for kind in _MOVING) for rank in ranks) / step
    if lead > _WORTH_ADVICE:
        yield f"Rank {slowest} holds the others up for {lead:.0%} of a step: look at its data and its hardware."
    if loading > _WORTH_ADVICE:
        yield f"{loading:.0%} of a step passes between batches: try more data loader workers, or saving less often."
    if moving > _WORTH_ADVICE:
        remedy = "compression='bf16', or " * could_compress + "larger batches or accumulate_grad_batches"
        yield f"{moving:.0%} of a step goes into moving tensors: try {remedy}."


def _slowest(ranks: list[RankReport]) -> int:
    return max(range(len(ranks)), key=lambda rank: ranks[rank].own_seconds)


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.accelerator.max_memory_allocated(device))
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

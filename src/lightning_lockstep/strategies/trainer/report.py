"""A callback that says where a run's time went."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lightning_lockstep.comm import CommStats
from lightning_lockstep.context import ParallelContext

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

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

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        _stats(trainer)  # refuses any other strategy

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._total = RankReport(-1, Counter(), Counter(), 0)
        self._step = RankReport(1, Counter(), Counter(), 0)
        self._last = _Counters.of(trainer)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._last = _Counters.of(trainer)

    on_validation_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: object, batch_idx: int
    ) -> None:
        self._step = RankReport(1, Counter(), Counter(), 0)
        self._global_step = trainer.global_step
        self._book(trainer, "data")

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._book(trainer, "compute")
        self._total.steps += 1
        stepped = trainer.global_step != self._global_step
        if self._total.steps == 0:
            return
        self._total.seconds.update(self._step.seconds)
        self._total.sent.update(self._step.sent)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if stepped and every and trainer.global_step % every == 0:
            metrics = {f"lockstep/{name}_seconds": seconds for name, seconds in self._step.seconds.items()}
            metrics["lockstep/bytes_sent"] = self._step.sent.total()
            metrics["lockstep/peak_memory_bytes"] = _peak_memory(trainer.strategy.root_device)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)  # as Lightning numbers it

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        strategy = trainer.strategy
        self._total.peak_memory = _peak_memory(strategy.root_device)
        context = ParallelContext.current()
        self.ranks = context.control.sync("TimeReport", self._total)
        if trainer.is_global_zero and self._total.steps > 0:
            on_cpu = strategy.root_device.type == "cpu"
            could_compress = (
                not context.group(context.dims.model).shares_memory and _stats(trainer).compression_ratio == 1
            )
            lines = [*table(self.ranks), *advice(self.ranks, could_compress)]
            if not on_cpu:
                lines.append("These are the host's times. The device's waits show in torch.profiler.")
            print("\n".join(lines))

    def _book(self, trainer: "Trainer", activity: str) -> None:
        """Add the time since the last call to the step: the waits by their kind, and the rest as `activity`."""
        before = self._last
        now = self._last = _Counters.of(trainer)
        waits = {kind: seconds - before.waited[kind] for kind, seconds in now.waited.items()}
        self._step.seconds.update({activity: now.clock - before.clock - sum(waits.values()), **waits})
        self._step.sent.update({kind: count - before.sent[kind] for kind, count in now.sent.items()})


class _Counters(NamedTuple):
    """The clock, and the seconds waited and bytes sent so far, by kind of collective."""

    clock: float
    waited: dict[str, float]
    sent: dict[str, int]

    @classmethod
    def of(cls, trainer: "Trainer") -> "_Counters":
        by_kind = _stats(trainer).by_kind
        waited = {kind: counter.seconds for kind, counter in by_kind.items()}
        sent = {kind: counter.bytes for kind, counter in by_kind.items()}
        return cls(time.monotonic(), waited, sent)


def _stats(trainer: "Trainer") -> CommStats:
    stats = getattr(trainer.strategy, "comm_stats", None)
    if not isinstance(stats, CommStats):
        raise ValueError("TimeReport needs one of our strategies, such as strategy='lockstep_ddp'.")
    return stats


def table(ranks: list[RankReport]) -> Iterator[str]:
    steps = ranks[0].steps * len(ranks)
    total = sum(rank.seconds.total() for rank in ranks)
    yield f"A training step, as the mean of {ranks[0].steps} steps on {len(ranks)} ranks:"
    yield f"  {'':16}{'ms':>10}{'share':>8}{'MB sent':>10}"
    for name in ("compute", "data", *_MOVING, "agreement"):
        seconds = sum(rank.seconds[name] for rank in ranks)
        sent = sum(rank.sent[name] for rank in ranks)
        if seconds or sent:
            megabytes = f"{sent / steps / 1e6:10.3f}" if sent else ""
            yield f"  {name:16}{1000 * seconds / steps:10.1f}{seconds / total:8.0%}{megabytes}"
    slowest = _slowest(ranks)
    fullest = max(range(len(ranks)), key=lambda rank: ranks[rank].peak_memory)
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
        remedy = "larger batches or accumulate_grad_batches"
        if could_compress:
            remedy = f"compression='bf16', or {remedy}"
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

"""The numbers that a suite publishes, each with its limit."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

import lightning_lockstep as lockstep
from benchmarks.link import GIGABIT


@dataclass(frozen=True)
class Figure:
    """`formula` takes the `Result` of each of `contestants`, and gives one value a lap. Less is better."""

    label: str
    contestants: tuple[str, ...]
    formula: Callable[..., list[float]]
    limit: float | None = None

    def read(self, results):
        """A `Reading`, whose value is None if a contestant did not get far enough."""
        values = self.formula(*(results[name] for name in self.contestants))
        if not values:
            return Reading(self.label, None, None, self.limit, None)
        return Reading.of(self.label, statistics.median(values), self.limit, interval_of(values))


@dataclass
class Reading:
    """`value` is the median over the laps, and `interval` its 90% bootstrap interval: of 3 laps, their range."""

    label: str
    value: float | None
    interval: tuple[float, float] | None
    limit: float | None
    met: bool | None

    @classmethod
    def of(cls, label, value, limit=None, interval=None):
        return cls(label, value, interval, limit, None if limit is None else value <= limit)


def lap_by_lap(formula):
    """Turn a function of the contestants' turns into one of their results. It stops when the first one retires."""
    return lambda *results: list(map(formula, *(result.turns for result in results)))


def step_ratio(name, peer, limit=None):
    return Figure(f"{name} / {peer}, step", (name, peer), lap_by_lap(lambda a, b: a.seconds / b.seconds), limit)


def host_ratio(name, peer):
    ratio = lap_by_lap(lambda a, b: a.host_seconds / b.host_seconds)
    return Figure(f"{name} / {peer}, CPU time of the main thread", (name, peer), ratio)


def extra_milliseconds(name, peer, limit=None):
    difference = lap_by_lap(lambda a, b: 1000 * (a.seconds - b.seconds))
    return Figure(f"{name} - {peer}, ms a step", (name, peer), difference, limit)


def rounds(name, limit=None):
    return Figure(f"{name}, rounds between the hosts per step", (name,), lap_by_lap(lambda turn: turn.rounds), limit)


def all_to_alls(name):
    return Figure(f"{name}, all-to-alls a step", (name,), lap_by_lap(lambda turn: turn.all_to_alls))


def all_to_alls_a_block(deep, shallow, more_blocks, limit=None):
    """Two depths tell the blocks' calls from those that a step makes once."""
    added = lap_by_lap(lambda a, b: (a.all_to_alls - b.all_to_alls) / more_blocks)
    return Figure(f"{deep}, all-to-alls a block and step", (deep, shallow), added, limit)


def all_reduces_a_block(deep, shallow, more_blocks, limit=None):
    added = lap_by_lap(lambda a, b: (a.all_reduces - b.all_reduces) / more_blocks)
    return Figure(f"{deep}, all-reduces a block and step", (deep, shallow), added, limit)


def metered_ratio(name, peer, limit=None):
    ratio = lap_by_lap(lambda a, b: a.metered_bytes / b.metered_bytes)
    return Figure(f"{name} / {peer}, bytes a step", (name, peer), ratio, limit)


def bytes_ratio(name, peer, limit=None):
    ratio = lap_by_lap(lambda a, b: a.link_bytes / b.link_bytes)
    return Figure(f"{name} / {peer}, bytes on the link", (name, peer), ratio, limit)


def loss_gap(name, peer, limit):
    gap = lap_by_lap(lambda a, b: abs(a.loss - b.loss))
    return Figure(f"{name} - {peer}, loss", (name, peer), gap, limit)


def counting_error(name, limit):
    error = lap_by_lap(lambda turn: abs(turn.counted_bytes / turn.link_bytes - 1))
    return Figure(f"{name}, error of comm_stats against the interface", (name,), error, limit)


def step_over_link_time(name, limit=None):
    ratio = lap_by_lap(lambda turn: turn.seconds / (8 * turn.link_bytes / GIGABIT))
    return Figure(f"{name}, step / the time that its bytes need", (name,), ratio, limit)


def growth(large, small, limit=1.0):
    """Bytes are summed over the ranks, because the ranks share the cores that move them."""

    def formula(*results):
        more_ranks = results[0].ranks / results[1].ranks
        return lap_by_lap(lambda a, b: (a.seconds / b.seconds) / (more_ranks * a.counted_bytes / b.counted_bytes))(
            *results
        )

    return Figure(f"{small} to {large}, growth of the step / of the bytes", (large, small), formula, limit)


def memory_ratio(name, peer, limit=None):
    ratio = lap_by_lap(lambda a, b: a.peak_memory / b.peak_memory)
    return Figure(f"{name} / {peer}, peak memory", (name, peer), ratio, limit)


def activations_ratio(name, peer, limit=None):
    ratio = lap_by_lap(lambda a, b: a.activations / b.activations)
    return Figure(f"{name} / {peer}, activations a rank", (name, peer), ratio, limit)


def memory_over_share(name, limit=None):
    def formula(result):
        return [turn.peak_memory / (result.state_bytes / result.ranks) for turn in result.turns[-1:]]

    return Figure(f"{name}, peak memory / its share of the state", (name,), formula, limit)


def memory_over_estimate(name, work):
    def formula(result):
        with torch.device("meta"):
            peak = lockstep.estimate(work.model(), result.ranks)["FULL_SHARD"].peak
        return [turn.peak_memory / peak for turn in result.turns[-1:]]

    return Figure(f"{name}, peak memory / lockstep.estimate's peak", (name,), formula)


def outlives(name, peer):
    def formula(ours, theirs):
        if {ours.status, theirs.status} & {"skipped", "failed"}:
            return []
        return [0 if (ours.status, theirs.status) == ("finished", "out of memory") else 1]

    return Figure(f"{name} trains under a cap that kills {peer} (0: yes, 1: no)", (name, peer), formula, 0)


def interval_of(values):
    if len(values) < 3:
        return None
    draw = random.Random(0)
    medians = [statistics.median(draw.choices(values, k=len(values))) for _ in range(1000)]
    low, *_, high = statistics.quantiles(medians, n=20)
    return low, high

"""Follows a trace as FSDP2 would run it, to find the most that a rank holds beside its state."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lightning_lockstep.planner.rehearsal import Event, Trace

_ROOT = ""


class UnitSizes(NamedTuple):
    """In bytes: the gathered weights, the whole gradients as they are reduced, and this rank's shard of those."""

    gathered: int
    reduced: int
    shard: int


class Habits(NamedTuple):
    """How a mode and a transport treat a unit."""

    reshards: bool
    kept_share: float  # of its weights, as secondary shards
    keeps_memory: bool  # of a buffer or of gathered weights, for the next unit
    is_mixed: bool
    holds_gradients: bool  # whole, while they accumulate
    frees_shards: bool  # of the gradients, before the backward pass
    in_flight: float  # copies of its gradients, from its reduction until the next
    # The bytes of the messages for the coming units.
    ahead_in_forward: float
    ahead_in_backward: float


def activation_peak(trace: Trace) -> float:
    level = peak = 0.0
    for segment in trace:
        peak = max(peak, level + segment.reading.rise)
        level += segment.reading.change
    return peak


def peak_in_passes(
    trace: Trace, units: Mapping[str, UnitSizes], homes: Mapping[str, tuple[str, int]], habits: Habits
) -> float:
    """`homes` has the unit of each sharded parameter that trains, and the bytes in which its gradient arrives."""
    arrivals = ((index, name) for index, (event, name, _) in enumerate(trace) if event is Event.GRADIENT)
    last_arrival = {homes[name][0]: index for index, name in arrivals if name in homes}
    rank, peak = _Rank(units, habits, frozen=units.keys() - last_arrival.keys() - {_ROOT}), 0.0
    for index, (event, name, reading) in enumerate(trace):
        if event is Event.GRADIENT and name in homes:
            path, nbytes = homes[name]
            rank.arrive(path, nbytes)
            if path != _ROOT and last_arrival[path] == index:
                peak = max(peak, rank.reduce(path))
        elif event is Event.LEAVE and name in units:
            rank.leave(name)
        elif event in (Event.FORWARD, Event.BACKWARD) and name in units:
            rank.enter(name, in_backward=event is Event.BACKWARD)
        peak = max(peak, rank.total() + reading.rise)
        rank.activations += reading.change
    return max(peak, rank.reduce(_ROOT))


class _Rank:
    def __init__(self, units: Mapping[str, UnitSizes], habits: Habits, frozen: set[str]) -> None:
        self._units, self._habits, self._frozen = units, habits, frozen
        self._keeps_all = habits.holds_gradients and not habits.reshards
        self._gathered = {path: float(unit.gathered) for path, unit in units.items() if self._keeps_all}
        self._arrived, self._freed = Counter[str](), Counter[str]()
        self.activations = self._in_flight = self._ahead = self._spare = 0.0
        self._in_backward = False
        # `.grad` shows zeros meanwhile. They take the place of the last gradients, unless those keep their memory.
        held = (unit.reduced + unit.shard * (not habits.frees_shards) for unit in units.values())
        self._held = sum(held) * habits.holds_gradients

    def total(self) -> float:
        weights = sum(self._gathered.values()) + self._spare
        gradients = self._held + self._arrived.total() - self._freed.total()
        buffers = self._ahead + self._in_flight
        if self._habits.keeps_memory:
            buffers = max(buffers, self._habits.ahead_in_forward)
        return self.activations + weights + gradients + buffers

    def enter(self, path: str, in_backward: bool) -> None:
        habits, size = self._habits, self._units[path].gathered
        if in_backward and not self._in_backward and habits.frees_shards and not habits.holds_gradients:
            self._freed = Counter({path: unit.shard for path, unit in self._units.items()})
        for done in self._frozen & self._gathered.keys() if in_backward and habits.reshards else ():
            if self._gathered[done] == self._units[done].gathered and not path.startswith(f"{done}."):
                self._release(done)
        if self._gathered.get(path) != size:
            self._spare = 0
        self._gathered[path], self._in_backward = size, in_backward
        self._ahead = habits.ahead_in_backward if in_backward else habits.ahead_in_forward

    def leave(self, path: str) -> None:
        if self._habits.reshards:
            self._release(path)
            self._gathered[path] = self._habits.kept_share * self._units[path].gathered

    def arrive(self, path: str, nbytes: int) -> None:
        if self._habits.is_mixed or not self._habits.holds_gradients:  # or it is added in place
            self._arrived[path] += nbytes

    def reduce(self, path: str) -> float:
        """Returns the most that is held meanwhile."""
        habits, reduced = self._habits, self._units[path].reduced
        before = self.total()
        self._release(path)
        self._in_flight = reduced * habits.in_flight
        self._freed.pop(path, None)
        packed = self.total()
        self._arrived.pop(path, None)
        return max(before, packed)

    def _release(self, path: str) -> None:
        if not self._keeps_all:
            self._gathered.pop(path, None)
            self._spare = self._units[path].gathered if self._habits.keeps_memory else 0

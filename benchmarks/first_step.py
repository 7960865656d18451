"""The first step of a deep model, in which every collective is still checked."""

from benchmarks.figures import step_ratio
from benchmarks.runner import Contestant, run_in_turns
from benchmarks.works import DEEP

_REPEATS = 5


def readings():
    """A process has one first step, so each lap starts the contestants anew."""
    contestants = {name: Contestant(name, DEEP, native=True) for name in ("full-shard", "lightning-fsdp2")}
    results, *others = [run_in_turns(contestants, laps=1, warm_up=0) for _ in range(_REPEATS)]
    for other in others:
        for name, result in other.items():
            results[name].turns += result.turns
            if result.status != "finished":
                results[name].status, results[name].reason = result.status, result.reason
    return [step_ratio("full-shard", "lightning-fsdp2", 1.2).read(results)]

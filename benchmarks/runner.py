"""Keeps every contestant alive in its own processes, and lets them step one at a time.

The speed of a shared machine drifts by more than the differences that matter. Within one lap it barely does, so
contestants are only ever compared lap by lap.
"""

import contextlib
import multiprocessing
import os
import random
import re
import socket
import statistics
import tempfile
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

from benchmarks.contestants import why_unavailable
from benchmarks.link import LinkUnavailable, two_hosts
from benchmarks.worker import RENAMED_GLOO, Worker
from benchmarks.works import REFERENCE, Work

PATIENCE_SECONDS = 600

# glibc then returns each freed block of this size or more to the system. A process reads it as it starts.
_TIGHT_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(64 * 1024)}
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|MemoryError|bad_alloc", re.IGNORECASE)


@dataclass(frozen=True)
class Contestant:
    """`method` is a key of `METHODS`. With `laps`, it retires early: for a slow one whose figure needs less precision.

    `memory_cap` is what each rank may allocate beyond its imports, in bytes. With `native`, CPU tensors travel by
    torch's own collectives, as those of a GPU do, and `pinned` then gives each rank cores of its own.

    `context_parallel_size` ranks take the same batch, and divide its tokens. `tensor_parallel_size` ranks take the
    same batch, and divide the layers.

    With `tight_heap`, freed tensors leave the resident set, and the activations are measured. It needs fresh ranks.
    It slows the step, so a suite that uses it compares no times.

    With `metered`, a `TrafficMeter` counts the collectives that torch carries. That slows the step too.
    """

    method: str
    work: Work = REFERENCE
    ranks: int = 2
    hosts: int = 1
    laps: int | None = None
    memory_cap: int | None = None
    native: bool = False
    pinned: bool = True
    context_parallel_size: int = 1
    tensor_parallel_size: int = 1
    tight_heap: bool = False
    metered: bool = False

    @property
    def shares_batches(self):
        return self.context_parallel_size * self.tensor_parallel_size > 1


@dataclass
class Turn:
    """Times and bytes are for one step. `seconds` runs from the first rank's start to the last one's end."""

    steps: int
    seconds: float
    host_seconds: float  # of CPU, in the busiest rank's main thread
    loss: float  # the mean over the ranks
    link_bytes: float | None  # what the busier host's interface sent
    counted_bytes: float | None  # what the busiest rank's `comm_stats` counted
    rounds: float | None  # between the hosts, as `comm_stats` counted them
    all_to_alls: float | None  # as the meter counted them, or else `comm_stats`
    all_reduces: float | None  # as the meter counted them
    metered_bytes: float | None  # what the meter counted, as the mean over the ranks
    peak_memory: int | None  # of the largest rank, above its size after imports
    activations: int | None  # what the forward pass added to the largest rank's memory
    idle_cpu: float  # the seconds of CPU that the ranks used while they waited for this turn


@dataclass
class Result:
    """`status` is "finished", "skipped", "out of memory" (under a cap) or "failed", for a `reason`."""

    ranks: int
    state_bytes: int
    status: str = "finished"
    reason: str = ""
    turns: list[Turn] = field(default_factory=list)


class _Broken(Exception):
    pass


class _Processes:
    """The processes of one contestant."""

    def __init__(self, contestant, turns, accelerator, start_method, cleanup):
        self.contestant = contestant
        self.link = cleanup.enter_context(two_hosts()) if contestant.hosts > 1 else None
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.processes, self.pipes = [], []
        cleanup.callback(self.stop)
        context, port = multiprocessing.get_context(start_method), free_port()
        for rank in range(contestant.ranks):
            ours, theirs = context.Pipe()
            worker = Worker(
                contestant.method,
                contestant.work,
                rank,
                contestant.ranks,
                contestant.hosts,
                contestant.context_parallel_size,
                contestant.tensor_parallel_size,
                host=self.link and self.link.hosts[rank * contestant.hosts // contestant.ranks],
                port=port,
                device=torch.device(accelerator, None if accelerator == "cpu" else rank),
                turns=turns,
                memory_cap=contestant.memory_cap,
                tight_heap=contestant.tight_heap,
                metered=contestant.metered,
                backend=RENAMED_GLOO if contestant.native and accelerator == "cpu" else None,
                pinned=contestant.pinned,
                runner=theirs,
                log=self.folder / f"rank {rank}",
            )
            process = context.Process(target=worker.run)
            with mock.patch.dict(os.environ, _TIGHT_HEAP if contestant.tight_heap else {}):
                process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def take_turn(self):
        steps = self.contestant.work.steps_per_turn
        sent_before = self._link_counters()
        for pipe in self.pipes:
            with contextlib.suppress(OSError):  # `collect` says why the rank is gone
                pipe.send(None)
        reports = self.collect()
        sent = [after - before for before, after in zip(sent_before, self._link_counters(), strict=True)]
        return Turn(
            steps=steps,
            seconds=(max(report.ended for report in reports) - min(report.started for report in reports)) / steps,
            host_seconds=_largest([report.host_seconds for report in reports], per=steps),
            loss=statistics.fmean(report.loss for report in reports),
            link_bytes=_largest(sent, per=steps),
            counted_bytes=_largest([report.counted_bytes for report in reports], per=steps),
            rounds=_largest([report.rounds for report in reports], per=steps),
            all_to_alls=_largest([report.all_to_alls for report in reports], per=steps),
            all_reduces=_largest([report.all_reduces for report in reports], per=steps),
            metered_bytes=_mean([report.metered_bytes for report in reports], per=steps),
            peak_memory=_largest([report.peak_memory for report in reports]),
            activations=_largest([report.activations for report in reports]),
            idle_cpu=sum(report.idle_cpu for report in reports),
        )

    def collect(self):
        """One message from every rank."""
        messages = {}
        while awaited := [pipe for pipe in self.pipes if pipe not in messages]:
            ready = wait(awaited + [process.sentinel for process in self.processes], PATIENCE_SECONDS)
            if not ready:
                raise _Broken(f"no answer in {PATIENCE_SECONDS} s\n{self._last_words()}")
            try:
                messages.update({pipe: pipe.recv() for pipe in ready if pipe in awaited})
            except (EOFError, OSError):
                raise _Broken(self._last_words()) from None
            if any(source not in awaited for source in ready):
                raise _Broken(self._last_words())
        return list(messages.values())

    def stop(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def _link_counters(self):
        return [host.bytes_sent() for host in self.link.hosts] if self.link else []

    def _last_words(self):
        logs = sorted(self.folder.glob("rank *"))
        return "\n".join(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}" for log in logs)


def run_in_turns(contestants, laps, warm_up=2, accelerator="cpu", fresh=False):
    """Each contestant's `Result`, by name. One that breaks drops out, and the others go on.

    The warm-up turns are not kept: the first makes the optimizer's state, and in the second DDP rebuilds its buckets.
    `fresh` ranks import everything anew. That is slower than a fork, which would blur their resident memory.
    """
    results = {name: Result(entry.ranks, entry.work.state_bytes()) for name, entry in contestants.items()}
    start_method = "spawn" if fresh or accelerator == "cuda" else "fork"
    running = {}

    @contextlib.contextmanager
    def dropping_out(name):
        result = results[name]
        try:
            yield
        except LinkUnavailable as reason:
            result.status, result.reason = "skipped", str(reason)
        except _Broken as reason:
            running.pop(name).stop()
            result.status, result.reason = "failed", str(reason)
            if (cap := contestants[name].memory_cap) and _OUT_OF_MEMORY.search(str(reason)):
                result.status, result.reason = "out of memory", f"a rank needed more than {cap / 1e9:.2f} GB"

    with contextlib.ExitStack() as cleanup:
        for name, contestant in contestants.items():
            if reason := why_unavailable(contestant.method):
                results[name].status, results[name].reason = "skipped", reason
                continue
            with dropping_out(name):
                running[name] = _Processes(contestant, warm_up + laps, accelerator, start_method, cleanup)
                running[name].collect()
                for _ in range(warm_up):
                    running[name].take_turn()
        order = random.Random(0)  # so that nobody always inherits the same rival's caches
        for lap in range(1, laps + 1):
            for name in order.sample(list(running), len(running)):
                with dropping_out(name):
                    results[name].turns.append(running[name].take_turn())
                    if lap == contestants[name].laps:
                        running.pop(name).stop()
    return results


def _largest(values, per=1):
    return max(values) / per if values and None not in values else None


def _mean(values, per):
    return statistics.fmean(values) / per if None not in values else None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

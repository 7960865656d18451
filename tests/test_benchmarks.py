"""The harness itself, on tiny works. No test here says anything about speed."""

import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

from benchmarks import __main__ as command
from benchmarks import checkpoint_scale, checkpoints, figures, metrics
from benchmarks.contestants import METHODS, why_unavailable
from benchmarks.runner import Contestant, Result, Turn, run_in_turns
from benchmarks.suites import SUITES, Suite, enter
from benchmarks.traffic import TrafficMeter
from benchmarks.works import LANGUAGE_MODEL, LONG, MLP, REFERENCE, TENFOLD, gpt, llama, long_work, mixture
from tests.support.libraries import hugging_face
from tests.support.ranks import run_ranks

TINY = gpt(blocks=2, width=64)
TINY_LLAMA = llama(blocks=2, width=32, mlp=64, words=512, tokens=24)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def result(*seconds, ranks=2, status="finished", **measured):
    fields = {
        "loss": 0,
        "link_bytes": None,
        "counted_bytes": None,
        "rounds": None,
        "all_to_alls": None,
        "all_reduces": None,
        "metered_bytes": None,
        "peak_memory": None,
        "activations": None,
        "idle_cpu": 0,
    } | measured
    return Result(ranks, state_bytes=1000, status=status, turns=[Turn(1, value, value, **fields) for value in seconds])


def test_the_works_have_their_published_sizes():
    parameters = [work.state_bytes() / 16 for work in (REFERENCE, TENFOLD, MLP)]
    assert parameters == pytest.approx([25.5e6, 255e6, 100e3], rel=0.02)


@hugging_face
def test_the_llama_works_have_their_published_sizes():
    parameters = [work.state_bytes() / 16 for work in (LANGUAGE_MODEL, LONG)]
    assert parameters == pytest.approx([19.5e6, 4.26e6], rel=0.01)
    shapes = [next(iter(work.loader(0, 2, 1)))[0].shape for work in (LANGUAGE_MODEL, LONG)]
    assert shapes == [(1, 2048), (1, 4096)]


@pytest.mark.slow
def test_importing_the_benchmark_imports_no_optional_library():
    """Lightning comes first, because it imports a part of Transformers by itself, through torchmetrics."""
    program = "import sys, lightning; had = set(sys.modules); import benchmarks.__main__; print(set(sys.modules) - had)"
    added = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent.parent, text=True)
    assert "'benchmarks.works'" in added
    assert not re.findall("'(transformers|deepspeed)", added)


def test_every_figure_has_its_contestants():
    for suite in SUITES.values():
        assert {contestant.method for contestant in suite.contestants.values()} <= METHODS.keys()
        assert {name for figure in suite.figures for name in figure.contestants} <= suite.contestants.keys()


def test_a_figure_is_the_median_of_the_laps_ratios():
    # The ratio of the medians would be 1.5. The peer's fourth lap has no partner.
    results = {"a": result(1, 3, 8), "b": result(2, 1, 10, 2), "absent": result(status="skipped")}
    reading = figures.step_ratio("a", "b", 0.8).read(results)
    assert (reading.value, reading.interval, reading.met) == (0.8, (0.5, 3), True)
    assert figures.step_ratio("a", "b", 0.79).read(results).met is False
    assert figures.step_ratio("a", "absent", 1).read(results).met is None


def test_the_other_formulas():
    results = {
        "small": result(1, link_bytes=62.5e6, counted_bytes=50e6, peak_memory=700),
        "deep": result(1, all_to_alls=66, all_reduces=30, metered_bytes=6, peak_memory=350, activations=100),
        "shallow": result(1, all_to_alls=34, all_reduces=2, metered_bytes=10, activations=400),
        "large": result(1.5, ranks=4, link_bytes=125e6, counted_bytes=75e6),
        "starved": result(status="out of memory"),
        "crashed": result(status="failed"),
    }
    expected = [
        (figures.extra_milliseconds("large", "small", 1), 500),
        (figures.bytes_ratio("small", "large"), 0.5),
        (figures.counting_error("small", 1), 0.2),
        (figures.step_over_link_time("small"), 2),
        (figures.growth("large", "small"), 0.5),
        (figures.memory_over_share("small"), 1.4),
        (figures.memory_ratio("deep", "small"), 0.5),
        (figures.activations_ratio("deep", "shallow"), 0.25),
        (figures.all_to_alls("deep"), 66),
        (figures.all_to_alls_a_block("deep", "shallow", more_blocks=8), 4),
        (figures.all_reduces_a_block("deep", "shallow", more_blocks=4), 7),
        (figures.metered_ratio("deep", "shallow"), 0.6),
        (figures.outlives("small", "starved"), 0),
        (figures.outlives("small", "large"), 1),
        (figures.outlives("starved", "starved"), 1),
        (figures.outlives("small", "crashed"), None),
    ]
    assert [figure.read(results).value for figure, _ in expected] == pytest.approx([value for _, value in expected])


@pytest.mark.slow
def test_contestants_do_the_same_work():
    methods = [
        name for name in METHODS if not re.match("zero|muon|.*(fp16|int8|powersgd|compiled|tensor|expert)", name)
    ]
    contestants = enter(*methods, work=TINY) | {"one process": Contestant("floor", replace(TINY, batch=4), ranks=1)}
    results = run_in_turns(contestants, 2)
    assert {name: result.reason for name, result in results.items() if result.status != "finished"} == {}
    losses = {name: [turn.loss for turn in result.turns] for name, result in results.items()}
    expected = pytest.approx(losses["one process"], abs=1e-5)
    assert [name for name in methods if losses[name] != expected] == ["floor"]  # whose ranks exchange nothing


@pytest.mark.slow
def test_muons_contestants_finish():
    results = run_in_turns(enter(*(name for name in METHODS if name.startswith("muon")), work=TINY), 1)
    assert [result.status for result in results.values()] == ["finished"] * 4


@pytest.mark.slow
@pytest.mark.skipif(bool(why_unavailable("zero-2")), reason=str(why_unavailable("zero-2")))
def test_deepspeed_does_the_same_work():
    results = run_in_turns(enter("lightning-ddp", "zero-2", "zero-3", work=TINY), 1)
    expected, *others = (result.turns[0].loss for result in results.values())
    assert others == pytest.approx([expected] * 2, abs=1e-5)


def check_one_processes_losses(contestants, batch, work=TINY_LLAMA):
    alone = Contestant("floor", replace(work, batch=batch), ranks=1)
    results = run_in_turns(contestants | {"one process": alone}, 2)
    assert {name: result.reason for name, result in results.items() if result.status != "finished"} == {}
    losses = {name: [turn.loss for turn in result.turns] for name, result in results.items()}
    assert losses == dict.fromkeys(results, pytest.approx(losses["one process"], abs=1e-5))
    return results


@pytest.mark.slow
@hugging_face
def test_contestants_do_the_same_work_on_llama():
    methods = ("full-shard-deferred", "full-shard", "lightning-fsdp2")
    two_groups = enter("full-shard", tag="@2x2", work=TINY_LLAMA, native=True, ranks=4, context_parallel_size=2)
    check_one_processes_losses(enter(*methods, work=TINY_LLAMA, native=True) | two_groups, batch=2)


@pytest.mark.slow
@hugging_face
@pytest.mark.parametrize("method", ["ddp", "full-shard", "zero-0-ulysses", "zero-3-ulysses"])
def test_ranks_that_split_a_sequence_do_one_processes_work(method):
    if reason := why_unavailable(method):
        pytest.skip(reason)
    check_one_processes_losses(enter(method, work=TINY_LLAMA, native=True, context_parallel_size=2), batch=1)


@pytest.mark.slow
@hugging_face
def test_ranks_that_split_the_layers_do_one_processes_work():
    methods = [name for name in METHODS if "tensor" in name]
    contestants = enter(*methods, work=TINY_LLAMA, native=True, tensor_parallel_size=2, metered=True)
    results = check_one_processes_losses(contestants, batch=1)
    all_reduces = {name: results[name].turns[0].all_reduces for name in methods}
    assert all_reduces["lightning-tensor"] == all_reduces["transformers-tensor"] == 2 * 7 + 2  # embedding and head
    assert 2 * 4 <= all_reduces["tensor-parallel"] < 2 * 7


@pytest.mark.slow
@hugging_face
def test_ranks_that_keep_their_experts_do_one_processes_work():
    work = mixture(tokens=24, width=32, experts=4, picks=2)
    methods = ("expert-parallel", "transformers-experts", "full-shard")
    results = check_one_processes_losses(enter(*methods, work=work, native=True, metered=True), batch=2, work=work)
    assert [results[name].turns[0].all_to_alls for name in methods] == [10, 10, 0]
    gathering = results["full-shard"].turns[0]
    assert gathering.metered_bytes == pytest.approx(gathering.counted_bytes, rel=0.01)


def test_the_meter_counts_plain_and_functional_collectives_alike():
    def main():
        values, rank = torch.ones(6), dist.get_rank()
        mesh = init_device_mesh("cpu", (3,))
        collectives = [
            lambda: dist.all_reduce(values),
            lambda: DTensor.from_local(values, mesh, [Partial()]).full_tensor().sum(),
            lambda: dist.all_gather([torch.empty(6) for _ in range(3)], values),
            lambda: DTensor.from_local(values, mesh, [Shard(0)]).full_tensor().sum(),
            lambda: dist.reduce_scatter(torch.empty(2), list(values.chunk(3))),
            lambda: dist.all_to_all_single(torch.empty(3 * (rank + 1)), values, [rank + 1] * 3, [1, 2, 3]),
        ]
        counts = []
        for collective in collectives:
            with TrafficMeter() as meter:
                collective()
            counts.append((*meter.calls.elements(), meter.bytes))
        with TrafficMeter(), pytest.raises(NotImplementedError, match="cannot count the bytes of reduce"):
            dist.reduce(values, 0)
        return counts

    for rank, counts in enumerate(run_ranks(3, main)):
        evenly = [("allreduce", 32)] * 2 + [("allgather", 48)] * 2 + [("reducescatter", 16)]
        assert counts == [*evenly, ("alltoall", 4 * (5 - rank))]


@pytest.mark.slow
@linux_only
@hugging_face
def test_a_tight_heap_shows_activations_that_follow_the_length():
    lengths = {"short": 512, "long": 1024}
    contestants = {
        name: Contestant("floor", long_work(blocks=4, tokens=tokens), ranks=1, tight_heap=True)
        for name, tokens in lengths.items()
    }
    results = run_in_turns(contestants, 1, warm_up=1, fresh=True)
    assert figures.activations_ratio("long", "short").read(results).value == pytest.approx(2, rel=0.1)


def test_contestants_take_turns_and_a_broken_one_drops_out(monkeypatch, tmp_path):
    def nap(worker):
        worker.loss = 0
        for step in range(99):
            worker.before_step()
            if worker.method == "broken" and (worker.rank, step) == (1, 3):
                raise ValueError("a flat tyre")
            start = time.monotonic()
            time.sleep(0.01 * (1 + worker.rank))
            with open(tmp_path / "steps", "a") as steps:
                print(start, time.monotonic(), worker.method, file=steps)

    for name in ("steady", "retiring", "broken"):
        monkeypatch.setitem(METHODS, name, nap)
    results = run_in_turns(enter("steady", "broken", work=TINY) | enter("retiring", work=TINY, laps=2), laps=4)
    assert multiprocessing.active_children() == []
    assert {name: len(result.turns) for name, result in results.items()} == {"steady": 4, "broken": 1, "retiring": 2}
    assert [result.status for result in results.values()] == ["finished", "failed", "finished"]
    assert "ValueError: a flat tyre" in results["broken"].reason
    assert all(turn.seconds >= 0.02 for turn in results["steady"].turns)  # the slower rank's
    steps = [(float(a), float(b), name) for a, b, name in map(str.split, (tmp_path / "steps").read_text().splitlines())]
    assert not [(a, b) for a in steps for b in steps if a[2] != b[2] and a[0] < b[0] < a[1]]


@linux_only
def test_memory_is_measured_and_capped(monkeypatch):
    def hoard(worker):
        worker.loss = 0
        while True:
            worker.before_step()
            torch.ones(200_000_000, dtype=torch.uint8)

    monkeypatch.setitem(METHODS, "hoard", hoard)
    caps = {"roomy": 300_000_000, "tight": 100_000_000}
    results = run_in_turns(
        {name: Contestant("hoard", TINY, 1, memory_cap=cap) for name, cap in caps.items()}, 1, warm_up=0
    )
    assert results["roomy"].turns[0].peak_memory == pytest.approx(200e6, rel=0.1)
    assert results["tight"].status == "out of memory"


def test_the_link_counts_bytes_and_can_be_cut(link):
    def talk():
        first, second = link.hosts
        first.enter()
        with socket.create_server((first.address, 5000)) as server:
            second.enter()
            with socket.create_connection((first.address, 5000)) as client, server.accept()[0] as peer:
                for _ in range(20):
                    client.sendall(bytes(50_000))
                    peer.recv(50_000, socket.MSG_WAITALL)
                link.cut()
                client.sendall(b"anybody there?")
                peer.settimeout(0.2)
                with pytest.raises(TimeoutError):
                    peer.recv(1)

    home = os.readlink("/proc/thread-self/ns/net")
    run_ranks(1, talk, init=False, limit=20)
    assert link.hosts[1].bytes_sent() == pytest.approx(1e6, rel=0.05)
    assert link.hosts[0].bytes_received() == pytest.approx(1e6, rel=0.05)
    assert link.hosts[0].bytes_sent() < 5e4
    assert os.readlink("/proc/thread-self/ns/net") == home


@pytest.mark.slow
@pytest.mark.usefixtures("link")
def test_two_hosts_send_their_gradients_over_the_link():
    work = gpt(blocks=2, width=128)
    results = run_in_turns(enter("ddp", "ddp-fp16", "ddp-powersgd", "hybrid-powersgd", work=work, hosts=2), 1)
    assert {name: result.reason for name, result in results.items() if result.status != "finished"} == {}
    dense, halved, *low_rank = (result.turns[0] for result in results.values())
    gradient_bytes = work.state_bytes() / 4
    assert [dense.link_bytes, dense.counted_bytes] == pytest.approx([gradient_bytes] * 2, rel=0.05)
    assert halved.link_bytes == pytest.approx(gradient_bytes / 2, rel=0.05)
    assert all(turn.link_bytes < gradient_bytes / 5 for turn in low_rank)


def test_without_a_link_its_contestants_are_skipped_with_the_reason(monkeypatch):
    monkeypatch.setenv("PATH", "")
    [result] = run_in_turns(enter("ddp", work=TINY, hosts=2), 1).values()
    assert result.status == "skipped"
    assert ("iproute2" if sys.platform == "linux" else "Linux") in result.reason


def test_the_command_prints_writes_and_draws(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    limits = [figures.step_ratio("lightning-ddp", "floor", limit) for limit in (0, 1e9)]
    contestants = enter("floor", "lightning-ddp", "fsdp1", work=TINY)
    monkeypatch.setitem(
        SUITES, "tiny-one", Suite("Tiny", contestants, [*limits, figures.step_ratio("fsdp1", "floor")], 9)
    )
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.svg")]
    assert command.main(["tiny", "--laps", "3", "--only", "floor", "lightning-ddp", *files]) == 0
    printed = capsys.readouterr().out
    assert "MISSED" in printed
    assert "1 met, 1 missed" in printed
    assert "fsdp1" not in printed
    written = json.loads((tmp_path / "out.json").read_text())["suites"]["tiny-one"]
    assert [len(result["turns"]) for result in written["results"].values()] == [3, 3]
    assert f"{written['readings'][0]['value']:.3f}" in printed
    assert "lightning-ddp" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("refrence", "Choose from: reference"),
        ("mlp --only zero-2", "Choose from: ddp floor lightning-ddp"),
        ("--laps 0", "1 or more"),
        ("--json no/such/folder/out.json", "a folder that exists"),
        ("--plot out.txt", ".png"),
    ],
)
def test_bad_options_fail_before_anything_runs(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.parse(arguments.split())
    assert message in capsys.readouterr().err


def test_gpu_runs_fit_the_gpus_that_there_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    suites = {name: command.on_gpus(suite, 4) for name, suite in SUITES.items()}
    assert {contestant.ranks for contestant in suites["reference"].contestants.values()} == {4}
    assert {contestant.ranks for contestant in suites["long-memory"].contestants.values()} == {2}
    assert {contestant.ranks for contestant in suites["tensor-time"].contestants.values()} == {2}
    assert {figure.limit for figure in suites["reference"].figures} == {None}
    skipped = {name for name, suite in suites.items() if command.why_skipped(suite, "cuda")}
    assert skipped - {name for name in SUITES if name.startswith("planner")} == {
        "first-step",
        "link",
        "metrics",
        "nodes",
        "quality",
        "scale-hosts",
        "scale-8",
        "safeguards-8",
    }


def test_the_metrics_benchmark_compares_equal_scores_on_both_paths():
    readings = metrics.readings(batches=3, laps=1)
    assert [reading.limit for reading in readings] == [1.5, None, 1.5, None]
    assert all(reading.value > 0 for reading in readings)


@linux_only
def test_a_checkpoint_is_listed_and_indexed_for_fake_ranks():
    (seconds,) = run_ranks(1, checkpoint_scale.seconds_for, 64, init=False)
    assert [each > 0 for each in seconds] == [True] * 4


@linux_only
def test_the_checkpoint_benchmark_fills_its_row(capsys):
    checkpoints.main(["lockstep-fsdp-sharded", "--blocks", "1", "--width", "16", "--laps", "1"])
    row = capsys.readouterr().out.splitlines()[2]
    assert row.startswith("| lockstep-fsdp-sharded |")
    assert len(re.findall(r"\d\.\d\d", row)) == 8

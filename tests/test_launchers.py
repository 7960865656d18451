"""Every way to start a job, for real. Each fresh process takes seconds to import, so most of these are marked slow."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_lockstep as lockstep
from tests.support import job
from tests.support.ranks import free_port, in_process
from tests.support.training import weights

ROOT = Path(__file__).parent.parent
JOB = job.__file__
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    return in_process(lambda: weights(job.train("auto", devices=1)[0]))


@pytest.fixture
def start(tmp_path):
    """Starts commands in a scratch folder, and ends whatever is left of them after the test."""
    started = []

    def start(*command, host=None, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")])}
        environment |= {"GLOO_SOCKET_IFNAME": host.interface if host else "lo" if sys.platform == "linux" else "lo0"}
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=tmp_path,
            env=environment | {name: str(value) for name, value in variables.items()},
            stdout=(tmp_path / "output").open("a"),
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=host and host.enter,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture
def finish(tmp_path):
    def finish(*processes):
        assert [process.wait(240) for process in processes] == [0] * len(processes), (tmp_path / "output").read_text()

    return finish


@pytest.fixture
def check(tmp_path, expected, finish):
    def check(*processes, threads=None):
        finish(*processes)
        result = torch.load(tmp_path / "result")
        torch.testing.assert_close(result["weights"], expected, atol=1e-5, rtol=0)
        assert "lightning_lockstep" in result["strategy"]
        assert result["threads"] == threads if threads else result["threads"] <= max(1, CORES // 2)

    return check


def test_a_plain_script_keeps_the_users_threads(start, check):
    check(start(sys.executable, JOB, "trainer", "fsdp", 1, "result", "own threads"), threads=3)


@slow
def test_torchrun(start, check):
    check(start(*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", JOB, "trainer", "ddp", 1, "result"))


@slow
def test_torchrun_on_two_hosts(start, check, link):
    options = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={link.hosts[0].address}", "--master-port=29500"]
    nodes = [
        start(
            *TORCHRUN,
            *options,
            f"--node-rank={node}",
            JOB,
            "trainer",
            "fsdp",
            2,
            "result",
            host=host,
            OMP_NUM_THREADS=1,
        )
        for node, host in enumerate(link.hosts)
    ]
    check(*nodes)


@slow
@pytest.mark.parametrize(("action", "threads"), [("", None), ("own threads", 3)])
def test_fabric_run(start, check, action, threads):
    options = ["--strategy=fsdp", "--accelerator=cpu", "--devices=2", f"--main-port={free_port()}"]
    command = [Path(sys.executable).with_name("fabric"), "run", *options, JOB, "fabric", "", 1, "result", action]
    check(start(*command), threads=threads)


@slow
def test_slurm(start, check):
    shared = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NODEID": 0, "SLURM_JOB_ID": 1}
    shared |= {"SLURM_JOB_NAME": "test", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, JOB, "trainer", "fsdp", 1, "result"]
    check(*(start(*command, SLURM_PROCID=task, SLURM_LOCALID=task, **shared) for task in range(2)))


@pytest.mark.parametrize("strategy", [lockstep.DDPStrategy, lockstep.FSDPStrategy])
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow)])
def test_trained_weights_return_to_the_parent(strategy, method, expected):
    def work():
        task, _ = job.train(strategy(start_method=method))
        return dict(task.state_dict())

    torch.testing.assert_close(in_process(work), expected, atol=1e-5, rtol=0)


def test_fabric_forks_too(expected):
    def work():
        strategy = lockstep.fabric.FSDPStrategy(start_method="fork")
        L.Fabric(strategy=strategy, accelerator="cpu", devices=2).launch(save)
        return torch.load("result")

    def save(fabric):
        fabric.save("result", job.train_with_fabric(fabric))

    result = in_process(work)
    torch.testing.assert_close({name: result[name] for name in expected}, expected, atol=1e-5, rtol=0)


@slow
def test_a_notebook(start, check, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    cells = ["from tests.support import job", "job.main('trainer', 'ddp_notebook', 1, 'result')"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, tmp_path / "train.ipynb")
    run = "import nbclient, nbformat; nbclient.execute(nbformat.read('train.ipynb', 4))"
    check(start(sys.executable, "-c", run, OMP_NUM_THREADS=1))


@slow
def test_rank_zero_does_not_exit_with_0_over_a_failed_rank(start):
    assert start(sys.executable, JOB, "trainer", "ddp", 1, "result", "fail late").wait(240) != 0


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("action", "words"), [("kill rank 0", "Rank 0 died"), ("die at start-up", "during start-up")])
def test_no_orphan_outlives_rank_zero(start, tmp_path, action, words):
    assert start(sys.executable, JOB, "trainer", "ddp", 1, "result", action).wait(240) == -signal.SIGKILL
    command_line = Path(f"/proc/{(tmp_path / '1.pid').read_text()}/cmdline")
    deadline = time.monotonic() + 10
    with contextlib.suppress(OSError):
        while command_line.read_bytes():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert words in (tmp_path / "output").read_text()


@slow
@pytest.mark.parametrize(
    ("name", "rank", "status"), [("ddp", 0, 0), ("ddp", 1, 1), ("ddp_fork", 0, 1), ("ddp_fork", 1, 1)]
)
def test_after_sigterm_the_exit_status_is_lightnings(start, tmp_path, name, rank, status):
    lightning_hangs = (name, rank) == ("ddp_fork", 0)
    for strategy in [name] if lightning_hangs else [name, f"stock {name}"]:
        job = start(sys.executable, JOB, "trainer", strategy, 1, "result", f"terminate rank {rank}")
        assert job.wait(90) == status, (tmp_path / "output").read_text()


@slow
def test_a_job_recovers_with_its_checkpoints_on_s3(start, finish, tmp_path, bucket):
    def run(folder, *arguments):
        options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
        finish(start(*TORCHRUN, *options, ROOT / "examples" / "recover.py", f"{bucket}/{folder}", *arguments))
        return dict(in_process(lockstep.load_checkpoint, f"{bucket}/{folder}/latest.ckpt")["state_dict"])

    torch.testing.assert_close(run("killed", "--crash-at=25"), run("whole"), atol=0, rtol=0)
    assert (tmp_path / "output").read_text().count("Restored all states") == 1


@slow
def test_a_job_recovers_by_itself_and_on_fewer_ranks(start, finish, tmp_path):
    def run(folder, ranks, *arguments):
        options = [f"--nproc-per-node={ranks}", "--max-restarts=1", f"--master-port={free_port()}"]
        finish(start(*TORCHRUN, *options, ROOT / "examples" / "recover.py", folder, *arguments))
        return dict(torch.load(tmp_path / folder / "latest.ckpt")["state_dict"])

    whole = run("whole", 2)
    torch.testing.assert_close(run("killed", 2, "--crash-at=25"), whole, atol=0, rtol=0)
    assert (tmp_path / "output").read_text().count("Restored all states") == 1
    run("shrunk", 2, "--steps=20")
    # Adam magnifies rounding in the key biases, whose true gradient is zero.
    shrunk = {name: value for name, value in run("shrunk", 1).items() if "query_key_value.bias" not in name}
    torch.testing.assert_close(shrunk, {name: whole[name] for name in shrunk}, atol=1e-4, rtol=0)

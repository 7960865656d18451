"""Runs a function on real ranks. They are forked, because importing torch and Lightning takes five seconds."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection

from benchmarks.scheduling import spare_gloo_its_spinning
from lightning_lockstep import Safeguards
from lightning_lockstep.context import ParallelContext
from tests.support import platforms


@dataclass
class Outcome:
    """How one rank ended. `error` is a traceback; `ended` is on the clock of `time.monotonic`."""

    value: object
    error: str | None
    exit_code: int
    output: str
    ended: float


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(size, function, *args, **options):
    """Each rank's result of `function(*args)`. Fails if any rank does."""
    outcomes = launch(size, function, *args, **options)
    failed = [
        f"--- rank {rank} ended with code {outcome.exit_code}\n{outcome.error or ''}\n{outcome.output[-3000:]}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error or outcome.exit_code
    ]
    assert not failed, "\n".join(failed)
    return [outcome.value for outcome in outcomes]


def launch(size, function, *args, limit=90, init=True, nodes=1, before=None):
    """Each rank's `Outcome`. Fails if a rank is still there after `limit` seconds.

    Ranks see the environment that torchrun would give them, and share a temporary working folder. With `init` they
    start in a process group; without it, Lightning makes one. `before(rank)` runs first, and may move the rank into a
    network namespace. Tensors come back on the CPU.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "work").mkdir()

        def main(rank):
            os.setpgid(0, 0)
            spare_gloo_its_spinning()
            # Autograd's threads would race to rebuild the thread pool that the fork has lost.
            torch.set_num_threads(torch.get_num_threads())
            _redirect_output(folder / f"{rank}.log")
            os.chdir(folder / "work")
            os.environ.update(_environment(rank, size, nodes, port))
            try:
                if before:
                    before(rank)
                if rank == 0 and not before:
                    _host_store_on(listener)
                else:
                    listener.close()
                platform = platforms.current()
                platform.enter()
                if init:
                    if platform.device_type != "cpu":
                        torch.accelerator.set_device_index(device())
                    dist.init_process_group(platform.backend, timeout=timedelta(seconds=limit))
                result = (_on_cpu(function(*args)), None)
                platform.leave()
            except BaseException:
                (folder / f"{rank}.result").write_bytes(pickle.dumps((None, traceback.format_exc())))
                sys.excepthook(*sys.exc_info())
                sys.exit(1)
            (folder / f"{rank}.result").write_bytes(pickle.dumps(result))

        processes = [context.Process(target=main, args=(rank,)) for rank in range(size)]
        with listener:
            if before:  # rank 0 will listen for itself, perhaps on another network
                listener.close()
            for process in processes:
                process.start()
        ended = _wait_for(processes, limit)
        outcomes = [_outcome(folder, rank, process, ended) for rank, process in enumerate(processes)]
    hung = [rank for rank in range(size) if rank not in ended]
    assert not hung, f"ranks {hung} still ran after {limit} s\n" + "\n".join(map(_where_it_hangs, outcomes))
    return outcomes


def in_process(function, *args):
    """`function(*args)` in one fresh process: the reference. The test process itself must never run a backward pass,
    because autograd's threads do not survive a fork."""
    return run_ranks(1, function, *args, init=False, before=_leave_cluster)[0]


def rank():
    return int(os.environ.get("RANK", 0))


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def device():
    return platforms.current().device(rank())


def open_world(timeout=None, shared_memory=True):
    """Connect the ranks anew, as a run does, for CPU tensors."""
    context = ParallelContext.start(torch.device("cpu"), Safeguards(), timeout, shared_memory)
    context.group(context.dims.model)
    return context.world


def _on_cpu(value):
    if platforms.current().device_type == "cpu":
        return value
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.detach().cpu())


def _host_store_on(listener):
    """A rank that finds nobody listening yet would sleep for longer than most tests take."""

    def store(*args, **kwargs):
        return dist.TCPStore(*args, **kwargs, master_listen_fd=os.dup(listener.fileno()))

    sys.modules["torch.distributed.rendezvous"].TCPStore = store


def _where_it_hangs(outcome):
    return outcome.output.rpartition("Current thread")[2][:3000]


def _environment(rank, size, nodes, port):
    per_node = size // nodes
    values = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": rank // per_node,
        "TORCHELASTIC_RUN_ID": "test",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": torch.get_num_threads(),
    }
    return {name: str(value) for name, value in values.items()}


def _leave_cluster(rank):
    platforms.select("cpu")
    # It stands for a user's fresh process. A CUDA build marks it, if pytest's looked for a GPU and found no driver.
    torch.cuda._is_in_bad_fork = lambda: False
    for name in _environment(0, 1, 1, 0).keys() - {"GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS"}:
        del os.environ[name]


def _redirect_output(path):
    import faulthandler
    import logging
    import warnings

    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    faulthandler.register(signal.SIGUSR2, sys.stderr)
    # pytest would keep warnings and log records in this process's memory.
    warnings.showwarning = lambda *warning: print(warnings.formatwarning(*warning[:4]), file=sys.stderr)
    logging.root.handlers.clear()
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler:
                handler.stream = sys.stderr


def _wait_for(processes, limit):
    deadline = time.monotonic() + limit
    ended = {}
    while len(ended) < len(processes) and time.monotonic() < deadline:
        wait([process.sentinel for process in processes if process.is_alive()], timeout=0.02)
        for rank, process in enumerate(processes):
            if not process.is_alive():
                ended.setdefault(rank, time.monotonic())
    if len(ended) < len(processes):
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR2)  # prints where it hangs
        time.sleep(0.5)
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return ended


def _outcome(folder, rank, process, ended):
    result = folder / f"{rank}.result"
    value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, None)
    output = (folder / f"{rank}.log").read_text(errors="replace")
    return Outcome(value, error, process.exitcode, output, ended.get(rank, float("inf")))

"""Looks at the first batches of a loader, without the loader noticing.

They are read in a forked process, as a loader's workers read them. So whatever reading changes in a dataset, in a
collate function or in a global variable is thrown away, and the data is not copied.
"""

import contextlib
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_lockstep.planner.step import size_of

_BATCHES = 4
# The fork has none of the threads that a loader may wait for.
_PATIENCE_SECONDS = 60


class _BatchOrError(NamedTuple):
    """What the forked process sends."""

    batch: object = None
    error: str = ""


def largest_of_first_batches(loader: Iterable[object]) -> object:
    """The batch with the most elements among the loader's first few. If it gives none, a RuntimeError says why."""
    if not hasattr(os, "fork"):
        raise RuntimeError("this system cannot fork a process")
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the time limit covers
        reader = os.fork()
    if not reader:
        _send_batches(loader, sender)
    sender.close()
    batches = []
    obstacle = f"it gave no batch, or none within {_PATIENCE_SECONDS} s"
    try:
        with receiver, contextlib.suppress(EOFError):
            while receiver.poll(_PATIENCE_SECONDS):
                message: _BatchOrError = pickle.loads(receiver.recv_bytes())
                if message.error:
                    obstacle = message.error
                else:
                    batches.append(message.batch)
    finally:
        os.kill(reader, signal.SIGKILL)
        os.waitpid(reader, 0)
    if not batches:
        raise RuntimeError(obstacle)
    return max(batches, key=size_of)


def _send_batches(loader: Iterable[object], sender: Connection) -> NoReturn:
    """All that the forked process does."""
    try:
        gc.freeze()  # the parent's garbage may own files and processes
        _cut_off_descriptors(keep={1, 2, sender.fileno()})
        torch.set_num_threads(1)
        for batch in itertools.islice(_with_one_new_worker(loader), _BATCHES):
            # A view would take its whole dataset along.
            own = apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True)
            sender.send_bytes(pickle.dumps(_BatchOrError(own)))
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]  # a worker's error begins with its traceback
        sender.send_bytes(pickle.dumps(_BatchOrError(error=f"in a process of its own it fails with {cause!r}")))
    finally:
        os._exit(0)


def _cut_off_descriptors(keep: set[int]) -> None:
    """Make the inherited files, pipes and sockets unreadable: reading one would take its data from the parent."""
    unreadable = os.open("/", os.O_RDONLY)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - keep - {unreadable}:
        os.dup2(unreadable, descriptor)


def _with_one_new_worker(loader: Iterable[object]) -> Iterable[object]:
    """A copy of a DataLoader with one worker at most. A dataset may count on `worker_init_fn` and `get_worker_info`."""
    if not isinstance(loader, DataLoader):
        return loader
    twin = copy.copy(loader)
    vars(twin).update(num_workers=min(loader.num_workers, 1), persistent_workers=False, pin_memory=False)
    if twin.num_workers:
        twin.multiprocessing_context = "fork"
    return twin

"""Looks at the first batches of a loader, without the loader noticing."""

import io
import itertools
import pickle
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_lockstep.numerics.randomness import keeping_random_state
from lightning_lockstep.planner.step import size_of

_BATCHES = 4
# Data and code, which reading does not change.
_SHARED = (Tensor, np.ndarray, nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType)


def largest_of_first_batches(loader: Any, device: torch.device) -> Any:
    """It reads from a copy. A loader that holds an open file, a queue or a running generator cannot be copied."""
    twin = _private_copy(loader)
    if isinstance(twin, DataLoader):
        twin.num_workers, twin.timeout, twin.pin_memory = 0, 0, False
    with keeping_random_state(device):
        return max(itertools.islice(twin, _BATCHES), key=size_of)


def _private_copy(value: Any) -> Any:
    """A deep copy would take all of a dataset's arrays along."""
    shared: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, _SHARED):
                return None
            shared.append(item)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    Writer(stream := io.BytesIO()).dump(value)
    stream.seek(0)
    return Reader(stream).load()

"""The state of a rank's random generators, as plain values and tensors."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_lockstep.checkpoint.tree import map_leaves


def random_state(device: torch.device, loaders: Iterable[object] = ()) -> dict[str, Any]:
    """Of Python, NumPy and torch, and of the generators that `loaders` and their samplers were given."""
    version, words, gaussian = random.getstate()
    state = {
        "python": (version, torch.tensor(words, device="cpu"), gaussian),
        "numpy": map_leaves(_array_to_list, np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "loaders": [generator.get_state() for generator in _generators(loaders)],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device, loaders: Iterable[object] = ()) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for generator, saved in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(saved)
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


def _array_to_list(keys: object, value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _generators(loaders: Iterable[object]) -> list[torch.Generator]:
    found = []
    for loader in loaders:
        sampler, batch_sampler = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
        for owner in (loader, sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                found.append(generator)
    return found

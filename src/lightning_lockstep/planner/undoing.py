"""Takes back what the user's code does to an object, and to the containers and helpers that the object holds."""

import contextlib
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Larger ones hold data, which a step only reads.
_MOST_ITEMS, _LARGEST_ARRAY = 1000, 2**20
_FOREIGN = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_lockstep", *sys.stdlib_module_names}
_OF_THREADS = (type(threading.Lock()), type(threading.RLock()), threading.Thread)
_CONTAINERS = (list, deque, set)


@contextlib.contextmanager
def undoing_changes(*owners: object) -> Iterator[None]:
    restorers = [restore for value in held_by(owners) if (restore := _restorer(value))]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def held_by(owners: Iterable[object]) -> Iterator[Any]:
    """Their `__dict__`s, and all that those lead to."""
    pending: list[Any] = [vars(owner) for owner in owners]
    seen, attributes = {}, set(map(id, pending))
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, (dict, tuple, *_CONTAINERS)):
            if len(value) <= _MOST_ITEMS or id(value) in attributes:
                pending.extend(value.values() if isinstance(value, dict) else value)
        elif _is_helper(value):
            pending.append(vars(value))


def _is_helper(value: Any) -> bool:
    """Not an object that other threads write to, such as a logger's client: we would undo their work."""
    if isinstance(value, Tensor | type) or not type(value).__dictoffset__:
        return False
    is_foreign = str(type(value).__module__).partition(".")[0] in _FOREIGN and type(value) is not types.SimpleNamespace
    return not is_foreign and not any(isinstance(item, _OF_THREADS) for item in vars(value).values())


def _restorer(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, dict):
        return partial(_restore_items, value, list(value.items()))
    if isinstance(value, _CONTAINERS):
        return partial(_restore_elements, value, list(value))
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_ARRAY:
        return None if isinstance(value, np.memmap) else partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None


def _restore_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if [(id(key), id(item)) for key, item in mapping.items()] != [(id(key), id(item)) for key, item in items]:
        mapping.clear()
        for key, item in items:
            mapping[key] = item


def _restore_elements(container: Any, elements: list[Any]) -> None:
    if len(container) != len(elements) or any(now is not then for now, then in zip(container, elements, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(elements)

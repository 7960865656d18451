"""Takes back what the user's code does to an object, and to the containers and helpers that the object holds."""

import contextlib
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

# Larger ones hold data, which a step only reads.
_MOST_ITEMS = 1000
_LARGEST_ARRAY = 2**20
_FOREIGN = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_lockstep", *sys.stdlib_module_names}
_OF_THREADS = (type(threading.Lock()), type(threading.RLock()), threading.Thread)
_CONTAINERS = (list, deque, set)


def undoing_changes(*owners: object) -> contextlib.AbstractContextManager[None]:
    """When the block ends, restore the owners' attributes, and the containers and generators that those hold."""
    return _restoring(held_by(owners))


def undoing_edits_of(*values: object) -> contextlib.AbstractContextManager[None]:
    """The same for some values, such as a call's arguments."""
    return undoing_changes(types.SimpleNamespace(values=values))


@contextlib.contextmanager
def _restoring(values: Iterable[object]) -> Iterator[None]:
    restorers = list(filter(None, map(_restorer, values)))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def held_by(owners: Iterable[object]) -> Iterator[object]:
    """The owners' `__dict__`s, and all that those lead to through small containers and helper objects."""
    pending: list[object] = [vars(owner) for owner in owners]
    attributes = set(map(id, pending))
    seen: dict[int, object] = {}  # it keeps the values alive, so that their ids stay theirs
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, (dict, tuple, *_CONTAINERS)):
            if len(value) <= _MOST_ITEMS or id(value) in attributes:
                pending.extend(value.values() if isinstance(value, dict) else value)
        elif _is_helper(value):
            pending.append(vars(value))


def _is_helper(value: object) -> bool:
    """Whether it is an object of the user's whose attributes we restore.

    One that other threads write to, such as a logger's client, is not: we would undo their work.
    """
    if isinstance(value, Tensor | type) or not type(value).__dictoffset__:
        return False
    is_foreign = str(type(value).__module__).partition(".")[0] in _FOREIGN and type(value) is not types.SimpleNamespace
    return not is_foreign and not any(isinstance(item, _OF_THREADS) for item in vars(value).values())


def _restorer(value: object) -> Callable[[], object] | None:
    """A function that gives `value` its present content back. None if it is of no kind that we restore."""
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


def _restore_items(mapping: dict[object, object], items: list[tuple[object, object]]) -> None:
    if [(id(key), id(item)) for key, item in mapping.items()] != [(id(key), id(item)) for key, item in items]:
        mapping.clear()
        for key, item in items:
            mapping[key] = item


def _restore_elements(container: list[object] | deque[object] | set[object], elements: list[object]) -> None:
    if len(container) != len(elements) or any(now is not then for now, then in zip(container, elements, strict=True)):
        container.clear()
        if isinstance(container, set):
            container.update(elements)
        else:
            container.extend(elements)

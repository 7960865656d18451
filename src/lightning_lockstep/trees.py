"""Walks through nested dicts, lists and tuples, such as a checkpoint or a function's arguments.

Anything else in such a tree is a leaf.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")

# The keys and indices that lead from the top of a tree to a leaf.
Keys = tuple[Any, ...]

_CONTAINERS = (dict, list, tuple)
_DEEPEST_OUTPUT = 6


def leaves(tree: object, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if not isinstance(tree, _CONTAINERS):
        yield keys, tree
        return
    for key, child in _children(tree):
        yield from leaves(child, (*keys, key))


def leaves_of_type(tree: object, kind: type[T]) -> list[T]:
    """Unlike `leaves` it builds no keys, because it runs for each operation on a sharded tensor."""
    if not isinstance(tree, _CONTAINERS):
        return [tree] if isinstance(tree, kind) else []
    found: list[T] = []
    for _, child in _children(tree):
        if isinstance(child, _CONTAINERS):
            found += leaves_of_type(child, kind)
        elif isinstance(child, kind):
            found.append(child)
    return found


def map_leaves(change: Callable[[Keys, Any], Any], tree: Any, keys: Keys = ()) -> Any:
    """Replace each leaf. Containers keep their type and attributes, and are copied only if they change."""
    if not isinstance(tree, _CONTAINERS):
        return change(keys, tree)
    mapped = {key: map_leaves(change, child, (*keys, key)) for key, child in _children(tree)}
    if all(mapped[key] is child for key, child in _children(tree)):
        return tree
    if isinstance(tree, tuple):
        make = getattr(tree, "_make", type(tree))  # a named tuple has a constructor of its own
        return make(list(mapped.values()))
    result = copy.copy(tree)
    for key, child in mapped.items():
        result[key] = child
    return result


def map_type(tree: Any, kind: type[T], change: Callable[[T], object]) -> Any:
    """Replace the leaves of one type."""
    return map_leaves(lambda _, leaf: change(leaf) if isinstance(leaf, kind) else leaf, tree)


def search(value: object, kind: type[T] | tuple[type[T], ...], depth: int, in_attributes: bool = False) -> Iterator[T]:
    """Find the instances of `kind` in what a user's code made, such as a batch. It looks into any mapping too."""
    if isinstance(value, kind):
        yield value
        return
    if in_attributes and not isinstance(value, Mapping | list | tuple | nn.Module | type):
        value = getattr(value, "__dict__", None)
    if depth > 0 and isinstance(value, Mapping | list | tuple):
        for _, child in _children(value):
            yield from search(child, kind, depth - 1, in_attributes)


def graph_tensors(value: object) -> Iterator[Tensor]:
    """The tensors that a backward pass can start from, also those inside an object such as a distribution."""
    found = search(value, Tensor, _DEEPEST_OUTPUT, in_attributes=True)
    return (tensor for tensor in found if tensor.grad_fn is not None)


def lengths_in(batch: object) -> set[int]:
    return {tensor.size(0) for tensor in search(batch, Tensor, depth=3) if tensor.ndim}


def rows_of(batch: object) -> int | None:
    """The number of samples, if all tensors of the batch agree on it."""
    lengths = lengths_in(batch)
    return lengths.pop() if len(lengths) == 1 else None


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def plain_keys(keys: Keys) -> Keys:
    """The keys as plain data, by which ranks can name a leaf to each other. A user's object goes by its `repr`."""
    return tuple(key if type(key) in (str, int) else (repr(key),) for key in keys)


def _children(container: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(container) if isinstance(container, list | tuple) else container.items()

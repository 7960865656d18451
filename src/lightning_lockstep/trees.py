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
_DEEPEST_SEARCH = 6


def leaves(tree: object, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if not isinstance(tree, _CONTAINERS):
        yield keys, tree
        return
    for key, child in _children(tree):
        yield from leaves(child, (*keys, key))


def leaves_of_type(tree: object, kind: type[T]) -> list[T]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, kind)]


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


def search(value: object, kind: type[T] | tuple[type[T], ...], depth: int = _DEEPEST_SEARCH) -> Iterator[T]:
    """Find the instances of `kind` in what a user's code made, such as a batch or a model's output.

    It also looks into any mapping, and into the attributes of objects such as a dataclass or a distribution.
    """
    if isinstance(value, kind):
        yield value
        return
    if depth == 0 or isinstance(value, nn.Module | type):
        return
    container = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
    for _, child in _children(container):
        yield from search(child, kind, depth - 1)


def graph_tensors(value: object) -> Iterator[Tensor]:
    """The tensors in `value` that a backward pass can start from."""
    return (tensor for tensor in search(value, Tensor) if tensor.grad_fn is not None)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _children(container: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(container) if isinstance(container, list | tuple) else container.items()

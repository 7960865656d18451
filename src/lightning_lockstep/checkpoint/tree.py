"""A checkpoint is a tree of dicts, lists and tuples. Anything else in it is a leaf."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

Keys = tuple[Any, ...]


def leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(tree, dict | list | tuple):
        for key, child in _children(tree):
            yield from leaves(child, (*keys, key))
    else:
        yield keys, tree


def map_leaves(change: Callable[[Keys, Any], Any], tree: Any, keys: Keys = ()) -> Any:
    """Containers keep their type and attributes, and are copied only where something in them changes."""
    if not isinstance(tree, dict | list | tuple):
        return change(keys, tree)
    mapped = {key: map_leaves(change, child, (*keys, key)) for key, child in _children(tree)}
    if all(mapped[key] is child for key, child in _children(tree)):
        return tree
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(mapped.values())
    result = copy.copy(tree)
    for key, child in mapped.items():
        result[key] = child
    return result


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _children(tree: Any) -> Any:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)

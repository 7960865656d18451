"""Transformers' caches of keys and values. A model makes one even in training, and passes it to each block."""

import sys
from collections.abc import Collection
from typing import Any, TypeVar

from torch import nn

from lightning_lockstep.trees import leaves, map_leaves

T = TypeVar("T")


def caches_in(arguments: object) -> list[Any]:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    return [] if kind is None else [leaf for _, leaf in leaves(arguments) if isinstance(leaf, kind)]


def is_empty_for(module: nn.Module, cache: Any) -> bool:
    """Whether the cache has no tokens for the layers in `module`."""
    indices = {getattr(layer, "layer_idx", None) for layer in module.modules()} - {None}
    return not any(cache.get_seq_length(index) for index in indices)


def without(arguments: T, caches: Collection[object]) -> T:
    """The arguments, with None in place of these caches."""
    found: T = map_leaves(lambda _, leaf: None if any(leaf is cache for cache in caches) else leaf, arguments)
    return found

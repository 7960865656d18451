"""Finds the tensors that a backward pass can start from."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 6


def graph_tensors(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """Looks into containers and into the attributes of plain objects, such as a distribution."""
    if isinstance(value, Tensor):
        if value.grad_fn is not None:
            yield value
        return
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value  # type: ignore[assignment]
    else:
        items = {}.values() if isinstance(value, nn.Module | type) else getattr(value, "__dict__", {}).values()
    if depth < _MAX_DEPTH:
        for item in items:
            yield from graph_tensors(item, depth + 1)

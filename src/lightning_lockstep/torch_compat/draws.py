"""The places at which torch draws random numbers: its operators, and its data loaders."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

__all__ = [
    "DIRICHLET",
    "GAMMA",
    "LOADER_ITERATOR",
    "SAMPLE_FETCHER",
    "change_worker_seed",
    "surrounding_operators",
]

DIRICHLET = "_sample_dirichlet"
GAMMA = "_standard_gamma"
# Its `__init__` takes a loader, and draws the seed of the workers.
LOADER_ITERATOR: type = _BaseDataLoaderIter
# Its `fetch` reads and collates one batch of its `dataset`, in a worker or in the main process.
SAMPLE_FETCHER: type = _MapDatasetFetcher

# It gets an operator's positional arguments, and returns the context to run it in, or None.
_Surround = Callable[..., contextlib.AbstractContextManager[None] | None]

_KEY = torch.DispatchKey.BackendSelect


def change_worker_seed(iterator: Any, change: Callable[[int], int]) -> None:
    """Call it before the iterator has started its workers."""
    iterator._base_seed = change(iterator._base_seed)


@contextlib.contextmanager
def surrounding_operators(surrounds: Mapping[str, _Surround]) -> Iterator[None]:
    """Inside, these operators of aten's ask for a context to run in, unless they are given a generator.

    They do so last before the device's kernel: after autograd, tensor subclasses and torch.compile's tracing.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, surround in surrounds.items():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(_kernel, operator, surround), _KEY.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def _kernel(operator: Any, surround: _Surround, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    context = None if "generator" in kwargs else surround(*args)
    if context is None:
        return operator.redispatch(keys.remove(_KEY), *args, **kwargs)
    with context:
        return operator.redispatch(keys.remove(_KEY), *args, **kwargs)

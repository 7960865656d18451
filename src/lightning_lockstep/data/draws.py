"""Sorts each random draw into this rank's own stream or the shared one. See Note [Two streams].

In a step, one number is drawn for the whole batch, and so is noise for a weight. Any other array belongs to the
samples, and so does all that a data set draws.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, get_worker_info

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.control.written_sizes import caller_asks_for_one
from lightning_lockstep.data.generators import mixed
from lightning_lockstep.data.randomness import end_streams
from lightning_lockstep.data.streams import Stage, Streams
from lightning_lockstep.patches import Patches

_Context = contextlib.AbstractContextManager[None] | None

# NumPy's functions that draw as many numbers as they return.
_NUMPY_FUNCTIONS = (
    "beta binomial choice exponential gamma gumbel laplace lognormal normal permutation poisson rand randint randn "
    "random random_sample standard_normal uniform"
)
# Inductor draws the seeds of a graph's random operators from all of int64.
_LOWEST_SEED = -(2**63)


class Draws:
    """Knows enough of a run to tell whom a draw is for."""

    def __init__(self, streams: Streams, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.streams = streams
        # Whether the user's loop may work on samples outside any step that we know of.
        self.has_unmarked_steps = False
        self._context = streams.context
        self._optimizers = optimizers
        # Where the optimizers' groups have weights of each shape, and what tells whether they are still the same.
        self._places: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        self._groups: list[tuple[int, int]] = []
        self._datasets: set[int] = set()  # the ids of those that the run's loaders read
        self._own_numpy = np.random.RandomState(0)

    # torch's operators. Each method gets an operator's arguments, and returns the context to run it in.

    def _for_numbers(self, tensor: Tensor, *_: object) -> _Context:
        if tensor.numel() == 1 and self._is_single(tensor.shape):
            return self._shared(tensor)
        stream = self.streams.torch.get(tensor.device.type)
        is_for_whole_samples = self._context.dims.tokens.size > 1 and tensor.shape[:1] == (tensor.numel(),)
        return stream.of_batch() if stream is not None and is_for_whole_samples else None

    def _for_integers(self, tensor: Tensor, low: int, *_: object) -> _Context:
        return None if low == _LOWEST_SEED else self._for_numbers(tensor)

    def _for_choices(self, weights: Tensor, samples: object = 1, *_: object) -> _Context:
        is_single = samples == 1 and self._is_single(weights.shape[:-1])
        return self._shared(weights) if is_single else None

    def _for_noise(self, *args: object) -> _Context:
        tensor = next(each for each in args if isinstance(each, Tensor))
        if tensor.device.type not in self.streams.torch:
            return None
        return self._shared(tensor) if self._is_for_a_weight(tensor) else self._for_numbers(tensor)

    def _for_noise_like(self, tensor: Tensor) -> _Context:
        context = self._for_noise(tensor)
        stream = self.streams.torch.get(tensor.device.type)
        may_be_in_step = self.has_unmarked_steps and self.streams.are_in_use and self.streams.stage is Stage.OUTSIDE
        if context is None and stream is not None and may_be_in_step and _is_the_rank_itself():
            return None if stream.generator.is_being_captured else stream.own()
        return context

    def _shared(self, tensor: Tensor) -> _Context:
        stream = self.streams.torch.get(tensor.device.type)
        return None if stream is None else stream.shared()

    def _is_single(self, shape: Sequence[int]) -> bool:
        """Whether it is one draw for the batch, and not one for each sample of a batch that has only one."""
        if math.prod(shape) != 1:
            return False
        return not shape or self._context.current_batch.rows not in (0, 1) or caller_asks_for_one()

    def _is_for_a_weight(self, tensor: Tensor) -> bool:
        """Whether the tensor is a weight or its gradient, or has the shape of one and not that of the batch."""
        if isinstance(tensor, nn.Parameter):
            return True
        weights = self._weights_of_shape(tensor.shape)
        if not weights:
            return False
        if self._has_other_rows(tensor.shape):
            return True
        plain = [each for weight in weights for each in (weight, weight.grad) if type(each) in (nn.Parameter, Tensor)]
        return any(each is not None and each.data_ptr() == tensor.data_ptr() for each in plain)

    def _has_other_rows(self, shape: Sequence[int]) -> bool:
        """Whether an array surely has no row for each sample."""
        rows = self._context.current_batch.rows
        if self.streams.stage is not Stage.STEP or not shape:
            return True
        return rows is not None and shape[0] != rows

    def _weights_of_shape(self, shape: Sequence[int]) -> list[Tensor]:
        groups = [group["params"] for optimizer in self._optimizers() for group in optimizer.param_groups]
        marks = [(id(group[0]) if group else 0, len(group)) for group in groups]
        if marks != self._groups:
            self._groups = marks
            self._places = {}
            for number, group in enumerate(groups):
                for place, weight in enumerate(group):
                    self._places.setdefault(tuple(weight.shape), []).append((number, place))
        return [groups[number][place] for number, place in self._places.get(tuple(shape), ())]

    # NumPy's functions.

    def _own_array(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return this rank's own numbers, or None if the draw is for the whole batch. Its result shows which."""
        if self.streams.stage is not Stage.STEP or not _is_the_rank_itself():
            return None
        stream = self.streams.numpy
        self._own_numpy.seed(stream.own_seed(stream.generator.get()) % 2**32)
        array = getattr(self._own_numpy, name)(*args, **kwargs)
        if not isinstance(array, np.ndarray) or self._is_single(array.shape):
            return None
        if self._weights_of_shape(array.shape) and self._has_other_rows(array.shape):
            return None
        stream.has_drawn_own = True
        return array

    # Loaders. A stream keeps its random numbers, because the ranks may rely on shuffling it alike.

    def note_loader(self, loader: object) -> None:
        dataset = getattr(loader, "dataset", None)
        if dataset is not None:
            self._datasets.add(id(dataset))

    def _is_ours(self, dataset: object) -> bool:
        return id(dataset) in self._datasets and not isinstance(dataset, IterableDataset) and self.streams.are_in_use

    def _seed_workers(self, iterator: object, loader: Any) -> None:
        if self._is_ours(loader.dataset):
            torch_compat.change_worker_seed(iterator, lambda seed: mixed(seed, self._context.dims.batch.rank))

    def _reading(self, dataset: object) -> contextlib.AbstractContextManager[None]:
        if not self._is_ours(dataset) or not is_main_thread():
            return contextlib.nullcontext()
        return self.streams.reading_samples(in_worker=get_worker_info() is not None)


# Of the runs under way. The changes to torch and NumPy serve the last, and end when none is left.
_sorters: list[Draws] = []
_patches = Patches()


@contextlib.contextmanager
def sorting_draws(context: ParallelContext, optimizers: Callable[[], Sequence[Optimizer]]) -> Iterator[Draws]:
    """Inside, each draw comes from the stream that it belongs to."""
    draws = Draws(Streams(context), optimizers)
    with contextlib.ExitStack() as stack:
        _sorters.append(draws)
        stack.callback(_remove, draws)
        if len(_sorters) == 1:
            _install()
        stack.enter_context(draws.streams.running())
        stack.callback(end_streams, draws.streams)
        yield draws


def _remove(draws: Draws) -> None:
    _sorters.remove(draws)
    if not _sorters:
        _patches.close()


def _install() -> None:
    operators: dict[str, Callable[..., _Context]] = {
        "uniform_ normal_ normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor": Draws._for_noise,
        "rand_like randn_like": Draws._for_noise_like,
        "bernoulli_.float bernoulli_.Tensor random_ random_.to exponential_ geometric_ log_normal_ cauchy_ poisson "
        + torch_compat.GAMMA: Draws._for_numbers,
        "random_.from": Draws._for_integers,
        "multinomial " + torch_compat.DIRICHLET: Draws._for_choices,
    }
    surrounds = {name: functools.partial(_ask, how) for names, how in operators.items() for name in names.split()}
    _patches.enter_context(torch_compat.surrounding_operators(surrounds))

    for name in _NUMPY_FUNCTIONS.split():
        original = getattr(np.random, name)
        _patches.callback(setattr, np.random, name, original)
        setattr(np.random, name, _sorted_numpy_function(name, original))

    init = vars(torch_compat.LOADER_ITERATOR)["__init__"]
    fetch = vars(torch_compat.SAMPLE_FETCHER)["fetch"]
    _patches.set(torch_compat.LOADER_ITERATOR, "__init__", functools.partialmethod(_begin_pass, init))
    _patches.set(torch_compat.SAMPLE_FETCHER, "fetch", functools.partialmethod(_fetch, fetch))


def _ask(how: Callable[..., _Context], *args: object) -> _Context:
    return how(_sorters[-1], *args)


@functools.cache  # torch.compile remembers NumPy's functions by their identity
def _sorted_numpy_function(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _sorters:
            return original(*args, **kwargs)
        own = _sorters[-1]._own_array(name, args, kwargs)
        return original(*args, **kwargs) if own is None else own

    function.__module__ = "numpy.random"  # so a pickle names NumPy's own
    function.__name__ = function.__qualname__ = name
    function.__doc__ = original.__doc__
    return function


def _begin_pass(iterator: object, init: Callable[..., None], loader: object, *args: Any, **kwargs: Any) -> None:
    init(iterator, loader, *args, **kwargs)
    _sorters[-1]._seed_workers(iterator, loader)


def _fetch(fetcher: Any, fetch: Callable[..., object], indices: object) -> object:
    with _sorters[-1]._reading(fetcher.dataset):
        return fetch(fetcher, indices)


def _is_the_rank_itself() -> bool:
    """Only the main thread may exchange the generators' states: another would do so in the middle of a step."""
    return is_main_thread() and get_worker_info() is None

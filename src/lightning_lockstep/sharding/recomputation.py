"""Activation checkpointing that changes no state.

A layer may update its own state as it runs: running statistics, spectral norm's vectors, a codebook, a counter. The
second run must start from what the first started from, or its activations differ, and must leave nothing behind.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.caches import caches_in, is_empty_for, without
from lightning_lockstep.sharding.plain import add_method, copy_as_plain, is_wrapped_by

# Larger tensors that are not of floats are masks and tables of indices, which are not worth a copy in each pass.
_SMALL_BYTES = 2**20

# The `__dict__` of each layer.
_LayerStates = dict[nn.Module, dict[str, Any]]


def recompute_in_backward(module: nn.Module) -> None:
    """Make the module drop its activations, and compute them again in the backward pass.

    It changes the module in place, as a wrapper would change the parameters' names.
    """
    add_method(module, "forward", _checkpointed, module.forward)


def recompute_each(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Make each module recompute, and return those that did not before."""
    new_modules = [module for module in modules if not is_wrapped_by(module, "forward", _checkpointed)]
    for module in new_modules:
        recompute_in_backward(module)
        copy_as_plain(module)
    return new_modules


def _checkpointed(module: nn.Module, forward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    # A transform's batches and tangents are gone when the backward pass comes, so it could not repeat the run.
    if not torch.is_grad_enabled() or torch_compat.is_transforming():
        return forward(*args, **kwargs)
    before: _LayerStates = {}
    # The second run must not find the first one's keys and values in a cache.
    empty_caches: list[object] = []

    def run(*args: Any) -> object:
        # Asked here, because after a graph break the compiler leaves the whole checkpoint to run eagerly.
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        if not before:  # the first run
            before.update(_copied({layer: vars(layer) for layer in module.modules()}))
            empty_caches.extend(cache for cache in caches_in((args, kwargs)) if is_empty_for(module, cache))
            return forward(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for layer, attributes in _copied(before).items():
                stack.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", attributes)
            return forward(*without(args, empty_caches), **without(kwargs, empty_caches))

    return checkpoint(run, *args, use_reentrant=False)


def _copied(states: _LayerStates) -> _LayerStates:
    """Copy what a forward pass may change in these states. What several layers have in common stays so."""
    copies: dict[int, Tensor] = {}
    generators: dict[int, torch.Generator] = {}

    def copy(value: Any) -> object:
        if type(value) in (dict, list):
            return value.copy()
        if isinstance(value, torch.Generator):
            return generators.setdefault(id(value), value.clone_state())
        if type(value) is not Tensor or value.requires_grad:
            return value
        if id(value) not in copies:
            is_table = not value.is_floating_point() and value.numel() * value.itemsize > _SMALL_BYTES
            copies[id(value)] = value if is_table else value.clone()
        return copies[id(value)]

    return {layer: torch_compat.converted_attributes(attributes, copy) for layer, attributes in states.items()}


def saving_plainly() -> contextlib.AbstractContextManager[object]:
    """Hide a short-lived graph from an enclosing checkpoint, which would try to compute it again."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)

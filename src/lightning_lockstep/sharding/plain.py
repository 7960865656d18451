"""A sharded module's layers as they were before set-up, for pickles and copies."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.forward import UnitHooks
from lightning_lockstep.sharding.running.unit import Unit
from lightning_lockstep.sharding.tensors.gathering import whole_on_cpu

_MISSING = object()


class _Addition(functools.partial[Any]):
    """A method of ours on one layer. It may hide one that the layer had of its own."""

    hides: Any = _MISSING


def add_method(layer: nn.Module, name: str, function: Callable[..., Any], *args: Any) -> None:
    """`function` gets the layer, then `args`, then the call's arguments."""
    method, before = _Addition(function, layer, *args), vars(layer).get(name, _MISSING)
    if args and callable(args[0]):  # the method that it wraps, whose signature others may look at
        functools.update_wrapper(method, args[0], updated=())
    method.hides = before.hides if isinstance(before, _Addition) else before
    vars(layer)[name] = method


def copy_as_plain(layer: nn.Module) -> None:
    """From now on a pickle of the layer has whole weights, a deep copy has shards, and neither has anything else."""
    add_method(layer, "__reduce_ex__", _reduce)
    if hasattr(layer, "__deepcopy__"):
        add_method(layer, "__deepcopy__", _deepcopy)


def whole_copy(module: nn.Module) -> nn.Module:
    """On the CPU, as far as it is sharded."""
    return copy.deepcopy(module, {id(p): whole_on_cpu(p) for p in module.parameters() if isinstance(p, DTensor)})


def make_plain(layer: nn.Module) -> None:
    hidden = {name: value.hides for name, value in vars(layer).items() if isinstance(value, _Addition)}
    attributes = torch_compat.attributes_without_fsdp(layer, _is_ours)
    attributes |= {name: value for name, value in hidden.items() if value is not _MISSING}
    if "_device_mesh" in attributes:  # a LightningModule's, with process groups in it
        attributes["_device_mesh"] = None
    _become(layer, torch_compat.original_class(layer), attributes)


@contextlib.contextmanager
def as_plain(layer: nn.Module) -> Iterator[None]:
    kind, attributes = type(layer), vars(layer)
    make_plain(layer)
    try:
        yield
    finally:
        _become(layer, kind, attributes)


def _become(layer: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(layer, "__class__", kind)
    object.__setattr__(layer, "__dict__", attributes)


def _is_ours(value: Any) -> bool:
    return isinstance(value, _Addition | Unit) or (inspect.ismethod(value) and isinstance(value.__self__, UnitHooks))


def _reduce(layer: nn.Module, protocol: int) -> Any:
    with as_plain(layer):
        make, *rest = cast(tuple[Any, ...], layer.__reduce_ex__(max(protocol, 2)))
    # pickle would compare the class with the layer's own.
    return object.__new__ if getattr(make, "__name__", "") == "__newobj__" else make, *rest


def _deepcopy(layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
    with as_plain(layer):
        return copy.deepcopy(layer, memo)

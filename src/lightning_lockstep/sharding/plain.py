"""A sharded module's layers as they were before set-up, for pickles and copies."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.sharding.running.forward import OurHooks
from lightning_lockstep.sharding.running.unit import Unit
from lightning_lockstep.sharding.tensors.gathering import whole_on_cpu

_MISSING = object()


class _AddedMethod(functools.partial[Any]):
    """A method of ours on one layer. It may hide one that the layer had of its own."""

    hides: object = _MISSING

    @property
    def __func__(self) -> Callable[..., object]:
        """As a bound method has. `torch.compile` reads it."""
        return self.func


def add_method(layer: nn.Module, name: str, function: Callable[..., object], *args: object) -> None:
    """Give one layer a method that its copies lack. `function` gets the layer, `args`, and the call's arguments."""
    before = vars(layer).get(name, _MISSING)
    method = _AddedMethod(function, layer, *args)
    if args and callable(args[0]):  # the method that it wraps, whose signature others may look at
        functools.update_wrapper(method, args[0], updated=())
    method.hides = before.hides if isinstance(before, _AddedMethod) else before
    vars(layer)[name] = method


def add_method_until(
    patches: contextlib.ExitStack, layer: nn.Module, name: str, function: Callable[..., object], *args: object
) -> None:
    """Like `add_method`, until `patches` closes. Meanwhile the layer's pickles and copies are plain."""
    if is_wrapped_by(layer, name, function):  # Fabric may set up a layer twice
        return
    before = dict(vars(layer))
    if "__reduce_ex__" not in before:
        copy_as_plain(layer)
    add_method(layer, name, function, *args)
    for key, added in vars(layer).items():
        if added is not before.get(key, _MISSING):
            patches.callback(_take_back, layer, key, added, before.get(key, _MISSING))


def _take_back(layer: nn.Module, name: str, added: object, before: object) -> None:
    if vars(layer).get(name) is not added:  # the layer has been made plain since
        return
    del vars(layer)[name]
    if before is not _MISSING:
        vars(layer)[name] = before


def is_wrapped_by(layer: nn.Module, name: str, function: Callable[..., object]) -> bool:
    """Whether `function` has been added around this method, perhaps with others around it."""
    return bool(arguments_of_wrapper(layer, name, function))


def arguments_of_wrapper(layer: nn.Module, name: str, function: Callable[..., object]) -> list[tuple[Any, ...]]:
    """For each time that `function` has been added around this method, what it was given after the method."""
    found = []
    method = vars(layer).get(name)
    while isinstance(method, _AddedMethod):
        if method.func is function:
            found.append(method.args[2:])
        method = getattr(method, "__wrapped__", None)
    return found


def has_added_methods(layer: nn.Module) -> bool:
    return any(isinstance(value, _AddedMethod) for value in vars(layer).values())


def has_foreign_method(layer: nn.Module, name: str) -> bool:
    """Whether someone else has given this one layer such a method."""
    return name in vars(layer) and not isinstance(vars(layer)[name], _AddedMethod)


def copy_as_plain(layer: nn.Module) -> None:
    """Make the layer's pickles and deep copies free of all that sharding has added.

    A pickle has whole weights, and a deep copy has shards.
    """
    add_method(layer, "__reduce_ex__", _reduce)
    if hasattr(layer, "__deepcopy__"):
        add_method(layer, "__deepcopy__", _deepcopy)


def whole_copy(module: nn.Module) -> nn.Module:
    """Make a deep copy with whole weights. Those that were sharded lie on the CPU."""
    return copy.deepcopy(module, {id(p): whole_on_cpu(p) for p in module.parameters() if is_sharded(p)})


def make_plain(layer: nn.Module) -> None:
    """Take all that FSDP2 and we have added off one layer, and give it its own class back. Its parameters stay."""
    hidden = {name: value.hides for name, value in vars(layer).items() if isinstance(value, _AddedMethod)}
    attributes = torch_compat.attributes_without_fsdp(layer, _is_ours)
    attributes |= {name: value for name, value in hidden.items() if value is not _MISSING}
    if "_device_mesh" in attributes:  # a LightningModule's, with process groups in it
        attributes["_device_mesh"] = None
    _become(layer, torch_compat.original_class(layer), attributes)


@contextlib.contextmanager
def as_plain(layer: nn.Module) -> Iterator[None]:
    """Make the layer plain inside the context only."""
    kind = type(layer)
    attributes = vars(layer)
    make_plain(layer)
    try:
        yield
    finally:
        _become(layer, kind, attributes)


def _become(layer: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(layer, "__class__", kind)
    object.__setattr__(layer, "__dict__", attributes)


def _is_ours(value: object) -> bool:
    return isinstance(value, _AddedMethod | Unit) or (inspect.ismethod(value) and isinstance(value.__self__, OurHooks))


def _reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
    with as_plain(layer):
        make, *rest = cast(tuple[Any, ...], layer.__reduce_ex__(max(protocol, 2)))
    if getattr(make, "__name__", "") == "__newobj__":  # pickle would compare the class with the layer's own
        make = object.__new__
    return make, *rest


def _deepcopy(layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
    with as_plain(layer):
        return copy.deepcopy(layer, memo)

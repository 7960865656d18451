"""Sharding and allocating replace a model's parameters. This leads from an old one to the one in its place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.trees import map_type

# On an old tensor: the one in its place.
_REPLACEMENT = "_lockstep_replacement"
# On a shard: the subclass of `nn.Parameter` that the whole parameter had.
_CLASS = "_lockstep_class"


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers, by name. Tied ones appear under each of their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def inherit(old: Tensor, new: Tensor) -> None:
    """Give `new` the attributes that the user set on `old`. It gets the user's class only when it is whole."""
    for name, value in vars(old).items():
        if not name.startswith(("_lockstep", "_fsdp")) and name != "_is_param":
            vars(new).setdefault(name, value)
    if is_sharded(new):
        if type(old) is not nn.Parameter and nn.Parameter in type(old).__mro__:
            vars(new)[_CLASS] = type(old)
    elif _CLASS in vars(old):
        new.__class__ = vars(old)[_CLASS]


def note_replacement(old: Tensor, new: Tensor) -> None:
    """Record that `new` has taken the place of `old`, and pass the attributes and gradient hooks on."""
    inherit(old, new)
    vars(old)[_REPLACEMENT] = new
    torch_compat.share_gradient_hooks(old, new, after_accumulation=True)
    if type(old) is nn.Parameter:
        old.__class__ = _Replaced


class _Replaced(nn.Parameter):
    """The class of a parameter that was replaced. Torch functions on it act on the replacement."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        args, kwargs = map_type((args, kwargs or {}), cls, replacement_of)
        return func(*args, **kwargs)


def replacement_of(tensor: Tensor) -> Tensor:
    """The tensor that now stands in this one's place, which is itself unless it was replaced."""
    while _REPLACEMENT in vars(tensor):
        tensor = vars(tensor)[_REPLACEMENT]
    return tensor

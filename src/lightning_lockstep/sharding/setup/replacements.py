"""Sharding and allocating replace a model's parameters. This leads from an old one to the one in its place."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.trees import map_type

_ATTRIBUTE, _CLASS = "_lockstep_replacement", "_lockstep_class"


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. Tied ones appear under each of their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def inherit(old: Tensor, new: Tensor) -> None:
    """The new tensor inherits the attributes that the user set on the old, and its class once it is whole again."""
    for name, value in vars(old).items():
        if not name.startswith(("_lockstep", "_fsdp")) and name != "_is_param":
            vars(new).setdefault(name, value)
    if isinstance(new, DTensor):
        if type(old) is not nn.Parameter and nn.Parameter in type(old).__mro__:
            vars(new)[_CLASS] = type(old)
    elif _CLASS in vars(old):
        new.__class__ = vars(old)[_CLASS]


def note_replacement(old: Tensor, new: Tensor) -> None:
    inherit(old, new)
    vars(old)[_ATTRIBUTE] = new
    torch_compat.share_gradient_hooks(old, new, after_accumulation=True)
    if type(old) is nn.Parameter:
        old.__class__ = _Replaced


class _Replaced(nn.Parameter):
    """Code that kept a reference to it gets the replacement."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_type((args, kwargs or {}), cls, replacement_of)
        return func(*args, **kwargs)


def replacement_of(tensor: Tensor) -> Tensor:
    while _ATTRIBUTE in vars(tensor):
        tensor = vars(tensor)[_ATTRIBUTE]
    return tensor

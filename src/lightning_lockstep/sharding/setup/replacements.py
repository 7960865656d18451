"""Sharding and allocating replace a model's parameters. This leads from an old one to the one in its place."""

from typing import Any

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.views import convert

_ATTRIBUTE = "_lockstep_replacement"


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. Tied ones appear under each of their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def note_replacement(old: Tensor, new: Tensor) -> None:
    """The new tensor inherits the attributes that the user set on the old."""
    for name, value in vars(old).items():
        if not name.startswith("_lockstep") and name != "_is_param":
            vars(new).setdefault(name, value)
    vars(old)[_ATTRIBUTE] = new
    torch_compat.share_gradient_hooks(old, new, after_accumulation=True)
    if type(old) is nn.Parameter:
        old.__class__ = _Replaced


class _Replaced(nn.Parameter):
    """Code that kept a reference to it gets the replacement."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = convert((args, kwargs or {}), cls, replacement_of)
        return func(*args, **kwargs)


def replacement_of(tensor: Tensor) -> Tensor:
    while _ATTRIBUTE in vars(tensor):
        tensor = vars(tensor)[_ATTRIBUTE]
    return tensor

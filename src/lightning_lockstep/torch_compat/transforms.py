"""The private names of `torch.func` and of forward-mode differentiation."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree


def is_transforming() -> bool:
    """Whether this is inside a transform of `torch.func`, or a dual level."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_reverse_mode_transform() -> bool:
    """Whether this is inside `grad`, `vjp` or a transform that builds on them, such as `jacrev`."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Grad for level in levels)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leave all transforms of `torch.func` for a while. Their tensors must not be used meanwhile."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def is_of_transform(tensor: Tensor) -> bool:
    """Whether it is a transform's wrapper around another tensor. It has no storage of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def can_leave_transforms(*arguments: object) -> bool:
    """Whether this is inside a transform of `torch.func`, and none of the arguments holds a tensor of a transform's."""
    if not torch._C._are_functorch_transforms_active():
        return False
    tensors = (leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, Tensor))
    return not any(map(is_of_transform, tensors))


def unwrapped(tensor: Tensor) -> Tensor:
    """The ordinary tensor inside one of a transform's. Autograd records on it what a later backward pass runs."""
    while is_of_transform(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def tangent_of(tensor: Tensor) -> Tensor | None:
    """The tensor's tangent, unless `vmap` is the innermost transform, and hides it."""
    return None if torch._C._functorch.is_batchedtensor(tensor) else forward_ad.unpack_dual(tensor).tangent

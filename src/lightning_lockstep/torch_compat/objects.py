"""What it takes to give a tensor's Python object other contents."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_CLASS = vars(object)["__class__"]
# The mark by which `isinstance(tensor, nn.Parameter)` holds for a tensor of another class.
PARAMETER_MARK = "_is_param"


def members_without_slots(*classes: type) -> dict[str, Any]:
    """What the classes define, for a class that does not derive from them. Later ones override earlier ones."""
    members = {name: member for cls in classes for name, member in vars(cls).items()}
    of_the_class_itself = ("__slots__", "__slotnames__", "__dict__", "__weakref__", "__doc__", "__module__")
    return {
        name: member
        for name, member in members.items()
        if name not in of_the_class_itself and not inspect.ismemberdescriptor(member)
    }


def content_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes in which a tensor subclass, such as DTensor, keeps its values and their layout."""
    if isinstance(tensor, DTensor):
        return {"_local_tensor": tensor._local_tensor, "_spec": tensor._spec}
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def move_contents(source: Tensor, target: Tensor, kind: type) -> Tensor:
    """Give `target` the class `kind`, and the values, shape and gradient of `source`, which must not be used again.

    Unlike `torch.utils.swap_tensors`, it allows weak references and leaves attributes and hooks with their object. It
    returns a plain tensor with what `target` had before.
    """
    former = torch.empty(0, device="cpu")
    _CLASS.__set__(target, kind)
    torch._C._swap_tensor_impl(target, source)
    torch._C._swap_tensor_impl(former, source)
    # The object keeps the tables of hooks. Assigning them makes autograd call them for the new contents.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(target, name)
        if hooks is not None:
            setattr(target, name, hooks)
    return former
